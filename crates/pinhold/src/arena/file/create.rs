//! Making an arena. It gets its name only when it is finished, so nobody opens half an arena.

use std::fs::{File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::ptr::NonNull;
use std::time::Duration;

use super::name::Name;
use super::open::{failed, this_boot};
use super::pages::Slices;
use super::reserve::{check_folder, check_length, check_memory, check_node, more_room, no_room};
use crate::arena::format::{ClientId, Geometry, NO_NODE, flag};
use crate::arena::shared::{Client, Patience, Segment};
use crate::memory::placement;
use crate::runtime::callback::say;
use crate::sys::descriptor;
use crate::sys::numa::{self, Policy};
use crate::sys::shm::{self, Space};
use crate::{ByteSize, Error, ErrorKind, Result};

/// Where an arena's pages go.
pub(crate) struct Placement {
    pub(crate) nodes: Vec<u32>,
    pub(crate) interleave: bool,
}

/// An empty file that will be an arena.
pub(crate) struct Draft<'a> {
    file: File,
    name: Option<&'a Name>,
    space: Space,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(name: Option<&'a Name>, mode: u32, huge_pages: bool) -> Result<Self> {
        let make = || {
            let file = match name {
                Some(name) => {
                    let file = hidden_file(name)?;
                    // The mode is set after opening, so that the umask does not change it.
                    file.set_permissions(Permissions::from_mode(mode))?;
                    file
                }
                None => shm::anonymous(huge_pages)?,
            };
            Ok(Self { space: Space::of(&file)?, file: descriptor::past_streams(file)?, name })
        };
        make().map_err(|cause: io::Error| match name {
            Some(name) => failed(format_args!("create {name}"), &cause),
            None => failed("create an anonymous arena", &cause),
        })
    }

    /// The size of its pages, if they are from those set aside as huge ones.
    pub(crate) fn huge_page_size(&self) -> Option<usize> {
        let metadata = self.space.is_hugetlbfs.then(|| self.file.metadata())?;
        Some(metadata.ok()?.blksize() as usize)
    }

    /// Reserves the memory and lays the arena out. Returns its file.
    pub(crate) fn build(
        self,
        mut geometry: Geometry,
        placement: &Placement,
        progress: impl Fn(usize),
    ) -> Result<File> {
        let size = geometry.size;
        check_length(size)?;
        if !self.space.is_hugetlbfs {
            if let Some(name) = self.name {
                check_folder(size, name.folder(), &self.space)?;
            }
            if self.space.is_tmpfs {
                check_memory(size)?;
            }
        }
        let cannot = |cause: io::Error| self.not_reserved(size, &cause);
        self.file.set_len(size as u64).map_err(cannot)?;
        let file = self.file.try_clone().map_err(cannot)?;
        let segment = Segment::map(file, geometry, Duration::ZERO);
        let segment = segment.map_err(|cause| match self.space.is_hugetlbfs {
            // On hugetlbfs, mapping is the step that reserves the huge pages.
            true => cannot(cause),
            false => Error::no_memory("the arena", &cause),
        })?;
        let nodes = self.place(&segment, placement, &mut geometry)?;

        // Pages are made after the policy is set, since existing ones would not follow it.
        self.make_pages(&segment, progress)?;
        if self.name.is_none() {
            shm::seal_size(&self.file).map_err(cannot)?;
        }

        geometry.boot = (!self.is_in_memory()).then(this_boot).flatten();
        lay_out(&segment, geometry, nodes)?;
        Ok(self.file)
    }

    fn is_in_memory(&self) -> bool {
        self.space.is_tmpfs || self.space.is_hugetlbfs
    }

    fn make_pages(&self, segment: &Segment, progress: impl Fn(usize)) -> Result<()> {
        let (mapping, size) = (segment.mapping(), segment.geometry.size);
        let is_huge = segment.geometry.has(flag::HUGE_PAGES);
        let is_transparent = is_huge && !self.space.is_hugetlbfs;
        let own = |slice: Range<usize>| {
            // hugetlbfs keeps a policy with the mapping, so its pages are made through the mapping.
            if is_huge {
                mapping.populate_part(slice.clone()).map_err(|cause| {
                    match cause.raw_os_error() {
                        Some(libc::EINVAL) => no_huge_pages(&cause),
                        _ => self.not_reserved(size, &cause),
                    }
                })?;
            }
            shm::allocate(&self.file, slice.clone())
                .map_err(|cause| self.not_reserved(size, &cause))?;
            // The last collapse, below, reports a failure.
            let _ = is_transparent.then(|| mapping.collapse(slice));
            Ok(())
        };
        // The faults are for writing, because the kernel may drop a page that was only read.
        let helped = |slice: Range<usize>| {
            let is_made = mapping.populate_part(slice.clone()).is_ok();
            // This shares out work that would be the calling thread's, so its failure is harmless.
            let _ = match is_transparent {
                true => mapping.collapse(slice),
                false => mapping.unmap_pages(slice),
            };
            is_made
        };
        let transparent = is_transparent.then(|| placement::huge_pages().size);
        let slices = Slices::new(size, self.huge_page_size().or(transparent));
        // On a disk, `fallocate` makes no pages, and a fault would make one to write back.
        slices.make(
            if self.is_in_memory() { slices.helpers() } else { 0 },
            own,
            helped,
            progress,
        )?;
        if is_transparent {
            mapping.collapse(0..size).map_err(|cause| no_huge_pages(&cause))?;
        }
        Ok(())
    }

    /// Sets the policy of each sub-pool, and returns their nodes.
    fn place(
        &self,
        segment: &Segment,
        placement: &Placement,
        geometry: &mut Geometry,
    ) -> Result<Vec<u64>> {
        let Placement { nodes, interleave } = placement;
        let place = |bytes: Range<usize>, policy| {
            let start = NonNull::new(segment.address(bytes.start)).expect("it is mapped");
            numa::place(start, bytes.len(), policy)
        };
        let node_of = |index: usize| nodes[index * nodes.len() / segment.geometry.sub_pools];
        let sub_pools = 0..geometry.sub_pools;
        let placed = if !self.is_in_memory() {
            Err(io::Error::other("its folder is not in memory"))
        } else if *interleave {
            place(0..geometry.size, Policy::Interleave(nodes))
        } else {
            let bind = |index| place(segment.geometry.span(index), Policy::Bind(node_of(index)));
            sub_pools.clone().try_for_each(bind)
        };
        match placed {
            Ok(()) if *interleave => geometry.flags |= flag::INTERLEAVED,
            Ok(()) => {
                if self.space.is_tmpfs && placement::nodes().len() > 1 {
                    let share = geometry.size / nodes.len();
                    nodes.iter().try_for_each(|&node| check_node(geometry.size, node, share))?;
                }
                geometry.flags |= flag::BOUND;
                return Ok(sub_pools.map(|index| node_of(index).into()).collect());
            }
            Err(cause) => {
                let message = format!(
                    "the arena is not bound to NUMA nodes: {cause}. In Docker, --cap-add SYS_NICE \
                     allows mbind."
                );
                match placement::nodes().len() {
                    1 => say!(Info, "{message}"),
                    _ => say!(Warn, "{message}"),
                }
            }
        }
        Ok(vec![NO_NODE; sub_pools.len()])
    }

    fn not_reserved(&self, size: usize, cause: &io::Error) -> Error {
        let is_lack =
            matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::ENOSPC | libc::EFAULT));
        match self.huge_page_size() {
            Some(page) if is_lack => no_room(
                size,
                format_args!(
                    "it needs {} free huge pages of {}, spread over its nodes. Set them aside \
                     (sysctl vm.nr_hugepages), or do without huge pages.",
                    size / page,
                    ByteSize(page)
                ),
            ),
            None if is_lack => match self.name.map(Name::folder) {
                Some(folder) if cause.raw_os_error() != Some(libc::ENOMEM) => {
                    let fix = more_room(folder, &self.space);
                    no_room(size, format_args!("{folder:?} is full. {fix}, or ask for less."))
                }
                _ => no_room(size, format_args!("{cause}. Free some memory, or ask for less.")),
            },
            _ => failed(format_args!("reserve {} for the arena", ByteSize(size)), cause),
        }
    }
}

/// A new file in the folder of `name` that nobody takes for an arena. The caller has the turn.
fn hidden_file(name: &Name) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    let unsupported = [libc::EOPNOTSUPP, libc::EISDIR, libc::EINVAL];
    match options.clone().custom_flags(libc::O_TMPFILE).open(name.folder()) {
        // A kernel that does not know the flag reports an attempt to write to the folder.
        Err(cause) if cause.raw_os_error().is_some_and(|code| unsupported.contains(&code)) => {
            name.clear_up_other_drafts();
            // A killed creator may have left a draft, which may even be a link to a living arena.
            let _ = std::fs::remove_file(name.draft_path());
            options.create_new(true).open(name.draft_path())
        }
        unnamed => unnamed,
    }
}

/// Writes an empty arena, whose sub-pools are on `nodes`, into a file of zeroes.
fn lay_out(segment: &Segment, geometry: Geometry, nodes: Vec<u64>) -> Result<()> {
    let founder = Client { segment, id: ClientId::new(1, ClientId::NO_SEAT) };
    for (index, node) in nodes.into_iter().enumerate() {
        let heap = founder.heap(index, Patience::Brief)?;
        heap.head.node.set(node);
        heap.list_as_one(heap.span.clone())?;
    }
    let settings = geometry.to_bytes();
    // SAFETY: the header starts with the settings, and nobody else has the file. A write
    // through the descriptor would not work on hugetlbfs.
    unsafe { segment.address(0).copy_from(settings.as_ptr(), settings.len()) };
    Ok(())
}

fn no_huge_pages(cause: &io::Error) -> Error {
    let message = format!(
        "cannot put the arena in huge pages: {cause}. That needs Linux 5.14 and, on a tmpfs, 6.1 \
         and enough unfragmented memory. Set PINHOLD_DIR to a hugetlbfs mount, or do without huge \
         pages."
    );
    Error::caused(ErrorKind::Unsupported, message, cause)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Arena;

    /// No test machine has the memory, so the file is left sparse.
    #[test]
    fn an_arena_of_200_gib_works_to_its_far_end() {
        const GIB: usize = 1 << 30;
        let builder = Arena::anonymous().size(200 * GIB).sub_pools_per_node(4);
        let (geometry, file) =
            (builder.geometry(1, None, 0).unwrap(), shm::anonymous(false).unwrap());
        file.set_len(geometry.size as u64).unwrap();
        let segment = Segment::map(file, geometry, Duration::ZERO).unwrap();
        lay_out(&segment, geometry, vec![NO_NODE; 4]).unwrap();

        let arena = Arena::from_fd(&segment.file).unwrap();
        assert!(arena.capacity() > 196 * GIB);
        let most = arena.claim(arena.alloc(190 * GIB).unwrap().export()).unwrap();
        arena.publish("most", most).unwrap();
        arena.put("last", [7; 100]).unwrap();
        let (most, last) =
            (arena.get("most").unwrap().unwrap(), arena.get("last").unwrap().unwrap());
        assert_eq!((most.len(), &*last), (190 * GIB, &[7; 100][..]));
        assert!(last.offset() > 190 * GIB);
        drop((most, last));
        arena.clear().unwrap();
        arena.alloc(arena.capacity()).unwrap();
    }
}
