//! The provider's own variable. Everything else is one of Weft's `FABRIC_*` settings.

use std::env;

use weft::{Error, ErrorKind};

/// The most memory that an endpoint holds in copies of injected transfers, unless a peer waits for
/// a later one.
const BACKLOG: &str = "FI_WEFT_BACKLOG";

pub fn backlog_ceiling() -> weft::Result<usize> {
    parse_ceiling(&env::var_os(BACKLOG).unwrap_or_default().to_string_lossy())
}

fn parse_ceiling(text: &str) -> weft::Result<usize> {
    const DEFAULT: usize = 256 << 20;
    const LEAST: usize = 1 << 20;
    let text = text.trim();
    if text.is_empty() {
        return Ok(DEFAULT);
    }
    let size = parse_size::Config::new().with_binary().parse_size(text).ok();
    size.and_then(|size| size.try_into().ok()).filter(|size| *size >= LEAST).ok_or_else(|| {
        let why = format!("{BACKLOG}: {text:?} is not a size of at least 1 MiB, such as 512M");
        Error::new(ErrorKind::Invalid, why)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ceiling_is_read_as_people_type_it() {
        for text in ["", " ", "256M", " 256 mib\r\n", "0.25G", "268435456"] {
            assert_eq!(parse_ceiling(text).unwrap(), 256 << 20, "{text:?}");
        }
        for text in ["256", "0", "-1G", "plenty"] {
            assert!(parse_ceiling(text).unwrap_err().to_string().contains(BACKLOG), "{text:?}");
        }
    }
}
