//! The `mmap` family, and the same system calls made through `syscall`.

use std::ffi::{c_int, c_long, c_uint};
use std::ops::Range;
use std::{iter, mem, ptr};

use libc::{MAP_FAILED, iovec, off_t};

use crate::next::{self, Address};
use crate::tracking::{self, discarding, forget};

/// The pages that `len` bytes at `start` touch, for arguments that the kernel has not checked yet.
fn pages(start: usize, len: usize) -> Range<usize> {
    // SAFETY: it only reads what the kernel gave the process at its start.
    let mask = unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize - 1;
    start & !mask..start.saturating_add(len).saturating_add(mask) & !mask
}

/// The same for what may be in huge pages of any size that `start` is aligned to. The kernel rounds
/// such a mapping up to whole ones.
fn huge_pages(start: usize, len: usize) -> Range<usize> {
    match 1usize << start.trailing_zeros().min(34) {
        size @ 0x10000.. => pages(start, len.checked_next_multiple_of(size).unwrap_or(len)),
        _ => pages(start, len),
    }
}

fn before_mmap(start: usize, len: usize, flags: c_int) {
    if flags & libc::MAP_FIXED != 0 && flags & libc::MAP_FIXED_NOREPLACE == 0 {
        let ordinary = flags & (libc::MAP_ANONYMOUS | libc::MAP_HUGETLB) == libc::MAP_ANONYMOUS;
        forget(&if ordinary { pages(start, len) } else { huge_pages(start, len) });
    }
}

fn before_mremap(start: usize, len: usize, new_len: usize, flags: c_int, target: usize) {
    crate::listeners::note_remap();
    forget(&pages(start, len));
    if flags & libc::MREMAP_FIXED != 0 {
        forget(&pages(target, new_len));
    }
}

fn before_shmat(id: c_int, start: usize, flags: c_int) {
    if flags & libc::SHM_REMAP != 0 {
        // SAFETY: zeroes are a `shmid_ds`, and the call writes only that.
        let len = unsafe {
            let mut segment: libc::shmid_ds = mem::zeroed();
            (libc::shmctl(id, libc::IPC_STAT, &mut segment) == 0).then_some(segment.shm_segsz)
        };
        // The right to attach includes the right to ask, so without an answer the call fails too.
        forget(&len.map_or(0..0, |len| huge_pages(pages(start, 0).start, len)));
    }
}

/// `new` gives the new end of the data segment from the present one.
fn before_brk(new: impl FnOnce(usize) -> usize) {
    // SAFETY: with these arguments the call changes nothing.
    let end = unsafe { next::syscall(libc::SYS_brk, 0, 0, 0, 0, 0, 0) } as usize;
    // An end of 0 only asks.
    forget(&Some(new(end)).filter(|&new| new != 0).map_or(0..0, |new| new..end));
}

/// Advice that this does not know counts as dropping pages.
fn advised<T>(
    spans: impl Iterator<Item = Range<usize>> + Clone,
    advice: c_int,
    call: impl FnOnce() -> T,
) -> T {
    use libc::*;
    const MADV_COLLAPSE: c_int = 25;
    match advice {
        MADV_DONTFORK => spans.for_each(tracking::keep_from_children),
        MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_DOFORK => {}
        MADV_HUGEPAGE | MADV_NOHUGEPAGE | MADV_COLLAPSE | MADV_DONTDUMP | MADV_DODUMP => {}
        MADV_WIPEONFORK | MADV_KEEPONFORK | MADV_POPULATE_READ | MADV_POPULATE_WRITE => {}
        _ => return discarding(spans, call),
    }
    call()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    start: Address,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> Address {
    before_mmap(start.addr(), len, flags);
    // SAFETY: the caller keeps the same contract.
    let new = unsafe { next::mmap(start, len, protection, flags, fd, offset) };
    if new != MAP_FAILED {
        let kind = flags & (libc::MAP_TYPE | libc::MAP_ANONYMOUS);
        // Mere reservations of address space can be vast, and are left out.
        let wanted =
            kind == libc::MAP_PRIVATE | libc::MAP_ANONYMOUS && protection != libc::PROT_NONE;
        tracking::mapped(pages(new.addr(), len), wanted);
    }
    new
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    start: Address,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> Address {
    // SAFETY: with 64 bits, the two are one.
    unsafe { mmap(start, len, protection, flags, fd, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: Address, len: usize) -> c_int {
    forget(&pages(start.addr(), len));
    // SAFETY: the caller keeps the same contract.
    unsafe { next::munmap(start, len) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    start: Address,
    len: usize,
    new_len: usize,
    flags: c_int,
    target: Address,
) -> Address {
    let was_tracked = tracking::is_tracked_mapping(&pages(start.addr(), len));
    before_mremap(start.addr(), len, new_len, flags, target.addr());
    // SAFETY: the caller keeps the same contract. `target` is read only if a flag asks for it.
    let new = unsafe { next::mremap(start, len, new_len, flags, target) };
    if new != MAP_FAILED {
        tracking::mapped(pages(new.addr(), new_len), was_tracked);
    }
    new
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: Address, len: usize, advice: c_int) -> c_int {
    // SAFETY: the caller keeps the same contract.
    let call = || unsafe { next::madvise(start, len, advice) };
    advised(iter::once(pages(start.addr(), len)), advice, call)
}

/// glibc passes Linux's own advice on from here too.
#[unsafe(no_mangle)]
unsafe extern "C" fn posix_madvise(start: Address, len: usize, advice: c_int) -> c_int {
    // SAFETY: the caller keeps the same contract.
    let call = || unsafe { next::posix_madvise(start, len, advice) };
    advised(iter::once(pages(start.addr(), len)), advice, call)
}

/// The process may be this one. If it is another, some seals are broken for nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn process_madvise(
    process: c_int,
    parts: *const iovec,
    count: usize,
    advice: c_int,
    flags: c_uint,
) -> isize {
    let (number, address) = (libc::SYS_process_madvise, parts.expose_provenance());
    let [process, how, flags] = [process as usize, advice as usize, flags as usize];
    // SAFETY: the caller keeps the same contract.
    let done = unsafe { next::syscall(number, process, address, count, how, flags, 0) };
    // Only now is it known that the list can be read. Whoever uses the memory again comes later.
    // SAFETY: `errno` is this thread's.
    let began = done >= 0 || unsafe { *libc::__errno_location() } == libc::ENOMEM;
    // SAFETY: the kernel has read that many.
    let parts = (0..if began { count } else { 0 }).map(|index| unsafe { parts.add(index).read() });
    advised(parts.map(|part| pages(part.iov_base.addr(), part.iov_len)), advice, || done as isize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shmat(id: c_int, start: Address, flags: c_int) -> Address {
    before_shmat(id, start.addr(), flags);
    // SAFETY: the caller keeps the same contract.
    unsafe { next::shmat(id, start, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn brk(end: Address) -> c_int {
    before_brk(|_| end.addr());
    // SAFETY: the caller keeps the same contract.
    unsafe { next::brk(end) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sbrk(change: isize) -> Address {
    if change < 0 {
        before_brk(|end| end.saturating_add_signed(change));
    }
    // SAFETY: the caller keeps the same contract.
    unsafe { next::sbrk(change) }
}

/// What is mapped this way is not tracked, since the tables get their own memory so. Arguments that
/// the caller did not pass are garbage, which the kernel does not read either.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: the caller keeps the same contract.
    let call = || unsafe { next::syscall(number, a, b, c, d, e, f) };
    match number {
        libc::SYS_mmap => before_mmap(a, b, d as c_int),
        libc::SYS_munmap => forget(&pages(a, b)),
        libc::SYS_mremap => before_mremap(a, b, c, d as c_int, e),
        libc::SYS_shmat => before_shmat(a as c_int, b, c as c_int),
        libc::SYS_brk => before_brk(|_| a),
        libc::SYS_madvise => return advised(iter::once(pages(a, b)), c as c_int, call),
        libc::SYS_process_madvise => {
            let parts = ptr::with_exposed_provenance(b);
            // SAFETY: as above.
            return unsafe { process_madvise(a as c_int, parts, c, d as c_int, e as c_uint) }
                as c_long;
        }
        _ => {}
    }
    call()
}
