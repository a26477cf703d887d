//! The parts of libfabric's headers that we use, under their C names, as of release 1.17. Later
//! releases only append to these structures. `layout` checks all of it against the real headers.

#![allow(non_camel_case_types)]

/// Declares constants, and lists them for the layout test.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*
        #[cfg(test)]
        pub const VALUES: &[(&str, u64)] = &[$($((stringify!($name), $name as u64),)*)*];
    };
}

/// Declares C structures, and lists them for the layout test.
macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(#[repr(C)] #[derive(Clone, Copy)] pub struct $name { $(pub $field: $type),* })*
        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::layout::Layout] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        )),*];
    };
}

mod constants;
#[cfg(test)]
mod layout;
mod structs;
mod tables;

pub use self::{constants::*, structs::*, tables::*};

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
