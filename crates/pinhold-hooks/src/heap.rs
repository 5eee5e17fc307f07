//! The `malloc` family. A small block costs a comparison to allocate, and a look at the table to
//! free. The rest is out of line, so that both calls end in a jump.

use std::ffi::c_int;
use std::ptr;

use crate::next::{self, Address};
use crate::seal::SHORTEST;
use crate::tracking::HEAP;

/// Defines a function that returns a new block of `$len` bytes.
macro_rules! allocates {
    ($name:ident($($argument:ident),*), $len:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: usize),*) -> Address {
            #[inline(never)]
            unsafe extern "C" fn large($($argument: usize),*) -> Address {
                // SAFETY: the caller keeps the same contract.
                tracked(unsafe { next::$name($($argument),*) }, $len)
            }
            // SAFETY: as above.
            unsafe { if $len < SHORTEST { next::$name($($argument),*) } else { large($($argument),*) } }
        }
    };
}

allocates!(malloc(len), len);
allocates!(calloc(count, size), count.wrapping_mul(size));
allocates!(aligned_alloc(align, len), len);
allocates!(memalign(align, len), len);
allocates!(valloc(len), len);

#[inline]
fn tracked(block: Address, len: usize) -> Address {
    if len >= SHORTEST && !block.is_null() {
        HEAP.insert(block.addr()..block.addr() + len);
    }
    block
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(block: *mut Address, align: usize, len: usize) -> c_int {
    // SAFETY: the caller keeps the same contract, by which a success has written `block`.
    unsafe {
        let status = next::posix_memalign(block, align, len);
        if status == 0 {
            tracked(*block, len);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: Address) {
    #[inline(never)]
    unsafe extern "C" fn large(block: Address) {
        HEAP.remove(block.addr());
        // SAFETY: the caller keeps the same contract.
        unsafe { next::free(block) }
    }
    let is_tracked = HEAP.near(block.addr()).is_some_and(|range| range.start == block.addr());
    // SAFETY: as above.
    unsafe { if is_tracked { large(block) } else { next::free(block) } }
}

/// A block that cannot be resized is no longer tracked, and merely gets a slower witness.
#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: Address, len: usize) -> Address {
    HEAP.remove_to_resize(block.addr());
    // SAFETY: the caller keeps the same contract.
    tracked(unsafe { next::realloc(block, len) }, len)
}

// The functions below call whichever `free` and `realloc` come first. If they were passed on, an
// allocator behind the hooks would release blocks unseen. And if an allocator in front of the hooks
// lacks them, the blocks are that allocator's.

macro_rules! frees {
    ($name:ident($($unused:ident),*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(block: Address $(, $unused: usize)*) {
            // SAFETY: the caller's word that it is a block, or null.
            unsafe { next::first_free()(block) }
        }
    };
}

frees!(cfree());
frees!(free_sized(_len));
frees!(free_aligned_sized(_align, _len));

#[unsafe(no_mangle)]
unsafe extern "C" fn reallocarray(block: Address, count: usize, size: usize) -> Address {
    // SAFETY: the caller keeps the contract of `realloc`, and `errno` is this thread's.
    unsafe {
        let Some(len) = count.checked_mul(size) else {
            *libc::__errno_location() = libc::ENOMEM;
            return ptr::null_mut();
        };
        next::first_realloc()(block, len)
    }
}
