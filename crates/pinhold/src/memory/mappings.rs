//! The process's mappings: which are private, and how many more fit under `vm.max_map_count`.
//!
//! Locking part of a mapping cuts it in three, and a watched mapping merges with no neighbour. No
//! call says how many mappings there are, so their list is counted now and then.

use std::fs;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicU8};

use crate::sys::vma::{self, Maps, Vma};

/// A step that may add two mappings. It is refused once that many sixteenths of the limit are in
/// use. New regions stop first, so that the memory of those that replace others can be watched.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Region = 6,
    Watch = 7,
}

// Relaxed: both are estimates, and guard no data.
/// How many steps may be asked for before the next count. A small program never needs one.
static CREDIT: AtomicIsize = AtomicIsize::new(64);
/// How many whole sixteenths of the limit were in use at the last count.
static USED: AtomicU8 = AtomicU8::new(0);

/// Whether the process has mappings to spare for `step`. If all steps ask, they stop at half.
pub(crate) fn allows(step: Step) -> bool {
    if CREDIT.fetch_sub(1, Relaxed) <= 0 {
        count();
    }
    USED.load(Relaxed) < step as u8
}

#[cold]
fn count() {
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    let sixteenth = (limit.trim().parse::<usize>().unwrap_or(65_530) / 16).max(1);
    // The credit is renewed first, so that other threads go on with the last answer.
    CREDIT.store((sixteenth / 2).min(1 << 15) as isize, Relaxed);
    if let Some(all) = vma::all() {
        USED.store((all.count() / sixteenth).min(16) as u8, Relaxed);
    }
}

/// The whole mappings that `range` lies in, if all are private and anonymous. Before Linux 6.11
/// this reads the list as text, up to the range.
pub(crate) fn private_anonymous(maps: &Maps, range: &Range<usize>) -> Option<Range<usize>> {
    match maps.query(range.start) {
        Ok(first) => join(range, first, |address| maps.query(address).ok()),
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => None,
        Err(_) => in_list(vma::all()?, range),
    }
}

fn in_list(mut lines: impl Iterator<Item = Vma>, range: &Range<usize>) -> Option<Range<usize>> {
    let mut at = |address| {
        lines.find(|vma| vma.range.end > address).filter(|vma| vma.range.start <= address)
    };
    join(range, at(range.start)?, at)
}

fn join(
    range: &Range<usize>,
    first: Vma,
    mut at: impl FnMut(usize) -> Option<Vma>,
) -> Option<Range<usize>> {
    let (start, mut last) = (first.range.start, first);
    while last.private_anonymous && last.range.end < range.end {
        last = at(last.range.end)?;
    }
    last.private_anonymous.then_some(start..last.range.end)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_unbroken_private_anonymous_memory_counts() {
        let text: &[u8] = b"1000-3000 r--p 00000000 fe:00 77    /odd \xff name\n\
            3000-5000 rw-p 00000000 00:00 0 \n\
            5000-8000 r--p 00000000 00:00 0     [heap]\n\
            9000-a000 rw-p 00000000 00:00 0 \n\
            a000-b000 rw-s 00000000 00:01 0     /SYSV00000000 (deleted)\n\
            b000-c000 ---p 00000000 00:00 0 \n";
        for (range, whole) in [
            (0x3010..0x3020, Some(0x3000..0x5000)),
            (0x4000..0x5001, Some(0x3000..0x8000)),
            (0x9000..0xa000, Some(0x9000..0xa000)),
            (0x2fff..0x3001, None),
            (0x7000..0x9001, None),
            (0x9000..0xa001, None),
            (0xb000..0xb001, None),
            (0xc000..0xc001, None),
        ] {
            assert_eq!(super::in_list(super::vma::listed_in(text), &range), whole, "{range:x?}");
        }
    }
}
