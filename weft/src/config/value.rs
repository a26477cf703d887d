//! Values to and from the text that people type.

use std::{net::IpAddr, time::Duration};

use weft_core::{Result, SettingKind, Value};

use super::{invalid, source::spelling};

/// Short enough to add to any `Instant`.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// Reads trimmed `text`. The error says what was expected.
pub(super) fn parse(kind: SettingKind, text: &str) -> Result<Value> {
    let word = text.to_lowercase();
    let expected = |what: String| invalid(format!("{text:?} is not {what}"));
    let bounded = |number: Option<u64>, least, most, what: &str| {
        let number = number.filter(|number| (least..=most).contains(number));
        number.map(Value::Number).ok_or_else(|| {
            let [least, most] = [least, most].map(|bound| show(kind, &Value::Number(bound)));
            expected(format!("{what} from {least} to {most}"))
        })
    };
    match kind {
        SettingKind::Size(least, most) => {
            // `4.096` may be meant as 4096, and would be rounded to 4.
            let fraction_of_a_byte = word.contains('.') && !word.contains(['k', 'm', 'g', 't']);
            let size = parse_size::Config::new().with_binary().parse_size(text).ok();
            bounded(size.filter(|_| !fraction_of_a_byte), least, most, "a size, such as 64k,")
        }
        SettingKind::Count(least, most) => {
            bounded(text.parse().ok(), least, most, "a whole number")
        }
        SettingKind::Flag => match &*word {
            "1" | "true" | "yes" | "on" => Ok(Value::Flag(true)),
            "0" | "false" | "no" | "off" => Ok(Value::Flag(false)),
            _ => Err(expected("one of true, false, yes, no, on, off, 1, 0".into())),
        },
        SettingKind::Time => match humantime::parse_duration(&word) {
            Ok(time) if time <= LONGEST => Ok(Value::Time(time)),
            _ => Err(expected("a time of up to a year with its unit, such as 30s or 200us".into())),
        },
        SettingKind::Choice(choices) => {
            let choice = choices.iter().find(|choice| spelling(choice) == spelling(text));
            let choice =
                choice.ok_or_else(|| expected(format!("one of {}", choices.join(", "))))?;
            Ok(Value::Text((*choice).to_owned()))
        }
        SettingKind::Text => Ok(Value::Text(text.to_owned())),
    }
}

/// Text that [`parse`] reads as `value`.
pub(super) fn show(kind: SettingKind, value: &Value) -> String {
    match value {
        Value::Number(size @ 1..) if matches!(kind, SettingKind::Size(..)) => {
            let unit = (size.trailing_zeros() as usize / 10).min(4);
            format!("{} {}", size >> (10 * unit), ["B", "KiB", "MiB", "GiB", "TiB"][unit])
        }
        Value::Number(number) => number.to_string(),
        Value::Flag(flag) => flag.to_string(),
        Value::Time(time) => humantime::format_duration(*time).to_string(),
        Value::Text(text) => text.clone(),
    }
}

/// The items of a comma list.
pub(super) fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// An IP address, with or without the brackets that IPv6 has in a `host:port`.
pub(super) fn address(text: &str) -> Result<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    bare.parse().map_err(|_| invalid(format!("{text:?} is not an IP address without a port")))
}
