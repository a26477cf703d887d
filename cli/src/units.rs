//! Quantities to and from text.

/// Reads a size such as `4096`, `4K` or `1.5 MiB`.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    // `4.096` may be meant as 4096, and would be rounded to 4.
    let fraction_of_a_byte = text.contains('.') && !text.to_lowercase().contains(['k', 'm', 'g']);
    let size = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    let size = size.filter(|_| !fraction_of_a_byte).and_then(|size| size.try_into().ok());
    size.ok_or("expected a size such as 8, 4K or 1M")
}

/// A size, exactly, in the largest unit that divides it.
pub fn size(bytes: usize) -> String {
    let unit = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit])
}

/// About three digits of `value`, in the one of `units` that suits it. Each is 1,000 of the last.
pub fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[unit])
}
