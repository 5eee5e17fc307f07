//! The objects that the dynamic linker has loaded: the program and its libraries.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{iter, mem, ptr};

use crate::next::{self, Address};

const RTLD_DL_SYMENT: c_int = 1;
const RTLD_DL_LINKMAP: c_int = 2;
const UNDEFINED: u16 = 0;

/// The public start of `struct link_map`. In glibc, an object's address is also its handle.
#[repr(C)]
pub(crate) struct Object {
    base: usize,
    name: *const c_char,
    dynamic: *const c_void,
    next: *const Object,
    previous: *const Object,
}

/// The object or the symbol at an address, as `what` says.
fn at<T>(address: *const c_void, what: c_int) -> *const T {
    let mut found = ptr::null_mut();
    // SAFETY: zeroes are a `Dl_info`, and the call writes only its two results.
    unsafe { libc::dladdr1(address, &mut mem::zeroed(), &mut found, what) };
    found.cast()
}

impl Object {
    /// The object that `address` lies in.
    ///
    /// # Safety
    ///
    /// That object stays loaded while the result is used.
    pub(crate) unsafe fn at<'a>(address: *const c_void) -> Option<&'a Self> {
        // SAFETY: by the contract.
        unsafe { at::<Self>(address, RTLD_DL_LINKMAP).as_ref() }
    }

    /// The hooks themselves.
    pub(crate) fn own() -> &'static Self {
        // SAFETY: this library is never unloaded.
        unsafe { Self::at(Self::own as *const c_void) }.expect("this code was loaded")
    }

    pub(crate) fn contains(&self, address: *const c_void) -> bool {
        ptr::eq(at(address, RTLD_DL_LINKMAP), self)
    }

    /// The first object that was loaded before the hooks and has one of `names`, with that name.
    /// One of the names must be the C library's.
    pub(crate) fn first_to_define(
        names: impl Iterator<Item = &'static CStr> + Clone,
    ) -> Option<(&'static Self, &'static CStr)> {
        // SAFETY: the handle is the program's. The search ends at the C library at the latest, so
        // it sees only objects that came with the program, and stay.
        let objects = unsafe {
            let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY).cast::<Self>();
            iter::successors(program.as_ref(), |object| object.next.as_ref())
        };
        objects.take_while(|&object| !ptr::eq(object, Self::own())).find_map(|object| {
            Some((object, names.clone().find(|name| object.symbol(name).is_some())?))
        })
    }

    /// Whether it was loaded before the hooks, which must have come with the program.
    pub(crate) fn precedes_the_hooks(&self) -> bool {
        // SAFETY: objects that came with the program are never unloaded.
        let earlier = |object: &&Self| unsafe { object.previous.as_ref() };
        iter::successors(Some(Self::own()), earlier).skip(1).any(|object| ptr::eq(object, self))
    }

    /// Its path, which is empty for the program.
    pub(crate) fn path(&self) -> &CStr {
        // SAFETY: every object has one.
        unsafe { CStr::from_ptr(self.name) }
    }

    /// Its path, or words for the program.
    pub(crate) fn title(&self) -> &CStr {
        if self.path().is_empty() { c"the program" } else { self.path() }
    }

    /// The address of a symbol, if this very object defines it.
    pub(crate) fn symbol(&self, name: &CStr) -> Option<Address> {
        let path = if self.path().is_empty() { ptr::null() } else { self.name };
        // UCX may have redirected our imports of these two, to code that needs a lock which it holds.
        let (open, close) = (next::behind_us(c"dlopen"), next::behind_us(c"dlclose"));
        // SAFETY: the functions have these types. With `RTLD_NOLOAD` no code runs, and the object
        // had a reference before ours.
        let address = unsafe {
            let open: extern "C" fn(*const c_char, c_int) -> Address = mem::transmute(open);
            let close: extern "C" fn(Address) -> c_int = mem::transmute(close);
            let handle = open(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let address = next::look_up((!handle.is_null()).then_some(handle)?, name);
            close(handle);
            address
        };
        // SAFETY: a symbol lives as long as its object.
        let symbol = unsafe { at::<libc::Elf64_Sym>(address, RTLD_DL_SYMENT).as_ref() };
        // The search also covers the object's dependencies. And a program that takes a function's
        // address may have a stub of that name.
        (self.contains(address) && symbol.is_none_or(|symbol| symbol.st_shndx != UNDEFINED))
            .then_some(address)
    }
}
