//! Both conformance suites, on this provider.

weft_conformance::suites!(weft_udp::Udp);
