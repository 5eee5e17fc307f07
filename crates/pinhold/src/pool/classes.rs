//! Size classes, and finding the one for a length.

use super::id::GRAIN;
use crate::sys::{out_of_line, page_size};

pub(super) const MAX_CLASSES: usize = 128;

const SMALL: usize = 4096;
/// The table covers lengths up to this, which is also the largest default class.
const TABLED: usize = 4 << 20;
/// The table has a place for each grain up to this, and for each 4 KiB above.
const FINE: usize = 64 << 10;
/// The place of a length above `FINE` is this much more than its count of 4 KiB.
const COARSE: usize = FINE / GRAIN - FINE / SMALL;
const PLACES: usize = COARSE + TABLED / SMALL + 1;

/// Rounds a size up, to a multiple of 64 bytes below 4 KiB and of a page from there.
pub(super) fn round(size: usize) -> Option<usize> {
    let fine = size.checked_next_multiple_of(GRAIN)?;
    if fine < SMALL { Some(fine) } else { fine.checked_next_multiple_of(page_size()) }
}

/// From 16 KiB up, each doubling has four classes, so a buffer is at most 25% above its request.
pub(super) fn default_sizes() -> impl Iterator<Item = usize> {
    let quarters = (14..TABLED.ilog2()).flat_map(|power| (5..=8).map(move |n| n << (power - 2)));
    [512, 1024, 1536, 2048, 3072, 4096, 8192, 12288, 16384].into_iter().chain(quarters)
}

/// The class of each length up to 4 MiB, or the count of classes if none is large enough.
pub(super) struct ClassTable([u8; PLACES]);

impl ClassTable {
    /// `sizes` are rounded, and in order.
    pub(super) fn new(sizes: &[usize]) -> Self {
        const { assert!(MAX_CLASSES <= u8::MAX as usize) };
        Self(std::array::from_fn(|place| {
            let longest =
                if place <= FINE / GRAIN { place * GRAIN } else { (place - COARSE) * SMALL };
            sizes.partition_point(|&size| size < longest) as u8
        }))
    }

    /// A mix of lengths can cost a mispredicted branch only if some are above 64 KiB, and the I/O
    /// of such buffers costs far more.
    #[inline(always)]
    #[expect(clippy::manual_div_ceil, reason = "it guards against an overflow that cannot happen")]
    pub(super) fn get(&self, len: usize) -> Option<u8> {
        let place = if len <= FINE {
            (len + GRAIN - 1) / GRAIN
        } else {
            out_of_line();
            (len <= TABLED).then(|| COARSE + (len + SMALL - 1) / SMALL)?
        };
        Some(self.0[place])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_agrees_with_a_search() {
        for sizes in [default_sizes().collect(), vec![64, 4032, 8192], vec![4096, 8 << 20]] {
            let table = ClassTable::new(&sizes);
            let near_borders = (0..=TABLED).step_by(GRAIN).flat_map(|len| [len.max(1) - 1, len]);
            for len in near_borders.chain((1..TABLED).step_by(GRAIN)) {
                let class = sizes.partition_point(|&size| size < len);
                assert_eq!(table.get(len), Some(class as u8), "{len}");
            }
            assert_eq!([TABLED + 1, usize::MAX].map(|len| table.get(len)), [None; 2]);
        }
    }
}
