//! What is tracked, and what each kind of change does to it.

use std::ffi::CStr;
use std::io::Write;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::{fmt, ptr};

use crate::seal::Seal;
use crate::table::Table;

pub(crate) static HEAP: Table = Table::new();
static MAPPINGS: Table = Table::new();

/// The most that may be registered for `wanted`, and a seal on that.
pub(crate) fn seal(wanted: &Range<usize>) -> Option<(Range<usize>, Seal)> {
    // Relaxed: it only saves the work, and the look below decides.
    if GIVEN_UP.load(Relaxed) {
        return None;
    }
    let sealed = HEAP.seal(wanted).or_else(|| {
        let (_, seal) = MAPPINGS.seal(wanted)?;
        // The rest of a mapping is not the caller's: another thread may unmap it at any time.
        (!CUT_WITHOUT_LOCK.load(SeqCst) && seal.is_intact()).then(|| (wanted.clone(), seal))
    })?;
    // Pairs with the fence in `give_up`: either that finds this seal, or this finds the flag.
    fence(SeqCst);
    (!GIVEN_UP.load(Relaxed)).then_some(sealed)
}

/// Once set, some calls may go round the hooks, and nothing gets a seal.
static GIVEN_UP: AtomicBool = AtomicBool::new(false);
/// The first reason for that. It is not allocated: our own calls to `malloc` and to `free` might
/// reach different allocators.
static REASON: OnceLock<[u8; 512]> = OnceLock::new();

/// Breaks every seal for good, before the first call can go round the hooks.
pub(crate) fn give_up(reason: fmt::Arguments<'_>) {
    // Release and Acquire: whoever reads `true` comes after the breaking.
    static DONE: AtomicBool = AtomicBool::new(false);
    if DONE.load(Acquire) {
        return;
    }
    // Relaxed: the fence orders it.
    if !GIVEN_UP.swap(true, Relaxed) {
        let mut text = [0; 512];
        // A path that is too long is cut short, before the last NUL.
        let _ = text[..511].as_mut().write_fmt(reason);
        // Only the first thread comes here, so this waits for nobody, not even after a fork.
        let _ = REASON.set(text);
    }
    fence(SeqCst);
    for table in [&HEAP, &MAPPINGS] {
        table.overlapping(&(0..usize::MAX), |range| table.remove(range.start));
    }
    DONE.store(true, Release);
}

pub(crate) fn why_given_up() -> Option<&'static CStr> {
    CStr::from_bytes_until_nul(REASON.get()?).ok()
}

/// Listing the rest of a mapping takes time in proportion to its size. Above this size it is paid
/// for out of `CREDIT`, or else a mapping that is cut into many pieces would take quadratic time.
const VAST: usize = 1 << 30;
/// How many times its own size a vast mapping adds to the credit.
const CUTS: usize = 8;
/// In bytes. Relaxed: it guards no data.
static CREDIT: AtomicUsize = AtomicUsize::new(0);

fn is_affordable(rest: &Range<usize>) -> bool {
    rest.len() <= VAST
        || CREDIT.fetch_update(Relaxed, Relaxed, |credit| credit.checked_sub(rest.len())).is_ok()
}

/// Call it after the kernel has made a new mapping.
pub(crate) fn mapped(span: Range<usize>, private_anonymous: bool) {
    // Whatever is still listed there has ended unseen.
    forget(&span);
    if private_anonymous {
        if span.len() > VAST {
            let more = |credit: usize| Some(credit.saturating_add(CUTS * span.len()));
            let _ = CREDIT.fetch_update(Relaxed, Relaxed, more);
        }
        MAPPINGS.insert(span);
    }
}

pub(crate) fn is_tracked_mapping(span: &Range<usize>) -> bool {
    let mut covered = 0;
    MAPPINGS.overlapping(span, |it| covered += it.end.min(span.end) - it.start.max(span.start));
    covered == span.len() && covered > 0
}

/// Call it before `span` is unmapped or replaced. Afterwards nothing can seal those addresses, so
/// there is no more to do when the call returns, by when they may be someone else's.
///
/// A heap block that it touches is no longer tracked. The rest of a mapping is, under new seals.
pub(crate) fn forget(span: &Range<usize>) {
    if span.is_empty() {
        return;
    }
    HEAP.overlapping(span, |block| HEAP.remove(block.start));
    let lock = CutLock::take();
    MAPPINGS.overlapping(span, |mapping| {
        MAPPINGS.remove(mapping.start);
        if lock.is_some() {
            let rest = [mapping.start..span.start, span.end..mapping.end];
            rest.into_iter().filter(is_affordable).for_each(|part| MAPPINGS.insert(part));
        }
    });
}

/// Runs `call`, which may drop the pages of `span` but leaves it mapped.
pub(crate) fn discarding<T>(
    spans: impl Iterator<Item = Range<usize>> + Clone,
    call: impl FnOnce() -> T,
) -> T {
    let renew = |span: Range<usize>| {
        for table in [&HEAP, &MAPPINGS] {
            table.overlapping(&span, |range| table.renew(range));
        }
    };
    spans.clone().for_each(renew);
    let result = call();
    // Meanwhile, a miss elsewhere in the same block may have widened over the old pages. The
    // kernel's own locks put its seal before this, if they put its pinning before the call.
    spans.for_each(renew);
    result
}

/// The bounds of all that was ever kept from children. Relaxed: the kernel orders `madvise` and
/// `fork`.
static NOT_INHERITED: [AtomicUsize; 2] = [AtomicUsize::new(usize::MAX), AtomicUsize::new(0)];

pub(crate) fn keep_from_children(span: Range<usize>) {
    NOT_INHERITED[0].fetch_min(span.start, Relaxed);
    NOT_INHERITED[1].fetch_max(span.end, Relaxed);
}

pub(crate) extern "C" fn in_forked_child() {
    // Relaxed: the child has one thread. A cut that was half made has only lost some tracking.
    CUTTER.store(0, Relaxed);
    forget(&(NOT_INHERITED[0].swap(usize::MAX, Relaxed)..NOT_INHERITED[1].swap(0, Relaxed)));
}

/// The thread that is cutting mappings, or 0.
static CUTTER: AtomicUsize = AtomicUsize::new(0);
/// Once set, what is listed as a mapping may have holes, and gets no new seal. SeqCst: it is seen
/// by anyone who is given those addresses again.
static CUT_WITHOUT_LOCK: AtomicBool = AtomicBool::new(false);

/// While one thread cuts a mapping, its other parts are not listed, and a second thread's cut
/// would miss them. The holder makes no call that can wait.
struct CutLock;

impl CutLock {
    const SPINS: u32 = 200;
    /// Some seconds in all.
    const NAPS: u32 = 50_000;

    /// Gives up for good if the holder cannot go on: when a signal handler has interrupted it, or
    /// in a child that was made without `fork`'s handlers.
    fn take() -> Option<Self> {
        // SAFETY: it has no preconditions.
        let this_thread = unsafe { libc::pthread_self() } as usize;
        for turn in (0..Self::SPINS + Self::NAPS).take_while(|_| !CUT_WITHOUT_LOCK.load(SeqCst)) {
            // Acquire: pairs with the drop.
            match CUTTER.compare_exchange(0, this_thread, Acquire, Relaxed) {
                Ok(_) => return Some(Self),
                Err(holder) if holder == this_thread => break,
                Err(_) if turn < Self::SPINS => std::hint::spin_loop(),
                Err(_) => nap(),
            }
        }
        CUT_WITHOUT_LOCK.store(true, SeqCst);
        None
    }
}

impl Drop for CutLock {
    fn drop(&mut self) {
        // Release: publishes the cut to the next holder.
        CUTTER.store(0, Release);
    }
}

/// A raw call, because `munmap` must not become a point at which a thread can be cancelled.
fn nap() {
    let time = libc::timespec { tv_sec: 0, tv_nsec: 20_000 };
    // SAFETY: the call reads only `time`, and `errno` is this thread's.
    unsafe {
        let errno = *libc::__errno_location();
        libc::syscall(libc::SYS_nanosleep, &raw const time, ptr::null::<u8>());
        *libc::__errno_location() = errno;
    }
}
