//! `dlsym`, through which other registration caches find the `mmap` family in order to patch it.
//!
//! If they patched our functions, they would miss the unmaps that glibc's `free` makes itself. So a
//! search that would end at ours gets the function behind it, as it would without the hooks. A
//! patch there harms nobody, since every call passes us first. But whoever calls that address goes
//! round us, so tracking is given up unless the asker is known only to patch.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::{iter, ptr};

use crate::next::{self, Address};
use crate::objects::{self, Object};
use crate::tracking;

const PATCHED: [&CStr; 8] =
    [c"mmap", c"mmap64", c"munmap", c"mremap", c"madvise", c"shmat", c"brk", c"sbrk"];

/// Our other functions that can take pages away. Nobody patches them.
const RELEASING: [&CStr; 6] =
    [c"free", c"realloc", c"reallocarray", c"posix_madvise", c"process_madvise", c"syscall"];

/// How the file names begin of libraries that patch the code of what they find: UCX's, libfabric's
/// and Open MPI's. Python's wheels add a hash to a name.
const PATCHERS: [&str; 4] = [UCX, "libfabric", "libopen-pal", "mca_patcher_overwrite"];
const UCX: &str = "libucm";

/// What the exported function does: it returns `answer`, or if that is null, jumps to `onward`.
#[repr(C)]
struct Route {
    answer: Address,
    onward: Address,
}

/// It ends in a jump because glibc tells from the return address who asks, which decides what
/// `RTLD_NEXT` and `RTLD_DEFAULT` mean.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: Address, name: *const c_char) -> Address {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "mov rdx, [rsp]",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {route}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "test rax, rax",
        "jnz 2f",
        "jmp rdx",
        "2: ret",
        ".cfi_endproc",
        route = sym route,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -32]!",
        ".cfi_def_cfa_offset 32",
        ".cfi_offset x30, -24",
        "stp x0, x1, [sp, 16]",
        "mov x2, x30",
        "bl {route}",
        "mov x16, x1",
        "mov x17, x0",
        "ldp x0, x1, [sp, 16]",
        "ldp x29, x30, [sp], 32",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x30",
        "cbnz x17, 2f",
        "br x16",
        "2: mov x0, x17",
        "ret",
        ".cfi_endproc",
        route = sym route,
    );
}

/// # Safety
///
/// The first two are the arguments of a call to `dlsym`, and `caller` is where it returns to.
unsafe extern "C" fn route(handle: Address, name: *const c_char, caller: *const c_void) -> Route {
    // SAFETY: the name is a C string.
    let is_asked = |known: &&CStr| unsafe { objects::is_named(name, known) };
    // SAFETY: the caller's object stays loaded while it calls us.
    let asker = || unsafe { Object::at(caller) };
    if handle == libc::RTLD_NEXT
        && let Some(name) = RELEASING.into_iter().find(is_asked)
        && let Some(asker) =
            asker().filter(|it| !it.precedes_the_hooks() && !it.is_in_line_for(name))
    {
        give_up_for(asker.title(), name);
    }
    // SAFETY: the caller's handle is open.
    let answer = PATCHED
        .into_iter()
        .find(is_asked)
        .and_then(|name| unsafe { answer(handle, name, asker()) });
    Route { answer: answer.unwrap_or(ptr::null_mut()), onward: next::dlsym() }
}

/// The function behind ours, if the search would find ours.
///
/// # Safety
///
/// `handle` is one that `dlsym` takes.
unsafe fn answer(handle: Address, name: &'static CStr, asker: Option<&Object>) -> Option<Address> {
    let own = Object::own();
    // SAFETY: each handle is the caller's, or one of the two that every process has.
    let find = |handle| unsafe { next::look_up(handle, name) };
    if Object::first_to_define(iter::once(name)).is_some() || ptr::eq(handle.cast(), own) {
        // Another object is in front and the hooks are not used, or ours is wanted by name.
        return None;
    }
    let finds_ours = match handle {
        libc::RTLD_NEXT => asker.is_some_and(Object::precedes_the_hooks),
        _ => own.contains(find(handle)),
    };
    let behind = find(libc::RTLD_NEXT);
    let file = asker.and_then(|it| it.path().to_bytes().rsplit(|&byte| byte == b'/').next());
    let is = |library: &str| file.is_some_and(|file| file.starts_with(library.as_bytes()));
    // We pass each call on to such an object, which asks where to pass it in turn.
    let is_in_line = asker.is_some_and(|asker| asker.contains(behind));
    let title = asker.map_or(c"code outside any library", Object::title);
    if is(UCX) && !asker.is_some_and(ucx_patches_code) {
        tracking::give_up(format_args!(
            "UCX ({title:?}) redirects calls to {name:?} round the hooks. Unset \
             UCX_MEM_MMAP_HOOK_MODE, or set it to bistro."
        ));
    } else if (finds_ours || handle == libc::RTLD_NEXT)
        && !is_in_line
        && !PATCHERS.iter().any(|it| is(it))
    {
        give_up_for(title, name);
    }
    finds_ours.then_some(behind)
}

fn give_up_for(asker: &CStr, name: &CStr) {
    tracking::give_up(format_args!(
        "{asker:?} got the C library's {name:?} from dlsym, so its calls may go round the hooks. \
         Have it call that function directly, or declare buffers with pinhold_track."
    ));
}

/// In its other mode, UCX rewrites every object's imports, and calls the C library itself.
fn ucx_patches_code(ucx: &Object) -> bool {
    /// The start of `ucm_global_config_t`.
    #[repr(C)]
    struct Options {
        log_level: c_int,
        enable_events: c_int,
        mmap_hook_mode: c_int,
    }
    const RELOC: c_int = 1;
    let options = ucx.symbol(c"ucm_global_opts").map(Address::cast::<Options>);
    // SAFETY: UCX's public header declares the variable so, and UCX sets it before it asks.
    options.is_some_and(|options| unsafe { (*options).mmap_hook_mode } != RELOC)
}
