//! Both suites on every provider that needs no device.

use weft_loopback::Loopback;

weft_conformance::suites!(Loopback::new(); Loopback::poses());
