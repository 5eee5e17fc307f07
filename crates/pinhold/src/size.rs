//! Sizes as people type and read them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// A number of bytes that parses from, and prints as, text for people.
///
/// Every unit is a power of 1,024, as is usual for memory: `4G`, `4gb` and `4 GiB` are one size.
/// A fraction of a byte is rounded up.
///
/// ```
/// use pinhold::ByteSize;
///
/// assert_eq!("1.5gb".parse::<ByteSize>()?.bytes(), 3 << 29);
/// assert_eq!(ByteSize::new(3 << 29).to_string(), "1.5 GiB");
/// # Ok::<(), pinhold::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub(crate) usize);

impl ByteSize {
    /// The size of that many bytes.
    pub const fn new(bytes: usize) -> Self {
        Self(bytes)
    }

    /// The number of bytes.
    pub const fn bytes(self) -> usize {
        self.0
    }
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |why: &str| {
            Error::invalid(format!(
                "{text:?} is not a size: {why}. Write it like 4096, 64K, 1.5GB or 4 GiB."
            ))
        };
        let trimmed = text.trim();
        if trimmed.contains(',') {
            return Err(bad("a comma could separate thousands or decimals"));
        }
        let in_number = |c: char| c.is_ascii_digit() || c == '.' || c == '_';
        let (number, unit) =
            trimmed.split_at(trimmed.find(|c| !in_number(c)).unwrap_or(trimmed.len()));
        let number = number.replace('_', "");
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        if whole.len() + fraction.len() == 0 || fraction.contains('.') {
            return Err(bad("it must start with a number that is not negative"));
        }
        let shift = unit_shift(unit.trim_start()).ok_or_else(|| bad("its unit is unknown"))?;
        let fraction = fraction.trim_end_matches('0');
        if shift == 0 && !fraction.is_empty() {
            return Err(bad("a fraction needs a unit"));
        }
        scale(whole, fraction, shift)
            .map(Self)
            .ok_or_else(|| bad("it is too large, or has too many digits"))
    }
}

fn unit_shift(unit: &str) -> Option<u32> {
    let unit = unit.to_ascii_lowercase();
    if matches!(&*unit, "" | "b" | "byte" | "bytes") {
        return Some(0);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let power = "kmgtpe".find(prefix)? as u32 + 1;
    matches!(rest, "" | "b" | "i" | "ib").then_some(10 * power)
}

/// `whole.fraction` times two to the `shift`, in exact arithmetic.
fn scale(whole: &str, fraction: &str, shift: u32) -> Option<usize> {
    let digits: u128 = format!("0{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    digits.checked_mul(1 << shift)?.div_ceil(divisor).try_into().ok()
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let number = format!("{:.2}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        let number = number.trim_end_matches('0').trim_end_matches('.');
        f.pad(&format!("{number} {}", UNITS[power as usize]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_what_people_type() {
        for (text, bytes) in [
            ("4096", 4096),
            ("0", 0),
            ("4G", 4 << 30),
            ("4 GiB", 4 << 30),
            ("4\u{a0}Gi", 4 << 30),
            ("1.5gb", 3 << 29),
            (" .5k\n", 512),
            ("0.1K", 103),
            ("1_000 bytes", 1000),
            ("4096.0", 4096),
            ("18446744073709551615", usize::MAX),
        ] {
            assert_eq!(text.parse::<ByteSize>().unwrap().bytes(), bytes, "{text:?}");
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, why) in [
            ("", "start with a number"),
            ("-1", "not negative"),
            ("1.2.3M", "start with a number"),
            ("1,5G", "comma"),
            ("4 gigs", "unit"),
            ("4é", "unit"),
            ("1e9", "unit"),
            ("1.5", "needs a unit"),
            ("16E", "too large"),
        ] {
            let message = text.parse::<ByteSize>().unwrap_err().to_string();
            assert!(message.contains(why), "{text:?}: {message}");
        }
    }

    #[test]
    fn prints_the_largest_unit() {
        for (bytes, text) in [(0, "0 B"), (1000, "1000 B"), (10 << 20, "10 MiB"), (1536, "1.5 KiB")]
        {
            assert_eq!(ByteSize(bytes).to_string(), text);
        }
    }
}
