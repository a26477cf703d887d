//! Both suites on every provider that needs no device.

use weft_loopback::Loopback;

weft_conformance::suites!(weft_shm::Shm, weft_tcp::Tcp, Loopback::new(); Loopback::poses());
