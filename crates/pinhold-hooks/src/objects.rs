//! The objects that the dynamic linker has loaded: the program and its libraries.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::{iter, mem, ptr};

use crate::next::Address;

const RTLD_DL_LINKMAP: c_int = 2;
const UNDEFINED: u16 = 0;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;

/// The public start of `struct link_map`. In glibc, an object's address is also its handle.
#[repr(C)]
pub(crate) struct Object {
    base: usize,
    name: *const c_char,
    /// Pairs of a tag and a value.
    dynamic: *const [usize; 2],
    next: *const Object,
    previous: *const Object,
}

/// The object at an address, or null.
fn at(address: *const c_void) -> *const Object {
    let mut found = ptr::null_mut();
    // SAFETY: zeroes are a `Dl_info`, and the call writes only its two results.
    unsafe { libc::dladdr1(address, &mut mem::zeroed(), &mut found, RTLD_DL_LINKMAP) };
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
        unsafe { at(address).as_ref() }
    }

    /// The hooks themselves.
    pub(crate) fn own() -> &'static Self {
        // SAFETY: this library is never unloaded.
        unsafe { Self::at(Self::own as *const c_void) }.expect("this code was loaded")
    }

    pub(crate) fn contains(&self, address: *const c_void) -> bool {
        ptr::eq(at(address), self)
    }

    /// The first object that was loaded before the hooks and has one of `names`, with that name.
    /// One of the names must be the C library's.
    pub(crate) fn first_to_define(
        names: impl Iterator<Item = &'static CStr> + Clone,
    ) -> Option<(&'static Self, &'static CStr)> {
        // SAFETY: the program's headers are in the program. The search ends at the C library at the
        // latest, so it sees only objects that came with the program, and stay.
        let objects = unsafe {
            let program =
                Self::at(ptr::with_exposed_provenance(libc::getauxval(libc::AT_PHDR) as usize));
            iter::successors(program, |object| object.next.as_ref())
        };
        let own = Self::own();
        objects.take_while(|&object| !ptr::eq(object, own)).find_map(|object| {
            Some((object, names.clone().find(|name| object.symbol(name).is_some())?))
        })
    }

    /// Whether it was loaded before the hooks, which must have come with the program.
    pub(crate) fn precedes_the_hooks(&self) -> bool {
        self.precedes(Self::own())
    }

    /// Whether calls that we pass on reach its function of that name before the C library's.
    pub(crate) fn is_in_line_for(&self, name: &CStr) -> bool {
        // SAFETY: the text is in the C library, which stays.
        let c_library = unsafe { Self::at(libc::gnu_get_libc_version().cast()) };
        c_library.is_some_and(|it| self.precedes(it)) && self.symbol(name).is_some()
    }

    fn precedes(&self, other: &Self) -> bool {
        // SAFETY: objects that came with the program are never unloaded.
        let earlier = |object: &&Self| unsafe { object.previous.as_ref() };
        iter::successors(Some(other), earlier).skip(1).any(|object| ptr::eq(object, self))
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

    /// The address in an entry of its dynamic section.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        // SAFETY: the section ends with the tag 0.
        let entries = (0..).map(|index| unsafe { self.dynamic.add(index).read() });
        let [_, value] = entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?;
        // The dynamic linker has added the base, unless the section is read-only. gVisor's vDSO is
        // linked at the top of the address space, so both may be negative.
        let base = if (value as isize) < (self.base as isize) { self.base } else { 0 };
        Some(ptr::with_exposed_provenance(base.wrapping_add(value)))
    }

    /// The indexes of the symbols that may have that name, from the object's hash table.
    fn candidates(&self, name: &CStr) -> Range<u32> {
        // SAFETY: the dynamic linker has read these tables in the same way.
        unsafe {
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
                return 0..self.table::<u32>(DT_HASH).map_or(0, |table| *table.add(1));
            };
            let step = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
            let (hash, buckets) = (name.to_bytes().iter().fold(5381, step), *table);
            let bucket = table.add(4 + 2 * *table.add(2) as usize);
            let first = hash.checked_rem(buckets).map_or(0, |at| *bucket.add(at as usize));
            let is_last = |&at: &u32| *bucket.add((buckets + at - *table.add(1)) as usize) & 1 != 0;
            if first == 0 { 0..0 } else { first..(first..).find(is_last).map_or(0, |at| at + 1) }
        }
    }

    /// The address of a symbol, if this very object defines it. `dlsym` would need a handle from
    /// `dlopen`, which runs the object's constructors if they have not run yet.
    pub(crate) fn symbol(&self, name: &CStr) -> Option<Address> {
        let (symbols, names) =
            (self.table::<libc::Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        // SAFETY: the hash table has only indexes of symbols, and each of those has a name.
        let symbol = unsafe {
            // A program that takes a function's address may have an undefined stub of that name.
            self.candidates(name).map(|index| &*symbols.add(index as usize)).find(|symbol| {
                symbol.st_shndx != UNDEFINED && is_named(names.add(symbol.st_name as usize), name)
            })
        };
        Some(ptr::with_exposed_provenance_mut(self.base.wrapping_add(symbol?.st_value as usize)))
    }
}

/// A sanitizer calls `dlsym` before its own `strlen` and `memcmp` work, so this uses neither.
///
/// # Safety
///
/// `text` is a C string.
pub(crate) unsafe fn is_named(text: *const c_char, name: &CStr) -> bool {
    let mut bytes = name.to_bytes_with_nul().iter().enumerate();
    // SAFETY: the comparison stops at the end of `text`.
    bytes.all(|(at, &byte)| unsafe { text.cast::<u8>().add(at).read_volatile() } == byte)
}
