//! Finds every store and system call of a piece of code, by running it in a copy of the process in
//! which all memory but the thread's own stack is read-only. Each fault is noted and stepped over.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, PROT_READ, PROT_WRITE, sock_filter};
use pinhold_testkit::{Mapping, Mappings, install_filter, map};

pub const LINE: usize = 64;
const PAGE: usize = 4096;
const TRAP_FLAG: i64 = 1 << 8;
/// The tracer's own `mprotect`s carry this in an argument that the call ignores.
const OURS: u32 = 0x7ACE;

/// The stores that the copy has made, in memory that it shares with the test. Relaxed is enough,
/// because the copy has one thread and has ended before the test reads the notes.
struct Notes {
    count: AtomicUsize,
    /// The index of the first store of the instruction that is being stepped over.
    stepped: AtomicUsize,
    addresses: [AtomicUsize; 1 << 16],
}

thread_local! {
    static NOTES: std::cell::Cell<Option<&'static Notes>> = const { std::cell::Cell::new(None) };
}

fn protect(range: Range<usize>, rights: libc::c_int) {
    // SAFETY: only the copy calls this, and it handles the faults that follow.
    unsafe { libc::syscall(libc::SYS_mprotect, range.start, range.len(), rights, OURS) };
}

fn page_of(address: usize) -> Range<usize> {
    address / PAGE * PAGE..(address / PAGE + 1) * PAGE
}

extern "C" fn on_signal(
    signal: libc::c_int,
    info: &libc::siginfo_t,
    context: &mut libc::ucontext_t,
) {
    let notes = NOTES.get().expect("the notes were set before the fork");
    let flags = &mut context.uc_mcontext.gregs[libc::REG_EFL as usize];
    if signal == libc::SIGSEGV {
        // SAFETY: a fault has an address.
        let address = unsafe { info.si_addr() }.addr();
        notes.addresses[notes.count.fetch_add(1, Relaxed)].store(address, Relaxed);
        protect(page_of(address), PROT_READ | PROT_WRITE);
        *flags |= TRAP_FLAG;
    } else {
        let count = notes.count.load(Relaxed);
        for address in &notes.addresses[notes.stepped.swap(count, Relaxed)..count] {
            protect(page_of(address.load(Relaxed)), PROT_READ);
        }
        *flags &= !TRAP_FLAG;
    }
}

fn writable_mappings() -> Vec<Range<usize>> {
    let writable =
        |mapping: Mapping| mapping.permissions.starts_with("rw").then_some(mapping.range);
    Mappings::brief().iter().filter_map(writable).collect()
}

/// The calling thread's stack, with its thread-local storage.
fn own_stack() -> Range<usize> {
    // SAFETY: the attributes are filled in before they are read, and destroyed after.
    unsafe {
        let (mut attributes, mut start, mut len) = (mem::zeroed(), ptr::null_mut(), 0);
        assert_eq!(libc::pthread_getattr_np(libc::pthread_self(), &mut attributes), 0);
        libc::pthread_attr_getstack(&attributes, &mut start, &mut len);
        libc::pthread_attr_destroy(&mut attributes);
        start.addr()..start.addr() + len
    }
}

fn kill_on_system_calls() {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let equal = |value: libc::c_long, jt, jf| step(BPF_JMP | BPF_JEQ, value as u32, jt, jf);
    install_filter(&mut [
        load(mem::offset_of!(libc::seccomp_data, nr)),
        equal(libc::SYS_rt_sigreturn, 4, 0),
        equal(libc::SYS_exit_group, 3, 0),
        equal(libc::SYS_mprotect, 0, 3),
        load(mem::offset_of!(libc::seccomp_data, args) + 3 * 8),
        equal(OURS.into(), 0, 1),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0, 0),
    ]);
}

/// The cache lines that `work` writes outside its thread's stack, or `None` if it makes a system
/// call. No other thread may be inside the allocator or the library meanwhile.
pub fn lines_written(work: impl FnOnce()) -> Option<BTreeSet<usize>> {
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new and is never unmapped, and zeroes are valid `Notes`.
    let notes: &Notes = unsafe { &*map(ptr::null_mut(), size_of::<Notes>(), flags, -1).cast() };
    NOTES.set(Some(notes));
    let (stack, start) = (own_stack(), ptr::from_ref(notes).addr());
    let mut parts = writable_mappings();
    for keep in [stack, start..(start + size_of::<Notes>()).next_multiple_of(PAGE)] {
        let around =
            |p: Range<usize>| [p.start..p.end.min(keep.start), p.start.max(keep.end)..p.end];
        parts = parts.into_iter().flat_map(around).filter(|part| !part.is_empty()).collect();
    }
    let mut status = -1;
    // SAFETY: the raw call runs no fork handlers, so the library takes the copy for this process.
    // The copy ends with `_exit`.
    unsafe {
        let copy = libc::syscall(libc::SYS_fork) as libc::pid_t;
        if copy == 0 {
            let mut action: libc::sigaction = mem::zeroed();
            (action.sa_sigaction, action.sa_flags) =
                (on_signal as *const () as usize, libc::SA_SIGINFO);
            libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
            libc::sigaction(libc::SIGTRAP, &action, ptr::null_mut());
            libc::setrlimit(libc::RLIMIT_CORE, &mem::zeroed());
            kill_on_system_calls();
            parts.iter().for_each(|part| protect(part.clone(), PROT_READ));
            work();
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(copy, &mut status, 0), copy);
    }
    if libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGSYS {
        return None;
    }
    assert_eq!(status, 0, "the traced copy failed");
    let stores = &notes.addresses[..notes.count.load(Relaxed)];
    Some(stores.iter().map(|address| address.load(Relaxed) / LINE * LINE).collect())
}
