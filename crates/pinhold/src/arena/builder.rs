//! Opening and creating arenas.

use std::fmt;
use std::fs::File;
use std::os::fd::AsFd;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::disk::{self, DiskOptions};
use super::file::{
    Attendance, Draft, Name, Placement, failed, is_of_an_earlier_boot, list, read_geometry,
};
use super::format::{
    Geometry, MAX_HAZARDS, MAX_SEATS, MAX_SIZE, MAX_SUB_POOLS, MIN_SIZE, PAGE, flag,
};
use super::observer::Observer;
use super::opened::{Arena, WhenFull};
use super::process::Opening;
use super::shared::Segment;
use crate::memory::placement;
use crate::runtime::callback::Hush;
use crate::settings::folder;
use crate::sys::{page_size, random_id, shm, status_field};
use crate::{ByteSize, Error, ErrorKind, Result};

/// Sub-pools start on a multiple of this, so that one file suits every usual page size.
const GRAIN: usize = 64 << 10;

/// How to open or create an arena. [`Arena::builder`] and [`Arena::anonymous`] start one.
///
/// The folder, the owner, the client id and the lock timeout are this opening's own. All other
/// settings count only for the process that creates the arena, but a size and a disk must match.
#[derive(Clone, Debug)]
#[must_use]
pub struct ArenaBuilder {
    name: Option<String>,
    folder: Option<PathBuf>,
    owner: Option<u32>,
    client_id: Option<u64>,
    lock_timeout: Duration,
    size: Option<usize>,
    mode: u32,
    temporary: bool,
    when_full: WhenFull,
    nodes: Option<Vec<u32>>,
    sub_pools_per_node: Option<usize>,
    interleave: bool,
    huge_pages: bool,
    max_clients: Option<usize>,
    max_views: Option<usize>,
    claim_timeout: Duration,
    quarantine: Duration,
    progress: Option<Arc<Reporter>>,
    disk: Option<DiskOptions>,
}

/// The program's function for [`ArenaBuilder::progress`]. A panic in it leaves the builder as it was.
struct Reporter(AssertUnwindSafe<Box<dyn Fn(usize, usize) + Send + Sync>>);

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Arena {
    /// Starts to open or create the arena with this name: up to 200 bytes, with no `/` or `..`.
    pub fn builder(name: impl Into<String>) -> ArenaBuilder {
        ArenaBuilder::new(Some(name.into()))
    }

    /// Starts to create an arena that has no name. It is passed on as a descriptor, and vanishes
    /// with its last user.
    pub fn anonymous() -> ArenaBuilder {
        ArenaBuilder::new(None)
    }

    /// Opens the arena with this name. It costs the same at any size.
    pub fn open(name: impl Into<String>) -> Result<Self> {
        Self::builder(name).open()
    }

    /// Opens the arena that a descriptor refers to, as [`ArenaBuilder::open_fd`] does.
    pub fn from_fd(descriptor: impl AsFd) -> Result<Self> {
        Self::anonymous().open_fd(descriptor)
    }

    /// Removes the arena with this name, as [`ArenaBuilder::remove`] does. For a key, see
    /// [`Arena::remove_key`].
    pub fn remove(name: impl Into<String>) -> Result<()> {
        Self::builder(name).remove()
    }

    /// The names of the arenas in `PINHOLD_DIR`, or else in `/dev/shm`, in order.
    pub fn list() -> Result<Vec<String>> {
        list(&folder())
    }
}

impl ArenaBuilder {
    fn new(name: Option<String>) -> Self {
        crate::settings::overrides(); // For `PINHOLD_LOG`, and the report of mistakes.
        Self {
            name,
            folder: None,
            owner: None,
            client_id: None,
            lock_timeout: Duration::from_secs(10),
            size: None,
            mode: 0o600,
            temporary: false,
            when_full: WhenFull::Refuse,
            nodes: None,
            sub_pools_per_node: None,
            interleave: false,
            huge_pages: false,
            max_clients: None,
            max_views: None,
            claim_timeout: Duration::from_secs(300),
            quarantine: Duration::from_secs(30),
            progress: None,
            disk: None,
        }
    }

    /// The whole size, metadata included: from 1 MiB to 8 TiB. It is rounded up to 64 KiB, or to
    /// a huge page, and all reserved at once.
    pub fn size(self, bytes: usize) -> Self {
        Self { size: Some(bytes), ..self }
    }

    /// Keeps every value in files under `folder`, of at most `max_bytes` together: from 1 MiB to
    /// 8 TiB. Memory is then a cache of them, and [`when_full`](Self::when_full) applies to the disk.
    ///
    /// The folder is made if need be. If an earlier arena has used it, the new one starts with all
    /// that was [flushed](Arena::flush). Whoever opens the arena gets its disk too.
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// let builder = pinhold::Arena::anonymous().size(4 << 20).disk(folder.path(), 1 << 30);
    /// let arena = builder.create()?;
    /// arena.put("sample/7", b"pixels")?;
    /// arena.flush()?;
    /// drop(arena);
    /// assert_eq!(builder.create()?.get("sample/7")?.as_deref(), Some(&b"pixels"[..]));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[cfg(feature = "disk")]
    pub fn disk(self, folder: impl Into<PathBuf>, max_bytes: usize) -> Self {
        Self { disk: Some(DiskOptions::new(folder.into(), max_bytes)), ..self }
    }

    /// The folder of the arena's file. The default is `PINHOLD_DIR`, or else `/dev/shm`.
    pub fn folder(self, path: impl Into<PathBuf>) -> Self {
        Self { folder: Some(path.into()), ..self }
    }

    /// The permissions of the arena's file, whatever the umask is. The default is `0o600`.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }

    /// Accepts an arena that belongs to this user, as well as one's own.
    pub fn owner(self, uid: u32) -> Self {
        Self { owner: Some(uid), ..self }
    }

    /// Whether the name goes with the last client or, if that crashed, at the next attempt to open.
    pub fn temporary(self, temporary: bool) -> Self {
        Self { temporary, ..self }
    }

    /// What the arena does when it has no room. The default is to refuse.
    pub fn when_full(self, when_full: WhenFull) -> Self {
        Self { when_full, ..self }
    }

    /// The NUMA nodes that share the arena equally. The default is all that the process may use
    /// and that have a CPU, since the others are the memory of GPUs or CXL devices.
    pub fn nodes(self, nodes: impl IntoIterator<Item = u32>) -> Self {
        Self { nodes: Some(nodes.into_iter().collect()), ..self }
    }

    /// How many sub-pools, each with a lock of its own, a node has. The default is 4 to 16, by the
    /// number of CPUs, and fewer if they would be under 16 MiB.
    pub fn sub_pools_per_node(self, count: usize) -> Self {
        Self { sub_pools_per_node: Some(count), ..self }
    }

    /// Whether to spread the pages of every sub-pool over all the nodes.
    pub fn interleave(self, interleave: bool) -> Self {
        Self { interleave, ..self }
    }

    /// Whether to use huge pages: those set aside for an anonymous arena or one on hugetlbfs, and
    /// transparent ones on a tmpfs. If there are none, creating fails.
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        Self { huge_pages, ..self }
    }

    /// How many clients it takes at once, up to 65,535. The default is 4,096 from 64 MiB up, and
    /// falls to 64 at 1 MiB.
    pub fn max_clients(self, count: usize) -> Self {
        Self { max_clients: Some(count), ..self }
    }

    /// How many views its clients may have at once, beyond 16 for each thread. Each takes 8 bytes.
    /// The default is one for each KiB, and beyond 512 MiB one for every two.
    pub fn max_views(self, count: usize) -> Self {
        Self { max_views: Some(count), ..self }
    }

    /// How long an exported block is safe from being reclaimed. The default is 5 minutes.
    pub fn claim_timeout(self, timeout: Duration) -> Self {
        Self { claim_timeout: timeout, ..self }
    }

    /// How long the blocks of a dead client that had attached a domain are kept from reuse, because
    /// a device may still be writing them. The default is 30 seconds.
    pub fn quarantine(self, time: Duration) -> Self {
        Self { quarantine: time, ..self }
    }

    /// Allocates from sub-pool `id % count` while it has room, not from one on the thread's node.
    pub fn client_id(self, id: u64) -> Self {
        Self { client_id: Some(id), ..self }
    }

    /// How long to wait for a lock that a stopped client holds, before failing with
    /// [`ErrorKind::TimedOut`]. The default is 10 seconds.
    pub fn lock_timeout(self, timeout: Duration) -> Self {
        Self { lock_timeout: timeout, ..self }
    }

    /// Has `report` called with the bytes that are reserved so far and the whole size, while the
    /// arena is created: first with 0, then after each few MiB, and last with the size. It runs on
    /// the calling thread, while other creators of the name wait.
    pub fn progress(self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(Reporter(AssertUnwindSafe(Box::new(report))))), ..self }
    }

    /// Opens the arena that has the name.
    pub fn open(&self) -> Result<Arena> {
        let name = self.name()?;
        self.open_named(&name)?.ok_or_else(|| name.not_found())
    }

    /// For the `pinhold` command, and not a part of the API: maps the arena without joining it.
    #[doc(hidden)]
    pub fn observe(&self) -> Result<Observer> {
        let name = self.name()?;
        let file = name.open(self.owner)?.ok_or_else(|| name.not_found())?;
        let geometry = self.read_geometry(&file, &name.to_string())?;
        self.map(file, geometry).map(Observer)
    }

    /// Opens the arena that a descriptor refers to, such as [`Arena::as_fd`] in another process.
    /// The descriptor stays the caller's.
    pub fn open_fd(&self, descriptor: impl AsFd) -> Result<Arena> {
        let file = descriptor.as_fd().try_clone_to_owned().map(File::from);
        let file = file.map_err(|cause| failed("open the descriptor", &cause))?;
        let geometry = self.read_geometry(&file, "the descriptor")?;
        // The caller's open file may have locks, which a mapping of it would keep alive.
        let file = shm::reopen(&file).map_err(|cause| failed("open the descriptor", &cause))?;
        self.with_its_disk(self.join(file, geometry, None)?)
    }

    /// Creates the arena, and fails with [`ErrorKind::AlreadyExists`] if its name is taken.
    pub fn create(&self) -> Result<Arena> {
        // The arena is opened only to learn whether it exists, so its settings do not matter.
        let any = Self { size: None, disk: None, ..self.clone() };
        self.create_unless(|name| {
            let Some(_) = any.open_named(name)? else { return Ok(None) };
            let message = format!("cannot create {name}: it exists. Open it, or remove it first.");
            Err(Error::new(ErrorKind::AlreadyExists, message))
        })
    }

    /// Opens the arena, or creates it if there is none. Processes that race all end in one arena.
    pub fn open_or_create(&self) -> Result<Arena> {
        self.create_unless(|name| self.open_named(name))
    }

    /// Removes the name, whatever state its file is in. Clients go on using the arena, and its
    /// memory goes with the last of them.
    pub fn remove(&self) -> Result<()> {
        self.name()?.remove(self.owner)
    }

    fn name(&self) -> Result<Name> {
        let name = self.name.as_deref().ok_or_else(|| {
            Error::invalid("an anonymous arena has no name to look for. Pass its descriptor.")
        })?;
        Name::new(name, &self.folder.clone().unwrap_or_else(folder))
    }

    fn read_geometry(&self, file: &File, what: &str) -> Result<Geometry> {
        let geometry = read_geometry(file, what)?;
        if is_of_an_earlier_boot(file, &geometry) {
            let message = format!(
                "cannot open {what}: its file is from before a reboot, which may have torn it. \
                 Remove it and create it again. To keep values across reboots, give it a `disk`."
            );
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        match self.size {
            Some(size) if size != geometry.asked && size != geometry.size => {
                Err(Error::invalid(format!(
                    "cannot open {what} with a size of {} ({size} bytes): it has {} ({} bytes). \
                     Give that size or none, or remove the arena first.",
                    ByteSize(size),
                    ByteSize(geometry.size),
                    geometry.size
                )))
            }
            _ => Ok(geometry),
        }
    }

    fn open_named(&self, name: &Name) -> Result<Option<Arena>> {
        while let Some(file) = name.open(self.owner)? {
            let what = name.to_string();
            let mut attendance = None;
            // A deserted arena is removed before sizes are compared, so that it causes no error.
            if read_geometry(&file, &what)?.has(flag::TEMPORARY) {
                let begun = Attendance::begin(name, &file, self.lock_timeout);
                attendance = begun.map_err(|cause| failed(format_args!("open {what}"), &cause))?;
                if attendance.is_none() {
                    continue;
                }
            }
            let geometry = self.read_geometry(&file, &what)?;
            let arena = self.join(file, geometry, Some(name.clone()));
            drop(attendance);
            return self.with_its_disk(arena?).map(Some);
        }
        Ok(None)
    }

    fn create_unless(&self, find: impl Fn(&Name) -> Result<Option<Arena>>) -> Result<Arena> {
        if self.name.is_none() {
            return self.build(None);
        }
        let name = self.name()?;
        if !self.rebuilds(&name)
            && let Some(arena) = find(&name)?
        {
            return Ok(arena);
        }
        if self.size.is_none() {
            return Err(name.not_found());
        }
        if self.mode & !0o777 != 0 || self.mode & 0o600 != 0o600 {
            return Err(Error::invalid(format!(
                "cannot give an arena the mode {:#o}: give permission bits that let its owner \
                 read and write, such as 0o600 or 0o660.",
                self.mode
            )));
        }
        let _hush = Hush::new();
        let _turn = name.take_turn(self.mode, self.owner)?;
        if self.rebuilds(&name) {
            name.remove(self.owner)?;
        }
        if let Some(arena) = find(&name)? {
            return Ok(arena);
        }
        // Joining first keeps a temporary arena from being taken for a deserted one.
        let arena = self.build(Some(&name))?;
        name.give_to(&arena.member().segment.file)?;
        Ok(arena)
    }

    /// Whether the name has an arena from before a reboot, whose values a disk can give back.
    fn rebuilds(&self, name: &Name) -> bool {
        let is_stale = |file: File| {
            let geometry = read_geometry(&file, "");
            geometry.is_ok_and(|it| it.has(flag::DISK) && is_of_an_earlier_boot(&file, &it))
        };
        self.disk.is_some()
            && self.size.is_some()
            && name.open(self.owner).ok().flatten().is_some_and(is_stale)
    }

    fn with_its_disk(&self, arena: Arena) -> Result<Arena> {
        let arena = if arena.geometry().has(flag::DISK) { disk::attach(arena)? } else { arena };
        self.disk.iter().try_for_each(|disk| disk.agree_with(&arena)).map(|()| arena)
    }

    fn build(&self, name: Option<&Name>) -> Result<Arena> {
        let placement = self.placement()?;
        let draft = Draft::new(name, self.mode, self.huge_pages)?;
        let transparent = self.huge_pages.then(|| placement::huge_pages().size);
        let huge_page = draft.huge_page_size().or(transparent);
        // A wrong setting is reported before a disk's folder is made.
        let size = self.geometry(placement.nodes.len(), huge_page, 0)?.size;
        let disk = self.disk.as_ref().map(|disk| disk.claim(self.mode, self.owner)).transpose()?;
        let annex = disk.as_ref().map_or(0, |disk| disk.annex_len(size));
        let geometry = self.geometry(placement.nodes.len(), huge_page, annex)?;
        let report = |done| self.progress.iter().for_each(|report| report.0(done, geometry.size));
        let file = draft.build(geometry, &placement, report)?;
        let geometry = read_geometry(&file, "the new arena")?;
        let arena = self.join(file, geometry, name.cloned())?;
        let Some(disk) = disk else { return Ok(arena) };
        let lasting = name.filter(|_| !self.temporary).map(Name::path);
        disk.found(arena, self.when_full == WhenFull::Evict, lasting)
    }

    fn map(&self, file: File, geometry: Geometry) -> Result<Segment> {
        let segment = Segment::map(file, geometry, self.lock_timeout);
        segment.map_err(|cause| Error::no_memory("the arena", &cause))
    }

    fn join(&self, file: File, geometry: Geometry, name: Option<Name>) -> Result<Arena> {
        Opening::new(self.map(file, geometry)?, name, self.client_id).map(Arena::new)
    }

    fn placement(&self) -> Result<Placement> {
        let allowed = status_field("Mems_allowed_list:").map(|list| placement::parse_list(&list));
        let usable = allowed.filter(|it| !it.is_empty()).unwrap_or(placement::nodes().to_vec());
        let ordinary =
            Vec::from_iter(usable.iter().copied().filter(|&node| placement::has_cpus(node)));
        let default = if ordinary.is_empty() { &usable } else { &ordinary };
        let mut nodes = self.nodes.as_ref().unwrap_or(default).clone();
        nodes.sort_unstable();
        nodes.dedup();
        if nodes.is_empty() || nodes.iter().any(|node| !usable.contains(node)) {
            return Err(Error::invalid(format!(
                "cannot put an arena on the NUMA nodes {nodes:?}: choose among {usable:?}."
            )));
        }
        Ok(Placement { nodes, interleave: self.interleave })
    }

    /// `annex` is the length of the disk's tables, or 0.
    pub(super) fn geometry(
        &self,
        nodes: usize,
        huge_page: Option<usize>,
        annex: usize,
    ) -> Result<Geometry> {
        let (least, most) = (ByteSize(MIN_SIZE), ByteSize(MAX_SIZE));
        let asked =
            self.size.filter(|size| (least.0..=most.0).contains(size)).ok_or_else(|| {
                let size = self.size.map_or("no size".into(), |size| ByteSize(size).to_string());
                Error::invalid(format!("cannot create an arena of {size}: give {least} to {most}."))
            })?;
        let grain = huge_page.unwrap_or(GRAIN).max(page_size());
        let size = asked.next_multiple_of(grain);
        let count = |what: &str, given: Option<usize>, default: usize, most: usize| {
            let count = Some(given.unwrap_or(default)).filter(|count| (1..=most).contains(count));
            let why = || format!("cannot create the arena: give `{what}` as 1 to {most}.");
            count.ok_or_else(|| Error::invalid(why()))
        };
        // SAFETY: `sysconf` has no preconditions.
        let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
        let most_per_node = MAX_SUB_POOLS / nodes;
        let roomy = size / nodes / (16 << 20).max(2 * grain);
        let per_node = (cpus / nodes).clamp(4, 16).min(roomy).min(most_per_node).max(1);
        let per_node =
            count("sub_pools_per_node", self.sub_pools_per_node, per_node, most_per_node)?;
        let seats = (size >> 14).min(4096);
        let hazards = (size >> 10).min(1 << 19).max(size >> 11).min(MAX_HAZARDS);
        let flag_if = |condition: bool, flag: u64| if condition { flag } else { 0 };
        let millis =
            |time: Duration| time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        let mut geometry = Geometry {
            id: random_id(),
            flags: flag_if(self.when_full == WhenFull::Evict, flag::EVICT)
                | flag_if(self.temporary && self.name.is_some(), flag::TEMPORARY)
                | flag_if(huge_page.is_some(), flag::HUGE_PAGES)
                | flag_if(annex > 0, flag::DISK | flag::EVICT),
            size,
            asked,
            seats: count("max_clients", self.max_clients, seats, MAX_SEATS)?,
            lanes: (size >> 20).clamp(8, 512).max(size >> 21).min(4096),
            hazards: count("max_views", self.max_views, hazards, MAX_HAZARDS)?,
            sub_pools: nodes * per_node,
            payload: 0,
            stride: 0,
            claim_timeout_ms: millis(self.claim_timeout),
            quarantine_ms: millis(self.quarantine),
            boot: None,
        };
        geometry.payload =
            (geometry.tables().end.next_multiple_of(PAGE) + annex).next_multiple_of(grain);
        geometry.stride =
            size.saturating_sub(geometry.payload) / geometry.sub_pools / grain * grain;
        if !geometry.is_sound() {
            return Err(Error::invalid(format!(
                "cannot create an arena of {}: that is too small for {} of metadata and {} \
                 sub-pools of at least {}. Ask for more, or for fewer sub-pools, clients or views.",
                ByteSize(size),
                ByteSize(geometry.payload),
                geometry.sub_pools,
                ByteSize(grain)
            )));
        }
        Ok(geometry)
    }
}
