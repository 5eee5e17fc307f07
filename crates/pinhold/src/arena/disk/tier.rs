//! What one opening of an arena keeps about its disk: the folder, open files and idle readers.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use super::annex::DiskSettings;
use super::catalog::Catalog;
use super::files;
use super::folder::{DiskFolder, SegmentPart};
use super::reader::{BatchReader, Errand, MAX_DIRECT_ALIGN, new_ring};
use super::record::SegmentId;
use super::scan::{SegmentReader, Summary};
use crate::arena::format::PAGE;
use crate::arena::opened::Arena;
use crate::runtime::callback::say;
use crate::runtime::fork::PerProcess;
use crate::sys::soft_limit;
use crate::sys::sync::lock;
use crate::{Error, Result};

/// The open segments take at most this share of the process's descriptors.
const SHARE_OF_DESCRIPTORS: usize = 8;
/// No more readers are kept idle.
const IDLE_READERS: usize = 4;

pub(super) struct Tier {
    /// The same client with no disk, whose calls act on memory alone.
    pub(super) memory: Arena,
    pub(super) settings: DiskSettings,
    pub(super) folder: DiskFolder,
    /// How many segments may be kept open, and how many more may be open for reads in flight.
    pub(super) descriptors: usize,
    own: PerProcess<Mutex<Equipment>>,
}

/// What a forked child cannot share with its parent. No lock of the arena is taken under its lock.
#[derive(Default)]
struct Equipment {
    /// By slot and by whether it is for direct reads: a segment's number and its values.
    files: HashMap<(usize, bool), (u64, Arc<File>)>,
    readers: Vec<BatchReader>,
    /// The alignment of direct reads, or 0 if they are refused, once that is known.
    direct_align: Option<usize>,
    has_io_uring: Option<bool>,
}

impl Tier {
    pub(super) fn new(memory: Arena, settings: DiskSettings, folder: DiskFolder) -> Result<Self> {
        settings.annex(&memory.member().segment)?;
        let limit = soft_limit(libc::RLIMIT_NOFILE as _).unwrap_or(usize::MAX);
        let descriptors = (limit / SHARE_OF_DESCRIPTORS).max(1);
        Ok(Self { memory, settings, folder, descriptors, own: PerProcess::new() })
    }

    pub(super) fn catalog(&self) -> Catalog<'_> {
        let (segment, settings) = (&self.memory.member().segment, &self.settings);
        Catalog { segment, settings, annex: settings.annex(segment).expect("`new` has checked it") }
    }

    /// The catalog's tables keep out of this many bytes at the payload's start.
    pub(super) fn longest_value(&self) -> usize {
        self.memory.capacity() / 4 / PAGE * PAGE
    }

    /// A segment's values, for plain reads and writes, unless the file is gone.
    pub(super) fn values(&self, slot: usize, id: SegmentId) -> io::Result<Option<Arc<File>>> {
        files::if_found(self.cached(slot, id, false))
    }

    fn cached(&self, slot: usize, id: SegmentId, is_direct: bool) -> io::Result<Arc<File>> {
        if let Some((number, file)) = lock(self.own.get()).files.get(&(slot, is_direct))
            && *number == id.number
        {
            return Ok(file.clone());
        }
        let path = self.folder.path_of(id, SegmentPart::Values);
        let file = Arc::new(files::open(&path, if is_direct { libc::O_DIRECT } else { 0 })?);
        files::advise(&file, 0, libc::POSIX_FADV_RANDOM);
        let most = self.descriptors;
        let files = &mut lock(self.own.get()).files;
        // The map's order is random, and so is the choice.
        if let Some(&any) = files.keys().next().filter(|_| files.len() >= most) {
            files.remove(&any);
        }
        files.insert((slot, is_direct), (id.number, file.clone()));
        Ok(file)
    }

    /// A segment's values and the alignment that their reads need, unless the file is gone. What is
    /// not settled is still in the page cache, and a direct read would wait for its write.
    pub(super) fn to_read(
        &self,
        slot: usize,
        id: SegmentId,
        is_settled: bool,
    ) -> io::Result<Option<(Arc<File>, usize)>> {
        let known = lock(self.own.get()).direct_align;
        if is_settled && known != Some(0) {
            match files::if_found(self.cached(slot, id, true)) {
                Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => self.refuse_direct(),
                Ok(Some(file)) => match known.unwrap_or_else(|| files::direct_alignment(&file)) {
                    align if align.is_power_of_two() && align <= MAX_DIRECT_ALIGN => {
                        if known.is_none() {
                            lock(self.own.get()).direct_align.get_or_insert(align);
                        }
                        return Ok(Some((file, align)));
                    }
                    _ => self.refuse_direct(),
                },
                other => return other.map(|_| None),
            }
        }
        Ok(self.values(slot, id)?.map(|file| (file, 1)))
    }

    pub(super) fn refuse_direct(&self) {
        if lock(self.own.get()).direct_align.replace(0) != Some(0) {
            let path = &self.folder.path;
            say!(Warn, "{path:?} refuses O_DIRECT, so the disk is read through the page cache.");
        }
    }

    fn refuse_io_uring(&self, cause: &io::Error) {
        if lock(self.own.get()).has_io_uring.replace(false) != Some(false) {
            say!(
                Warn,
                "the disk is read on threads, because io_uring is refused: {cause}. In a container, \
                 allow its system calls in the seccomp profile."
            );
        }
    }

    /// Whether this process reads through io_uring, and whether with `O_DIRECT`.
    pub(super) fn ways_to_read(&self) -> (bool, bool) {
        let Equipment { has_io_uring, direct_align, .. } = *lock(self.own.get());
        let has_io_uring = has_io_uring.unwrap_or_else(|| new_ring().is_ok());
        let align = direct_align.unwrap_or_else(|| self.folder.direct_alignment());
        let mut own = lock(self.own.get());
        let align = *own.direct_align.get_or_insert(align);
        (*own.has_io_uring.get_or_insert(has_io_uring), align != 0)
    }

    /// Reads an errand's pieces. Some may not arrive, if io_uring is refused meanwhile.
    pub(super) fn run(
        &self,
        longest: usize,
        is_batch: bool,
        errand: &mut impl Errand,
    ) -> Result<()> {
        let (idle, may_use_ring) = {
            let mut own = lock(self.own.get());
            (own.readers.pop(), own.has_io_uring != Some(false))
        };
        let reader = idle.map_or_else(BatchReader::new, Ok);
        let mut reader = reader.map_err(|cause| Error::no_memory("reading the disk", &cause))?;
        if is_batch && may_use_ring {
            reader.add_ring().unwrap_or_else(|cause| self.refuse_io_uring(&cause));
        }
        match reader.run(longest, is_batch && may_use_ring, errand) {
            Ok(reader) if lock(self.own.get()).readers.len() >= IDLE_READERS => drop(reader),
            Ok(reader) => lock(self.own.get()).readers.push(reader),
            Err(cause) => self.refuse_io_uring(&cause),
        }
        Ok(())
    }

    /// The records of a segment, as far as it went when this was called.
    pub(super) fn summary(&self, slot: usize, id: SegmentId) -> Result<Summary> {
        let about = &self.catalog().annex.slots[slot];
        let (settled, end) = (about.settled().1, about.end.get() as usize);
        let read = || {
            let mut stored = self.folder.summary_of(id)?;
            stored.truncate(settled);
            SegmentReader::new(id, self.values(slot, id)?.as_deref()).summarize(&stored, end, false)
        };
        read().map_err(|cause| self.folder.trouble("read", &cause))
    }

    /// The slots and ids of the segments, oldest first.
    pub(super) fn segments(&self) -> Vec<(usize, SegmentId)> {
        let slots = self.catalog().annex.slots.iter().enumerate();
        let mut all = Vec::from_iter(slots.filter_map(|(slot, about)| Some((slot, about.id()?))));
        all.sort_unstable_by_key(|&(_, id)| id);
        all
    }
}
