//! Mapping memory, and reading what the kernel says about this process's mappings.

use std::ops::Range;
use std::str::Lines;
use std::{fs, io, iter, mem};

use libc::c_int;

/// A kibibyte.
pub const KIB: usize = 1 << 10;
/// A mebibyte.
pub const MIB: usize = 1 << 20;
/// The flags of a private anonymous mapping.
pub const PRIVATE: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// The size of a page.
pub fn page() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Maps readable and writable pages with `mmap`, which must succeed.
///
/// # Safety
///
/// With `MAP_FIXED`, the range is the caller's and nothing refers to it.
pub unsafe fn map(at: *mut u8, len: usize, flags: c_int, fd: c_int) -> *mut u8 {
    // SAFETY: by the contract, the call replaces no memory that is in use.
    let start =
        unsafe { libc::mmap(at.cast(), len, libc::PROT_READ | libc::PROT_WRITE, flags, fd, 0) };
    assert_ne!(start, libc::MAP_FAILED, "{}", io::Error::last_os_error());
    start.cast()
}

/// Moves the calling thread to the first CPU of a NUMA node.
pub fn move_to_node(node: u32) {
    let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).unwrap();
    let cpu = list.trim().split(['-', ',']).next().unwrap().parse().unwrap();
    // SAFETY: zeroes are an empty set of CPUs, and the call only reads the set.
    unsafe {
        let mut set = mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
    }
}

/// A snapshot of this process's mappings. Looking through it allocates nothing, and so changes no
/// mapping.
pub struct Mappings(String);

impl Mappings {
    /// Reads `/proc/self/maps`, which has only ranges and permissions.
    pub fn brief() -> Self {
        Self::read("/proc/self/maps")
    }

    /// Reads `/proc/self/smaps`, which also has sizes and flags.
    pub fn detailed() -> Self {
        Self::read("/proc/self/smaps")
    }

    /// Reads `/proc/self/smaps_rollup`, whose one entry has the sizes of all mappings added up.
    pub fn totals() -> Self {
        Self::read("/proc/self/smaps_rollup")
    }

    fn read(path: &str) -> Self {
        Self(fs::read_to_string(path).expect("/proc is mounted"))
    }

    /// The mappings, by ascending address.
    pub fn iter(&self) -> impl Iterator<Item = Mapping<'_>> {
        let mut lines = self.0.lines();
        iter::from_fn(move || {
            let (range, permissions) = lines.find_map(heading)?;
            Some(Mapping { range, permissions, rest: lines.clone() })
        })
    }

    /// The mapping that contains `address`, which must be mapped.
    #[track_caller]
    pub fn containing(&self, address: *const u8) -> Mapping<'_> {
        let found = self.iter().find(|mapping| mapping.range.contains(&address.addr()));
        found.expect("the address is mapped")
    }
}

/// The range and the permissions in `line`, if it is the first line of a mapping.
fn heading(line: &str) -> Option<(Range<usize>, &str)> {
    let mut words = line.split(' ');
    let (start, end) = words.next()?.split_once('-')?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    Some((address(start)?..address(end)?, words.next()?))
}

/// One entry of [`Mappings`].
pub struct Mapping<'a> {
    /// The addresses.
    pub range: Range<usize>,
    /// The permissions, such as `rw-p`.
    pub permissions: &'a str,
    /// The lines that follow the mapping's first line, to the end of the snapshot.
    rest: Lines<'a>,
}

impl Mapping<'_> {
    fn field(&self, name: &str) -> &str {
        let mut own = self.rest.clone().take_while(|line| heading(line).is_none());
        let value = own.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_else(|| panic!("the mapping has no field {name}")).trim()
    }

    /// The size of this name, such as `AnonHugePages`, in bytes.
    pub fn size(&self, name: &str) -> usize {
        let kib = self.field(name).strip_suffix(" kB").and_then(|kib| kib.parse::<usize>().ok());
        kib.expect("the field is a size") * KIB
    }

    /// Whether `VmFlags` has this flag, such as `lo` for locked.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.field("VmFlags").split(' ').any(|found| found == flag)
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    #[test]
    fn a_mapping_has_its_own_fields() {
        let text = "1000-3000 rw-p 00000000 00:00 0\nRss:     8 kB\nVmFlags: rd wr lo \n\
                    3000-4000 r--s 00000000 00:01 7   /a-b\nRss:     4 kB\nVmFlags: rd dd \n";
        let mappings = Mappings(text.into());
        assert_eq!(mappings.iter().count(), 2);
        let facts = [0x2fff, 0x3000].map(|address| {
            let mapping = mappings.containing(ptr::without_provenance(address));
            (mapping.permissions, mapping.size("Rss"), mapping.has_flag("dd"))
        });
        assert_eq!(facts, [("rw-p", 8 * KIB, false), ("r--s", 4 * KIB, true)]);
    }

    #[test]
    fn the_kernels_lists_can_be_read() {
        // SAFETY: a new mapping replaces nothing.
        let start = unsafe { map(ptr::null_mut(), page(), PRIVATE, -1) };
        assert_eq!(Mappings::brief().containing(start).permissions, "rw-p");
        assert_eq!(Mappings::detailed().containing(start).size("KernelPageSize"), page());
        let totals = Mappings::totals();
        let [all] = &Vec::from_iter(totals.iter())[..] else { panic!("not one entry") };
        assert!(all.size("Rss") > all.size("Shared_Hugetlb") + all.size("Private_Hugetlb"));
    }
}
