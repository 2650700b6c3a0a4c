//! Sizes and counts as people write them.

use std::fmt;
use std::str::FromStr;

/// A byte count. `KB`, `MB`, `GB` and `TB` are powers of 1,000; `KiB` or a bare `K`, and so on,
/// are powers of 1,024. Case does not matter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a size: {reason}")]
pub struct SizeError {
    text: String,
    reason: &'static str,
}

const PREFIXES: [&str; 5] = ["K", "M", "G", "T", "P"];

fn unit_bytes(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_uppercase();
    if matches!(unit.as_str(), "" | "B") {
        return Some(1);
    }
    PREFIXES.iter().zip(1..).find_map(|(prefix, power)| match unit.strip_prefix(prefix)? {
        "B" => Some(1000u128.pow(power)),
        "" | "I" | "IB" => Some(1024u128.pow(power)),
        _ => None,
    })
}

/// Reads digits with any underscores, or a whole number as a program prints a float: `2.0` or `1e6`.
/// `1.000` is refused, since in much of the world it is a thousand.
pub fn parse_whole_number(text: &str) -> Option<i128> {
    let text = text.replace('_', "");
    let is_float = text.ends_with(".0") || text.contains(['e', 'E']);
    // Past 2^53, a float no longer tells neighbouring numbers apart.
    let is_exact = |number: &f64| number.fract() == 0.0 && number.abs() <= (1u64 << 53) as f64;
    match is_float {
        true => text.parse().ok().filter(is_exact).map(|number| number as i128),
        false => text.parse().ok(),
    }
}

impl FromStr for ByteSize {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let refuse = |reason| SizeError { text: text.chars().take(64).collect(), reason };
        let trimmed = text.trim();
        if let Some(Ok(bytes)) = parse_whole_number(trimmed).map(u64::try_from) {
            return Ok(Self(bytes));
        }
        let (number, unit) =
            trimmed.split_at(trimmed.find(char::is_alphabetic).unwrap_or(trimmed.len()));
        let number = number.trim_end().replace('_', "");
        if number.starts_with('-') {
            return Err(refuse("it is negative"));
        }
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        let digits = format!("{whole}{fraction}");
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(refuse("write a number without commas, then a unit, such as 1.5GiB"));
        }
        let unit = unit_bytes(unit)
            .ok_or_else(|| refuse("the units are B, KiB, MiB, GiB, TiB, KB, MB, GB and TB"))?;
        if unit == 1 && !matches!(fraction, "" | "0") {
            return Err(refuse("a fraction needs a unit, such as 1.5GiB"));
        }
        let scaled = digits.parse::<u128>().ok().and_then(|digits| digits.checked_mul(unit));
        let scale =
            u32::try_from(fraction.len()).ok().and_then(|places| 10u128.checked_pow(places));
        let bytes =
            scaled.zip(scale).and_then(|(scaled, scale)| u64::try_from(scaled / scale).ok());
        bytes.map(Self).ok_or_else(|| refuse("it is too large"))
    }
}

impl fmt::Display for ByteSize {
    /// Formats the size in binary units, rounded to two decimals.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).min(PREFIXES.len());
        if power == 0 {
            return f.pad(&format!("{} B", self.0));
        }
        let number = format!("{:.2}", self.0 as f64 / 1024f64.powi(power as i32));
        let number = number.trim_end_matches('0').trim_end_matches('.');
        f.pad(&format!("{number} {}iB", PREFIXES[power - 1]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_as_people_write_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("1_000 B", 1000),
            ("1e9", 1_000_000_000),
            ("4096.0", 4096),
            ("1GiB", 1 << 30),
            (" 1.5 gib ", 3 << 29),
            ("1.5\u{a0}GiB", 3 << 29),
            ("512M", 512 << 20),
            ("512Mi", 512 << 20),
            ("1GB", 1_000_000_000),
            (".5k", 512),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
    }

    #[test]
    fn names_the_cause_of_a_refusal() {
        for (text, cause) in [
            ("", "write a number"),
            ("1,5GiB", "commas"),
            ("-1GiB", "negative"),
            ("1 gig", "units"),
            ("1.5", "needs a unit"),
            ("8.000", "needs a unit"),
            ("99999999999TiB", "too large"),
        ] {
            let message = text.parse::<ByteSize>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn prints_for_people() {
        let printed = [0, 1023, 10 << 10, 3 << 29].map(|bytes| ByteSize(bytes).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "10 KiB", "1.5 GiB"]);
    }
}
