//! What this host calls itself.

use std::{
    ffi::CStr,
    fs, io,
    net::{IpAddr, Ipv4Addr},
    os::unix::fs::MetadataExt,
    ptr,
};

use weft_core::{Error, Result};

use crate::address::array;

/// One network namespace of one running kernel: the scope of loopback and of abstract sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostId(pub [u8; 8]);

impl HostId {
    pub fn here() -> Result<Self> {
        let unreadable = |cause| Error::os("identifying this host, which needs /proc", cause);
        let boot = fs::read("/proc/sys/kernel/random/boot_id").map_err(unreadable)?;
        let namespace = fs::metadata("/proc/thread-self/ns/net").map_err(unreadable)?.ino();
        let hash = blake3::Hasher::new().update(&boot).update(&namespace.to_le_bytes()).finalize();
        Ok(Self(array(hash.as_bytes())))
    }
}

/// The two IP addresses at which other hosts most likely reach this one.
pub(crate) fn best_ips(ipv6: bool) -> Result<Vec<IpAddr>> {
    let mut all = interfaces().map_err(|cause| Error::os("listing network interfaces", cause))?;
    all.retain(|(_, ip)| ipv6 || ip.is_ipv4());
    Ok(choose(all))
}

fn choose(mut all: Vec<(String, IpAddr)>) -> Vec<IpAddr> {
    /// Bridges to containers and guests, which often have the same address on every host.
    const INWARD: [&str; 8] =
        ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr", "flannel"];
    all.retain(|(_, ip)| match ip {
        IpAddr::V4(ip) => !ip.is_loopback(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    });
    all.sort_by_key(|(name, ip)| {
        let inward = INWARD.iter().any(|prefix| name.starts_with(prefix));
        (inward, matches!(ip, IpAddr::V4(ip) if ip.is_link_local()), ip.is_ipv6())
    });
    all.into_iter().map(|(_, ip)| ip).take(2).collect()
}

/// The addresses of the interfaces that are up, those with a carrier first.
fn interfaces() -> io::Result<Vec<(String, IpAddr)>> {
    let mut list = ptr::null_mut();
    // SAFETY: `list` is a valid place for the result.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let (mut running, mut waiting) = (Vec::new(), Vec::new());
    let mut next = list;
    // SAFETY: the list is valid until it is freed. Each name is a C string, and each address is null
    // or of the type that its family says.
    unsafe {
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            let ip = match entry.ifa_addr.as_ref().map(|address| i32::from(address.sa_family)) {
                Some(libc::AF_INET) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    Ipv4Addr::from(u32::from_be(address.sin_addr.s_addr)).into()
                }
                Some(libc::AF_INET6) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                    IpAddr::from(address.sin6_addr.s6_addr)
                }
                _ => continue,
            };
            let has = |flag: i32| entry.ifa_flags & flag as u32 != 0;
            if has(libc::IFF_UP) && !has(libc::IFF_LOOPBACK) {
                let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
                if has(libc::IFF_RUNNING) { &mut running } else { &mut waiting }.push((name, ip));
            }
        }
        libc::freeifaddrs(list);
    }
    running.append(&mut waiting);
    Ok(running)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outward_addresses_come_before_bridges_and_link_local_ones() {
        let all = [
            ("docker0", "172.17.0.1"),
            ("usb0", "169.254.3.1"),
            ("eth0", "fe80::1"),
            ("eth0", "2001:db8::1"),
            ("eth0", "192.0.2.1"),
        ];
        let chosen = choose(all.map(|(name, ip)| (name.into(), ip.parse().unwrap())).into());
        assert_eq!(format!("{chosen:?}"), "[192.0.2.1, 2001:db8::1]");
    }
}
