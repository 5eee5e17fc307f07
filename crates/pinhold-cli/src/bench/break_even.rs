//! From which size it pays to send a buffer where it is, instead of copying it into a pool's.

use std::{fmt, iter};

use pinhold::ByteSize;

use super::row::{Row, median};

/// A lead of less than this is within the noise of a quiet machine.
const LEAD: f64 = 1.02;
/// The strategies that send the application's own buffer, and when each applies.
const ZERO_COPY: [(&str, &str); 2] =
    [("cache", "a buffer that is used again"), ("register-each", "a buffer that is used once")];

pub(super) struct BreakEven {
    pub(super) strategy: &'static str,
    case: &'static str,
    /// The smallest size from which the strategy wins at every size that was tried.
    pub(super) from: Option<usize>,
}

/// The break-even of each zero-copy strategy that `rows`, sorted by size, can compare with `copy`.
pub(super) fn find(rows: &[Row]) -> Vec<BreakEven> {
    let of = |strategy: &'static str| rows.iter().filter(move |row| row.strategy == strategy);
    // Passes that ran side by side met the same load, so their ratio is steadier than either rate.
    let wins = |(ours, copy): &(&Row, &Row)| {
        median(iter::zip(&ours.rates, &copy.rates).map(|(ours, copy)| ours / copy).collect())
            >= LEAD
    };
    let compare = |(strategy, case)| {
        let mut pairs = iter::zip(of(strategy).rev(), of("copy").rev()).peekable();
        pairs.peek()?;
        let from = pairs.take_while(wins).last().map(|(row, _)| row.size);
        Some(BreakEven { strategy, case, from })
    };
    ZERO_COPY.into_iter().filter_map(compare).collect()
}

impl fmt::Display for BreakEven {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "For {} ({} against copy), zero-copy ", self.case, self.strategy)?;
        match self.from {
            Some(size) => write!(f, "wins from {}.", ByteSize::new(size)),
            None => write!(f, "does not win at the largest size tried."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn needs_a_lead_at_every_larger_size() {
        let rows = |strategy, rates: [f64; 4]| {
            iter::zip([1, 2, 3, 4], rates).map(move |(size, rate)| {
                let mut row = Row::new(strategy, size);
                // One pass that the machine disturbed decides nothing.
                row.rates = vec![rate, if strategy == "copy" { 1e9 } else { 1.0 }, rate];
                row
            })
        };
        for (cache, from) in [
            ([110.0, 90.0, 110.0, 120.0], Some(3)),
            ([101.0, 110.0, 110.0, 110.0], Some(2)),
            ([110.0; 4], Some(1)),
            ([110.0, 110.0, 110.0, 100.0], None),
        ] {
            let found =
                find(&rows("cache", cache).chain(rows("copy", [100.0; 4])).collect::<Vec<_>>());
            assert_eq!(found.iter().map(|found| found.from).collect::<Vec<_>>(), [from]);
        }
        assert!(find(&rows("cache", [1.0; 4]).collect::<Vec<_>>()).is_empty());
    }
}
