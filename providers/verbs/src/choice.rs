//! Which device, port, MTU and addresses to use, decided on plain data.

use std::{
    cmp::Reverse,
    fmt,
    net::{IpAddr, Ipv6Addr},
};

use weft_core::{Error, ErrorKind, Result};

/// The protocol that an address speaks, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flavour {
    InfiniBand,
    RoceV2,
    RoceV1,
}

/// A port's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub index: u8,
    pub flavour: Flavour,
    pub raw: Ipv6Addr,
}

/// Two addresses can talk only if they are of one class. A lower class is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    flavour: Flavour,
    link_local: bool,
    ipv6: bool,
}

impl Gid {
    fn class(&self) -> Class {
        let (link_local, ipv6) = match (self.flavour, self.raw.to_canonical()) {
            // A subnet prefix is no IP address, though the usual one looks link-local.
            (Flavour::InfiniBand, _) => (false, false),
            (_, IpAddr::V4(ip)) => (ip.is_link_local(), false),
            (_, IpAddr::V6(ip)) => (ip.is_unicast_link_local(), true),
        };
        Class { flavour: self.flavour, link_local, ipv6 }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flavour = match self.flavour {
            Flavour::InfiniBand => "InfiniBand",
            Flavour::RoceV2 => "RoCE v2",
            Flavour::RoceV1 => "RoCE v1",
        };
        write!(f, "GID {} ({flavour}, {})", self.index, self.raw.to_canonical())
    }
}

/// A port as its device describes it.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    pub active: bool,
    pub iwarp: bool,
    /// Zero on Ethernet.
    pub lid: u16,
    /// Whether packets need a global route header even within the subnet.
    pub needs_grh: bool,
    pub mtu: u16,
    pub megabits: u32,
    pub gids: Vec<Gid>,
}

/// What the user asked for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wish {
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub mtu: Option<u16>,
}

/// How a port can be reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub lid: u16,
    pub needs_grh: bool,
    pub mtu: u16,
    /// One address of each class, best first.
    pub gids: Vec<Gid>,
}

/// The way from one place to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub lid: u16,
    pub mtu: u16,
    /// Our address's index and the peer's address, unless the LID alone reaches the peer.
    pub global: Option<(u8, Ipv6Addr)>,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}

impl Port {
    /// This port's place. Within a class, an address among `preferred` wins.
    pub fn place(&self, wish: &Wish, preferred: &[IpAddr]) -> Result<Place> {
        let refuse = |kind, why: &str| Err(Error::new(kind, format!("{self} {why}")));
        if self.iwarp {
            return refuse(ErrorKind::Unsupported, "is iWARP, which Weft does not speak; use tcp");
        }
        if !self.active {
            return refuse(ErrorKind::Unreachable, "is down; check its link and subnet manager");
        }
        let mtu = wish.mtu.unwrap_or(self.mtu);
        if mtu > self.mtu {
            let why = format!("has an MTU of {}; lower verbs.mtu from {mtu}", self.mtu);
            return refuse(ErrorKind::Invalid, &why);
        }
        let mut gids = self.gids.clone();
        // An unused entry has no interface id, though on InfiniBand it has the subnet's prefix.
        gids.retain(|gid| match gid.flavour {
            Flavour::InfiniBand => gid.raw.to_bits() as u64 != 0,
            _ => !gid.raw.is_unspecified(),
        });
        if gids.is_empty() {
            return refuse(ErrorKind::Unreachable, "has no GID; give its interface an IP address");
        }
        if let Some(index) = wish.gid_index {
            let known = list(&gids);
            gids.retain(|gid| gid.index == index);
            if gids.is_empty() {
                let why = format!("has no GID {index}; set verbs.gid_index to one of {known}");
                return refuse(ErrorKind::Invalid, &why);
            }
        }
        gids.sort_by_key(|gid| {
            (gid.class(), !preferred.contains(&gid.raw.to_canonical()), gid.index)
        });
        gids.dedup_by_key(|gid| gid.class());
        Ok(Place { lid: self.lid, needs_grh: self.needs_grh, mtu, gids })
    }
}

/// The position of the port to use: by class of address, then by speed, then by name.
pub(crate) fn best_port(ports: &[Port], wish: &Wish) -> Result<usize> {
    let wanted = |port: &Port| {
        wish.device.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&port.device))
            && wish.port.is_none_or(|number| number == port.number)
    };
    let (mut usable, mut refusals) = (Vec::new(), Vec::new());
    for (at, port) in ports.iter().enumerate().filter(|(_, port)| wanted(port)) {
        match port.place(wish, &[]) {
            Ok(place) => {
                let Class { flavour, link_local, .. } = place.gids[0].class();
                usable.push((flavour, link_local, Reverse(port.megabits), &port.device, at));
            }
            Err(error) => refusals.push(error),
        }
    }
    match (usable.into_iter().min(), refusals.first()) {
        (Some((.., at)), _) => Ok(at),
        (None, Some(first)) => Err(Error::new(first.kind(), list(&refusals))),
        (None, None) => Err(Error::new(
            ErrorKind::Invalid,
            format!(
                "verbs.device ({}) and verbs.port ({}) match none of {}",
                wish.device.as_deref().unwrap_or("any").escape_debug(),
                wish.port.map_or("any".into(), |number| number.to_string()),
                list(ports),
            ),
        )),
    }
}

impl Place {
    /// The way to `peer`, by the best class of address that both have. Both ends find the same.
    pub fn path_to(&self, peer: &Self) -> Result<Path> {
        let mut pairs =
            self.gids.iter().flat_map(|ours| peer.gids.iter().map(move |gid| (ours, gid)));
        let Some((ours, theirs)) = pairs.find(|(ours, theirs)| ours.class() == theirs.class())
        else {
            let (ours, theirs) = (list(&self.gids), list(&peer.gids));
            return Err(Error::new(
                ErrorKind::Unreachable,
                format!(
                    "none of {ours} can reach the peer's {theirs}; choose like addresses with \
                     verbs.device and verbs.gid_index"
                ),
            ));
        };
        let one_subnet = ours.flavour == Flavour::InfiniBand
            && ours.raw.to_bits() >> 64 == theirs.raw.to_bits() >> 64;
        let by_lid = one_subnet && !self.needs_grh && !peer.needs_grh;
        Ok(Path {
            lid: peer.lid,
            mtu: self.mtu.min(peer.mtu),
            global: (!by_lid).then_some((ours.index, theirs.raw)),
        })
    }
}

fn list(items: &[impl fmt::Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests;
