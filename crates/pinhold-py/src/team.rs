//! Running one piece of work on several threads.
//!
//! torch's OpenMP threads spin for a while after each of its operations. They start at once, and
//! other threads would have to compete with them for the CPUs. So they are used where that is safe.

use std::ffi::{c_uint, c_void};
use std::sync::OnceLock;
use std::{process, ptr, thread};

type Work<'a> = &'a (dyn Fn() + Sync);
/// `GOMP_parallel`, which GNU's, LLVM's and Intel's run-times all have: the function that each
/// thread calls, its argument, the number of threads, and flags.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// The process that imported the package. In a forked child, OpenMP waits for ever for the threads
/// of the parent.
static IMPORTER: OnceLock<u32> = OnceLock::new();

pub fn note_import() {
    IMPORTER.get_or_init(process::id);
}

/// The function that torch is bound to: a global one, or else that of its own dependency.
fn open_mp() -> Option<Parallel> {
    static FOUND: OnceLock<Option<Parallel>> = OnceLock::new();
    IMPORTER.get().filter(|&&importer| importer == process::id())?;
    // SAFETY: the names are C strings, and nothing is loaded. Each address is null or that of
    // `GOMP_parallel`, which stays, because the handle to torch's library is never closed.
    *FOUND.get_or_init(|| unsafe {
        let torch = libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let find = |library| {
            let address = libc::dlsym(library, c"GOMP_parallel".as_ptr());
            std::mem::transmute::<*mut c_void, Option<Parallel>>(address)
        };
        (!torch.is_null()).then(|| find(libc::RTLD_DEFAULT).or_else(|| find(torch)))?
    })
}

/// The threads for one piece of work, the caller's included.
pub struct Team {
    /// How many torch uses. OpenMP ends and starts threads whenever it is asked for another number.
    pub size: usize,
    /// How many are worth starting.
    pub useful: usize,
}

impl Team {
    /// Calls `work` on each thread, and waits for them all.
    pub fn run(self, work: Work<'_>) {
        extern "C" fn call(work: *mut c_void) {
            // SAFETY: this is the pointer that `run` passes, and `run` is still waiting.
            unsafe { (*work.cast::<Work<'_>>())() }
        }
        if let Some(parallel) = open_mp() {
            let argument = ptr::from_ref(&work).cast_mut().cast();
            // SAFETY: `work` is `Sync`, and the call returns only when all threads have finished.
            return unsafe { parallel(call, argument, self.size as c_uint, 0) };
        }
        thread::scope(|scope| {
            for _ in 1..self.useful {
                // The other threads do the share of one that cannot be started.
                _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }
}
