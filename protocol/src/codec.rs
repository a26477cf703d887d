//! Little-endian encoding of the fields of frames and control messages.
//!
//! Decoding never allocates more than the bytes that it was given.

use bytes::BufMut;
use weft_core::RemoteSpan;

use crate::{OpId, Selector, Space, Tag};

pub(crate) trait Field: Sized {
    fn put(&self, out: &mut impl BufMut);
    fn get(from: &mut &[u8]) -> Option<Self>;

    fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Field for $type {
            #[inline]
            fn put(&self, out: &mut impl BufMut) {
                out.put_slice(&self.to_le_bytes());
            }

            #[inline]
            fn get(from: &mut &[u8]) -> Option<Self> {
                let (bytes, rest) = from.split_first_chunk()?;
                *from = rest;
                Some(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}
numbers!(u8, u32, u64);

impl Field for usize {
    fn put(&self, out: &mut impl BufMut) {
        (*self as u64).put(out);
    }

    /// No size exceeds `isize::MAX`, so two of them add without overflow.
    fn get(from: &mut &[u8]) -> Option<Self> {
        isize::try_from(u64::get(from)?).ok().map(isize::cast_unsigned)
    }
}

impl Field for bool {
    fn put(&self, out: &mut impl BufMut) {
        u8::from(*self).put(out);
    }

    #[inline]
    fn get(from: &mut &[u8]) -> Option<Self> {
        Some(u8::get(from)? != 0)
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut impl BufMut) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn get(from: &mut &[u8]) -> Option<Self> {
        if bool::get(from)? { T::get(from).map(Some) } else { Some(None) }
    }
}

impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut impl BufMut) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn get(from: &mut &[u8]) -> Option<Self> {
        (0..u32::get(from)?).map(|_| T::get(from)).collect()
    }
}

impl Field for String {
    fn put(&self, out: &mut impl BufMut) {
        Vec::from(self.as_str()).put(out);
    }

    /// A peer's text ends up in errors and logs, so it loses its control characters here.
    fn get(from: &mut &[u8]) -> Option<Self> {
        Some(Self::from_utf8(Vec::get(from)?).ok()?.replace(char::is_control, " "))
    }
}

impl Field for Tag {
    fn put(&self, out: &mut impl BufMut) {
        self.space.0.put(out);
        self.data.is_some().put(out);
        self.bits.put(out);
        self.data.iter().for_each(|data| data.put(out));
    }

    #[inline]
    fn get(from: &mut &[u8]) -> Option<Self> {
        let (space, has_data, bits) = (Space(u8::get(from)?), bool::get(from)?, u64::get(from)?);
        Some(Self { space, bits, data: if has_data { Some(u64::get(from)?) } else { None } })
    }
}

/// Without its source, which only means something to the endpoint that made it.
impl Field for Selector {
    fn put(&self, out: &mut impl BufMut) {
        self.space().0.put(out);
        self.bits.put(out);
        self.ignore.put(out);
    }

    fn get(from: &mut &[u8]) -> Option<Self> {
        let space = Space(u8::get(from)?);
        Some(Self::tag(u64::get(from)?).ignore(u64::get(from)?).in_space(space))
    }
}

/// Implements [`Field`] for a struct as its fields in a row.
macro_rules! record {
    ($name:ident { $($field:ident),* }) => {
        impl $crate::codec::Field for $name {
            fn put(&self, out: &mut impl bytes::BufMut) {
                $($crate::codec::Field::put(&self.$field, out);)*
            }

            fn get(from: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::codec::Field::get(from)?),* })
            }
        }
    };
}
record!(OpId { serial, slot });
record!(RemoteSpan { address, key, mapped });

/// Defines an enum that is encoded as its variant's number and then its fields.
macro_rules! variants {
    ($(#[$meta:meta])* $vis:vis enum $name:ident {
        $($(#[$doc:meta])* $number:literal $variant:ident { $($field:ident: $type:ty),* $(,)? },)*
    }) => {
        $(#[$meta])*
        $vis enum $name {
            $($(#[$doc])* $variant { $($field: $type),* },)*
        }

        impl $crate::codec::Field for $name {
            fn put(&self, out: &mut impl bytes::BufMut) {
                match self {
                    $(Self::$variant { $($field),* } => {
                        out.put_u8($number);
                        $($crate::codec::Field::put($field, out);)*
                    })*
                }
            }

            fn get(from: &mut &[u8]) -> Option<Self> {
                match <u8 as $crate::codec::Field>::get(from)? {
                    $($number => Some(Self::$variant { $($field: $crate::codec::Field::get(from)?),* }),)*
                    _ => None,
                }
            }
        }
    };
}

pub(crate) use {record, variants};
