//! What one end of a connection tells the other.

use bytes::{Buf, BufMut};
use weft_core::{Error, ErrorKind, Result};

use crate::choice::{Flavour, Gid, Place};

const VERSION: u8 = 1;
const FIXED_BYTES: usize = 28;
const GID_BYTES: usize = 18;

/// What a queue pair carries. Both ends must mean the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Packets,
    Datagrams,
    Lane,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Card {
    pub purpose: Purpose,
    pub qp_number: u32,
    /// The first packet sequence number of a reliable connection, or the key of a datagram queue.
    pub start: u32,
    /// What packets carry as immediate data, so that their receiver needs no search.
    pub label: u32,
    /// What datagrams start with, so that none of an earlier connection passes for this one's.
    pub nonce: u64,
    /// How many reads this end serves at once.
    pub reads: u8,
    pub place: Place,
}

impl Card {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION, self.purpose as u8, self.reads, self.place.needs_grh.into()];
        bytes.put_u32(self.qp_number);
        bytes.put_u32(self.start);
        bytes.put_u32(self.label);
        bytes.put_u64(self.nonce);
        bytes.put_u16(self.place.lid);
        bytes.put_u16(self.place.mtu);
        for gid in &self.place.gids {
            bytes.extend([gid.index, gid.flavour as u8]);
            bytes.put_u128(gid.raw.to_bits());
        }
        bytes
    }

    pub fn decode(bytes: &[u8], purpose: Purpose) -> Result<Self> {
        let refuse = |why| Error::new(ErrorKind::Protocol, why);
        match bytes {
            [version, ..] if *version != VERSION => Err(refuse(format!(
                "the peer speaks version {version} of the verbs provider and we speak {VERSION}; \
                 run the same release of Weft on both"
            ))),
            _ => Self::parse(bytes, purpose)
                .ok_or_else(|| refuse("the peer's verbs address is malformed".into())),
        }
    }

    fn parse(bytes: &[u8], purpose: Purpose) -> Option<Self> {
        let (mut fixed, gids) = bytes.split_at_checked(FIXED_BYTES)?;
        let [_, theirs, reads, needs_grh] = fixed.get_u32().to_be_bytes();
        let (qp_number, start, label) = (fixed.get_u32(), fixed.get_u32(), fixed.get_u32());
        let (nonce, lid, mtu) = (fixed.get_u64(), fixed.get_u16(), fixed.get_u16());
        let gid = |bytes: &[u8]| {
            let ([index, flavour], raw) = bytes.split_first_chunk()?;
            let flavours = [Flavour::InfiniBand, Flavour::RoceV2, Flavour::RoceV1];
            let raw = <[u8; 16]>::try_from(raw).ok()?.into();
            Some(Gid { index: *index, flavour: *flavours.get(usize::from(*flavour))?, raw })
        };
        let gids: Vec<_> = gids.chunks(GID_BYTES).map(gid).collect::<Option<_>>()?;
        // Queue pairs 0 and 1 belong to the subnet's management.
        let sound = theirs == purpose as u8
            && (2..1 << 24).contains(&qp_number)
            && mtu.is_power_of_two()
            && (256..=4096).contains(&mtu)
            && !gids.is_empty();
        let place = Place { lid, needs_grh: needs_grh != 0, mtu, gids };
        sound.then_some(Self { purpose, qp_number, start, label, nonce, reads, place })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card() -> Card {
        let gid = Gid { index: 3, flavour: Flavour::RoceV1, raw: "2001:db8::1".parse().unwrap() };
        let place = Place { lid: 7, needs_grh: true, mtu: 1024, gids: vec![gid] };
        Card {
            purpose: Purpose::Lane,
            qp_number: 17,
            start: 2,
            label: 3,
            nonce: 4,
            reads: 5,
            place,
        }
    }

    #[test]
    fn a_card_survives_the_trip() {
        assert_eq!(Card::decode(&card().encode(), Purpose::Lane), Ok(card()));
    }

    #[test]
    fn a_cut_card_another_purpose_and_another_version_are_refused() {
        let mut bytes = card().encode();
        for len in 0..bytes.len() {
            assert!(Card::decode(&bytes[..len], Purpose::Lane).is_err(), "{len} bytes");
        }
        assert!(Card::decode(&bytes, Purpose::Packets).is_err());
        bytes[0] = 9;
        assert!(Card::decode(&bytes, Purpose::Lane).unwrap_err().to_string().contains("version 9"));
    }

    #[test]
    fn no_changed_byte_yields_a_card_that_the_device_could_not_take() {
        let good = card().encode();
        for (at, value) in (0..good.len()).flat_map(|at| (0..=255).map(move |value| (at, value))) {
            let mut bytes = good.clone();
            bytes[at] = value;
            if let Ok(card) = Card::decode(&bytes, Purpose::Lane) {
                assert!(card.qp_number >> 24 == 0 && 4096 % card.place.mtu == 0, "{card:?}");
            }
        }
    }
}
