//! Asking the kernel what is mapped at an address.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use super::check;
use super::descriptor::Kept;

/// The list in `/proc/self` is empty once the main thread has ended.
const PATH: &str = "/proc/thread-self/maps";

/// `struct procmap_query`, from Linux 6.11.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    /// The sizes and addresses of buffers for the name and the build id, which we do not want.
    strings: [u64; 3],
}

const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<Query>(b'f' as u32, 17);
const READ_OR_WRITE: u64 = 0x03;
const SHARED: u64 = 0x08;

pub(crate) struct Vma {
    pub(crate) range: Range<usize>,
    /// False for a mapping that can be neither read nor written. A GPU's driver reserves addresses
    /// that way, and changes the memory behind them without a report.
    pub(crate) private_anonymous: bool,
    /// Whether it is shared with a file on a block device. Only the list as text has this.
    pub(crate) writes_to_disk: bool,
}

impl Vma {
    /// Reads a line such as `7f00-7f80 rw-p 00000000 00:00 0 [heap]`. The name need not be UTF-8.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').map(|f| str::from_utf8(f).unwrap_or(""));
        let (start, end) = fields.next()?.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        let (rights, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
        let private_anonymous = rights.contains(['r', 'w'])
            && rights.ends_with('p')
            && device == "00:00"
            && inode == "0";
        let writes_to_disk = rights.ends_with('s') && !device.starts_with("00:");
        Some(Self { range: address(start)?..address(end)?, private_anonymous, writes_to_disk })
    }
}

/// This process's list of mappings.
pub(crate) struct Maps(pub(crate) Kept);

impl Maps {
    pub(crate) fn open() -> io::Result<Self> {
        match File::open(PATH) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(io::Error::other(format!("it needs {PATH}. Mount /proc")))
            }
            file => Ok(Self(Kept::new(file?)?)),
        }
    }

    /// The mapping at `address`. It needs Linux 6.11.
    pub(crate) fn query(&self, address: usize) -> io::Result<Vma> {
        let size = size_of::<Query>() as u64;
        let mut query = Query { size, address: address as u64, ..Query::default() };
        // SAFETY: the argument has the request's layout, and points to no buffers.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), PROCMAP_QUERY, &raw mut query) })?;
        let private_anonymous = query.flags & READ_OR_WRITE != 0
            && query.flags & SHARED == 0
            && query.inode == 0
            && query.device == [0; 2];
        Ok(Vma {
            range: query.start as usize..query.end as usize,
            private_anonymous,
            writes_to_disk: false,
        })
    }
}

/// All mappings, in order, from the list as text.
pub(crate) fn all() -> Option<impl Iterator<Item = Vma>> {
    Some(listed_in(BufReader::new(File::open(PATH).ok()?)))
}

/// Whether a file is mapped whose name starts with `name`.
pub(crate) fn has_file_named(name: &str) -> bool {
    std::fs::read(PATH).is_ok_and(|all| String::from_utf8_lossy(&all).contains(&format!("/{name}")))
}

pub(crate) fn listed_in(text: impl BufRead) -> impl Iterator<Item = Vma> {
    text.split(b'\n').map_while(|line| Vma::parse(&line.ok()?))
}

/// The mappings that touch `range`, cut to it.
pub(crate) fn within(range: &Range<usize>) -> Option<Vec<Vma>> {
    let inside = all()?.take_while(|vma| vma.range.start < range.end).filter_map(|vma| {
        let range = vma.range.start.max(range.start)..vma.range.end.min(range.end);
        (!range.is_empty()).then_some(Vma { range, ..vma })
    });
    Some(inside.collect())
}

/// The mappings whose `VmFlags` are `wanted`. The kernel walks all page tables for this.
pub(crate) fn with_flags(wanted: impl Fn(&[&str]) -> bool) -> Option<Vec<Vma>> {
    let (mut found, mut last) = (Vec::new(), None);
    for line in BufReader::new(File::open("/proc/thread-self/smaps").ok()?).split(b'\n') {
        let line = line.ok()?;
        if let Some(flags) = line.strip_prefix(b"VmFlags:") {
            let flags = Vec::from_iter(str::from_utf8(flags).ok()?.split_whitespace());
            found.extend(last.take().filter(|_| wanted(&flags)));
        } else {
            last = Vma::parse(&line).or(last);
        }
    }
    Some(found)
}
