//! The kernel's locks on pages. The calls are raw, because sanitizers turn some, but not all, of
//! the C library's wrappers into no-ops.

use std::ops::Range;
use std::{env, io};

use crate::runtime::fork::PerProcess;
use crate::sys::{check, page_size, vma};

/// Valgrind does not know `mlock2`, and takes `msync` for a read of whole pages. It would report
/// both as errors of the program's.
fn is_under_valgrind() -> bool {
    static ANSWER: PerProcess<bool> =
        PerProcess::with(|| env::var("LD_PRELOAD").is_ok_and(|it| it.contains("/vgpreload_core")));
    *ANSWER.get()
}

/// Locks pages and makes them present. It then adds the on-fault flag, which changes nothing for
/// them, but is the mark by which a lock of ours is known after `mremap` has moved it.
pub(super) fn lock(pages: &Range<usize>) -> io::Result<()> {
    // SAFETY: locking changes no contents, and the kernel checks the range.
    unsafe {
        check(libc::syscall(libc::SYS_mlock, pages.start, pages.len()))?;
        if !is_under_valgrind() {
            libc::syscall(libc::SYS_mlock2, pages.start, pages.len(), libc::MLOCK_ONFAULT);
        }
    }
    Ok(())
}

/// Whether any of the pages is locked. `msync` refuses to invalidate locked pages, and does nothing
/// to others.
pub(super) fn has_lock(pages: &Range<usize>) -> bool {
    // SAFETY: the call changes nothing.
    let ask =
        || unsafe { libc::syscall(libc::SYS_msync, pages.start, pages.len(), libc::MS_INVALIDATE) };
    !is_under_valgrind()
        && check(ask()).is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
}

/// The parts of `pages` that are locked.
pub(super) fn locked_parts(pages: Range<usize>) -> Vec<Range<usize>> {
    let mut parts = if has_lock(&pages) { mapped_parts(pages) } else { Vec::new() };
    parts.retain(has_lock);
    parts
}

/// Unlocks what is mapped of `pages`, and says whether that was all of them. `munlock` stops at
/// the first hole, and a late deregistration may find any number of holes.
pub(super) fn unlock(pages: Range<usize>) -> bool {
    // SAFETY: unlocking changes no contents, and the kernel checks the range.
    let unlock = |part: &Range<usize>| unsafe {
        libc::syscall(libc::SYS_munlock, part.start, part.len()) == 0
    };
    unlock(&pages) || {
        let parts = if is_under_valgrind() { mapped_parts(pages) } else { locked_parts(pages) };
        parts.iter().for_each(|part| _ = unlock(part));
        false
    }
}

/// Splits `pages` into parts that each lie in one mapping or in none.
fn mapped_parts(pages: Range<usize>) -> Vec<Range<usize>> {
    /// For this many pages, a call for each costs less than listing a large process's mappings.
    const FEW_PAGES: usize = 256;
    let listed = (pages.len() > FEW_PAGES * page_size()).then(|| vma::within(&pages)).flatten();
    match listed {
        Some(listed) => listed.into_iter().map(|vma| vma.range).collect(),
        None => pages.step_by(page_size()).map(|page| page..page + page_size()).collect(),
    }
}

/// How many bytes this process has locked.
pub(super) fn locked_bytes() -> Option<usize> {
    Some(crate::sys::status_field("VmLck:")?.strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
}
