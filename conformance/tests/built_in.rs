//! Both suites on every provider that needs no device.

use weft_loopback::Loopback;

weft_conformance::suites!(Loopback::new(), weft_tcp::Tcp; Loopback::poses());
