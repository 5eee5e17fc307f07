//! The functions behind ours: the C library's, or those of an allocator that comes after us.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{mem, ptr};

use libc::off_t;

pub(crate) type Address = *mut c_void;

/// Defines a wrapper that calls each function. The value after `else` is the answer while `dlsym`
/// is still looking: older versions of `dlsym` call `calloc`, and do without if it fails.
macro_rules! next {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty, else $failed:expr;)*) => {
        pub(crate) const NAMES: &[&CStr] = &[$(c_name(concat!(stringify!($name), "\0"))),*];

        /// In the order of `NAMES`.
        #[allow(non_camel_case_types)]
        enum Place { $($name),* }

        $(
            #[inline(always)]
            pub(crate) unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C" fn($($type),*) -> $result;

                #[inline(always)]
                fn found() -> Option<Function> {
                    // SAFETY: it is null or the function of that name, which has this type.
                    unsafe { mem::transmute(FOUND[Place::$name as usize].load(Relaxed)) }
                }

                #[cold]
                unsafe extern "C" fn first_call($($argument: $type),*) -> $result {
                    find_all();
                    // SAFETY: the caller keeps that function's contract.
                    found().map_or($failed, |next| unsafe { next($($argument),*) })
                }

                // SAFETY: as above.
                unsafe { found().unwrap_or(first_call)($($argument),*) }
            }
        )*
    };
}

// `mremap` and `syscall` are variadic, which on 64-bit x86 and Arm passes integers just the same.
next! {
    malloc(len: usize) -> Address, else ptr::null_mut();
    free(block: Address) -> (), else ();
    calloc(count: usize, size: usize) -> Address, else ptr::null_mut();
    realloc(block: Address, len: usize) -> Address, else ptr::null_mut();
    posix_memalign(block: *mut Address, align: usize, len: usize) -> c_int, else libc::ENOMEM;
    aligned_alloc(align: usize, len: usize) -> Address, else ptr::null_mut();
    memalign(align: usize, len: usize) -> Address, else ptr::null_mut();
    valloc(len: usize) -> Address, else ptr::null_mut();
    mmap(start: Address, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: off_t)
        -> Address, else libc::MAP_FAILED;
    munmap(start: Address, len: usize) -> c_int, else -1;
    mremap(start: Address, len: usize, new_len: usize, flags: c_int, target: Address)
        -> Address, else libc::MAP_FAILED;
    madvise(start: Address, len: usize, advice: c_int) -> c_int, else -1;
    posix_madvise(start: Address, len: usize, advice: c_int) -> c_int, else libc::ENOSYS;
    shmat(id: c_int, start: Address, flags: c_int) -> Address, else libc::MAP_FAILED;
    brk(end: Address) -> c_int, else -1;
    sbrk(change: isize) -> Address, else libc::MAP_FAILED;
    syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize)
        -> c_long, else -1;
}

/// Relaxed: they are set while the process has one thread, and point to code.
static FOUND: [AtomicPtr<c_void>; NAMES.len()] =
    [const { AtomicPtr::new(ptr::null_mut()) }; NAMES.len()];

/// The `free` and `realloc` that the program calls: ours, unless another allocator is in front.
/// Relaxed: every thread finds the same code.
static FIRST: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(ptr::null_mut()) }; 2];

fn first(place: usize, name: &CStr) -> *mut c_void {
    if FIRST[place].load(Relaxed).is_null() {
        // SAFETY: every process has that handle.
        FIRST[place].store(unsafe { look_up(libc::RTLD_DEFAULT, name) }, Relaxed);
    }
    FIRST[place].load(Relaxed)
}

pub(crate) fn first_free() -> unsafe extern "C" fn(Address) {
    // SAFETY: every process has that function, with this type.
    unsafe { mem::transmute(first(0, c"free")) }
}

pub(crate) fn first_realloc() -> unsafe extern "C" fn(Address, usize) -> Address {
    // SAFETY: as above.
    unsafe { mem::transmute(first(1, c"realloc")) }
}

const fn c_name(name: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(name.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("a name ends with its only NUL"),
    }
}

/// glibc's own `dlsym`, asked on behalf of the hooks.
///
/// # Safety
///
/// `handle` is one that `dlsym` takes.
#[inline(never)]
pub(crate) unsafe fn look_up(handle: Address, name: &CStr) -> Address {
    type Dlsym = unsafe extern "C" fn(Address, *const c_char) -> Address;
    const OLDEST: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    // SAFETY: every glibc has that version of it, with this type. Ours has no version.
    let found = unsafe {
        let own = libc::dlvsym(libc::RTLD_DEFAULT, c"dlsym".as_ptr(), OLDEST.as_ptr());
        mem::transmute::<Address, Dlsym>(own)(handle, name.as_ptr())
    };
    // glibc tells who asks from the return address, so the call must not become a jump.
    std::hint::black_box(found)
}

/// The function of that name behind ours. If the C library was loaded before the hooks, it is not
/// next in the search, and ours are called only by code that looked them up in the hooks.
pub(crate) fn behind_us(name: &CStr) -> Address {
    // SAFETY: every process has both handles.
    unsafe {
        match look_up(libc::RTLD_NEXT, name) {
            next if next.is_null() => look_up(libc::RTLD_DEFAULT, name),
            next => next,
        }
    }
}

/// The `dlsym` behind ours. It is found apart from the rest, because an allocator behind us may
/// call it while they are being found.
pub(crate) fn dlsym() -> Address {
    // Relaxed: every thread finds the same code.
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    if FOUND.load(Relaxed).is_null() {
        FOUND.store(behind_us(c"dlsym"), Relaxed);
    }
    FOUND.load(Relaxed)
}

/// The first call finds them all. Starting a thread allocates, so there is only one yet.
#[cold]
pub(crate) fn find_all() {
    // Relaxed: it only keeps `dlsym` from coming back here.
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if BEGUN.swap(true, Relaxed) {
        return;
    }
    // All or none: a `calloc` from `dlsym` would start an allocator that cannot call `mmap` yet.
    let found: [_; NAMES.len()] = std::array::from_fn(|place| behind_us(NAMES[place]));
    FOUND.iter().zip(found).for_each(|(place, function)| place.store(function, Relaxed));
}
