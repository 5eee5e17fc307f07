//! Storing the samples of one dataset, which must not evict each other.
//!
//! An epoch reads each sample once. If it is larger than the arena, evicting the oldest sample
//! would drop each just before its next use.

use std::ops::Range;

use pinhold::Arena;
use pinhold::arena::Block;

use crate::value::{Draft, SMALL};

/// Blocks with less than this between them are in one run.
const GAP: usize = 4096;
/// A shorter run has too few pages to be worth a system call.
const MIN_RUN: usize = 16 << 10;

/// Stores each sample whose key has no value, until one fails, and evicts no key that starts with
/// `prefix`. This copies and may wait, so release the GIL.
pub fn store<'a>(
    arena: &Arena,
    prefix: &[u8],
    mut samples: impl Iterator<Item = (&'a [u8], &'a Draft)>,
) -> pinhold::Result<()> {
    let (sparing, mut placed) = (arena.sparing(prefix), Vec::new());
    let outcome = samples.try_for_each(|(key, draft)| {
        if draft.len() <= SMALL {
            let bytes = &mut [0; SMALL][..draft.len()];
            draft.write(bytes);
            sparing.put_if_absent(key, bytes)?;
        } else if !arena.contains(key)? {
            let mut block = sparing.alloc(draft.len())?;
            if arena.disk_folder().is_none() {
                placed.push((key, draft, block));
            } else {
                // The disk may take more than memory, so each block is given up before the next.
                draft.write(&mut block);
                sparing.publish_if_absent(key, block)?;
            }
        }
        Ok(())
    });
    prefault(placed.iter().map(|(.., block)| block));
    for (key, draft, mut block) in placed {
        draft.write(&mut block);
        sparing.publish_if_absent(key, block)?;
    }
    outcome
}

/// Maps the blocks' pages with a call for each run of them, which costs less than a fault for each.
/// It asks for reading, because the kernel then maps several pages at a time.
fn prefault<'a>(blocks: impl Iterator<Item = &'a Block>) {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for block in blocks {
        let (start, end) = (block.as_ptr().addr(), block.as_ptr().addr() + block.len());
        match runs.last_mut() {
            Some(run) if (run.end..run.end + GAP).contains(&start) => run.end = end,
            _ => runs.push(start..end),
        }
    }
    for run in runs.into_iter().filter(|run| run.len() >= MIN_RUN) {
        // SAFETY: asking for the page size has no preconditions. The run's pages are in the arena's
        // writable mapping, and populating them changes no byte. If it fails, writes fault them in.
        unsafe {
            let start = run.start & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
            libc::madvise(start as *mut _, run.end - start, libc::MADV_POPULATE_READ);
        }
    }
}
