//! Building a pool, and checking what the caller asks for.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::classes::{self, MAX_CLASSES};
use super::front::Pool;
use super::plan::PoolSettings;
use super::stats::PoolStats;
use super::stock::Stock;
use crate::domain::Order;
use crate::memory::per_thread::Current;
use crate::memory::placement;
use crate::metrics::Naming;
use crate::sys::sync::lock;
use crate::{Access, ByteSize, Domain, Error, HugePages, Registrar, Result};

/// The settings of a [`Pool`].
#[must_use]
pub struct PoolBuilder<R: Registrar> {
    domain: Domain<R>,
    settings: PoolSettings,
    classes: Vec<(usize, usize)>,
    preallocate: Vec<(usize, usize)>,
    reserve: usize,
    naming: Naming,
}

impl<R: Registrar> Pool<R> {
    /// Starts to build a pool in `domain`.
    pub fn builder(domain: &Domain<R>) -> PoolBuilder<R> {
        let access = Access::LOCAL_WRITE;
        let settings = PoolSettings { access, temporary: true, ..PoolSettings::default() };
        let (classes, preallocate, naming) = Default::default();
        PoolBuilder { domain: domain.clone(), settings, classes, preallocate, reserve: 0, naming }
    }

    /// The name that its builder was given.
    pub fn name(&self) -> Option<&str> {
        self.label.name()
    }
}

impl<R: Registrar> PoolBuilder<R> {
    /// Names the pool for people, with any text of 1 to 200 bytes. It need not be unique.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.naming.name = Some(name.into().into());
        self
    }

    /// Shows the pool's statistics to this user's `pinhold top` and `pinhold metrics`. Off by default.
    ///
    /// The process then has one more thread and one small file, and gets and drops do no more work.
    /// If the file cannot be written, that is logged.
    pub fn metrics(mut self, show: bool) -> Self {
        self.naming.has_metrics = show;
        self
    }

    /// Adds a class of at most `count` buffers; `usize::MAX` leaves that to the budget. A pool
    /// that is given any class has no default ones.
    ///
    /// `size` is rounded up, to a multiple of 64 bytes below 4 KiB and of a page from there.
    /// Classes that come to one size add their counts. There can be 128 classes.
    pub fn class(mut self, size: usize, count: usize) -> Self {
        self.classes.push((size, count));
        self
    }

    /// Registers `count` buffers at once, in the class that serves `len`. Like any others, they
    /// can be given up while idle, unless the pool keeps its keys or has them in its reserve.
    pub fn preallocate(mut self, len: usize, count: usize) -> Self {
        self.preallocate.push((len, count));
        self
    }

    /// The classes of HPX's pool, all preallocated: 1,024 of 1 KiB, 1,024 of 16 KiB, 64 of 64 KiB
    /// and 32 of 1 MiB. They pin 53 MiB.
    pub fn hpx_layout(self) -> Self {
        let layout = [(1 << 10, 1024), (16 << 10, 1024), (64 << 10, 64), (1 << 20, 32)];
        let add = |pool: Self, (size, count)| pool.class(size, count).preallocate(size, count);
        layout.into_iter().fold(self, add)
    }

    /// Whether a request above the largest class, or on a class that is used up, gets a
    /// registration of its own, which ends with its buffer. On by default.
    pub fn temporary(mut self, allow: bool) -> Self {
        self.settings.temporary = allow;
        self
    }

    /// Keeps every slab, and so its key, until the pool is dropped. Off by default.
    pub fn keep_keys(mut self, keep: bool) -> Self {
        self.settings.keep_keys = keep;
        self
    }

    /// Sets aside that much of the budget for this pool, which may still use more. Within it, the
    /// pool gives up no slab for others, and stands behind no other pool's waiters.
    pub fn reserve(mut self, bytes: usize) -> Self {
        self.reserve = bytes;
        self
    }

    /// Binds all slabs to this NUMA node. By default each thread gets buffers on its own node.
    pub fn node(mut self, node: u32) -> Self {
        self.settings.node = Some(node);
        self
    }

    /// When slabs use huge pages.
    pub fn huge_pages(mut self, when: HugePages) -> Self {
        self.settings.huge_pages = when;
        self
    }

    /// Zeroes each buffer's whole capacity before it is used again. Off by default.
    pub fn zeroed(mut self, zero: bool) -> Self {
        self.settings.zeroed = zero;
        self
    }

    /// Poisons free buffers, catches writes after free and double frees, notes who takes each buffer
    /// for [`Pool::outstanding`], and logs every get and put at the trace level. Each of them then
    /// takes a lock and reads or writes the whole buffer.
    pub fn checked(mut self, check: bool) -> Self {
        self.settings.checked = check;
        self
    }

    /// Gives a forked child zeroes in place of the pool's memory, so that `fork` copies none of it.
    /// By default it copies every page that a device has pinned.
    ///
    /// Buffers that the child inherits then read as zeroes, and the pool uses no huge pages from
    /// `vm.nr_hugepages`, which cannot be wiped.
    pub fn wipe_on_fork(mut self, wipe: bool) -> Self {
        self.settings.wipe_on_fork = wipe;
        self
    }

    /// Lets a peer that has a key read. A key opens its whole slab, so keep what the peer must not
    /// see in another pool.
    pub fn remote_read(mut self) -> Self {
        self.settings.access |= Access::REMOTE_READ;
        self
    }

    /// Adds to what devices may do with the pool's slabs, which is to read and write locally.
    ///
    /// # Safety
    ///
    /// With remote writes or atomics, a key lets a peer change any buffer in its slab. Peers must
    /// write only to buffers that are set aside for that, while no reference to the bytes is alive.
    pub unsafe fn access(mut self, access: Access) -> Self {
        self.settings.access |= access;
        self
    }

    /// The classes: their rounded sizes in order, with their counts.
    fn layout(&self) -> Result<Vec<(usize, usize)>> {
        let device = &self.domain.core.device;
        let longest = device.limits.max_region_len();
        let mut layout = BTreeMap::new();
        if self.classes.is_empty() {
            let sizes = classes::default_sizes().filter_map(classes::round);
            layout.extend(sizes.filter(|&size| size <= longest).map(|size| (size, usize::MAX)));
        }
        for &(size, count) in &self.classes {
            let rounded = classes::round(size).filter(|&size| size <= device.budget.limit());
            let why = match rounded.filter(|&size| size <= isize::MAX as usize / 2) {
                _ if size == 0 || count == 0 => "neither may be 0",
                None => "one buffer exceeds the budget. Raise that, or drop the class",
                Some(size) => {
                    device.check_len(size)?;
                    let total: &mut usize = layout.entry(size).or_default();
                    *total = total.saturating_add(count);
                    continue;
                }
            };
            let size = ByteSize(size);
            return Err(Error::invalid(format!("cannot make a class of {count} × {size}: {why}.")));
        }
        if layout.len() > MAX_CLASSES {
            let count = layout.len();
            let message =
                format!("a pool has at most {MAX_CLASSES} classes, not {count}. Drop some.");
            return Err(Error::invalid(message));
        }
        Ok(layout.into_iter().collect())
    }

    /// How many buffers to make of each class.
    fn counts(&self, stock: &Stock) -> Result<BTreeMap<usize, usize>> {
        let mut counts = BTreeMap::new();
        for &(len, count) in &self.preallocate {
            let index = stock.class_of(len);
            let total: &mut usize = counts.entry(index).or_default();
            *total = total.saturating_add(count);
            let why = match &stock.classes[index] {
                class if class.size == 0 => "no class is that large. Add one".into(),
                class if *total > class.limit => {
                    format!("the class has at most {}. Raise its count", class.limit)
                }
                _ => continue,
            };
            let len = ByteSize(len);
            return Err(Error::invalid(format!("cannot preallocate {total} × {len}: {why}.")));
        }
        let bytes = counts.iter().map(|(&class, &n)| stock.classes[class].size.saturating_mul(n));
        match bytes.fold(0, usize::saturating_add) {
            bytes if bytes > stock.account.ceiling().min(isize::MAX as usize / 2) => {
                Err(stock.device().budget.refusal("preallocate", bytes))
            }
            _ => Ok(counts),
        }
    }

    /// Builds the pool. It registers only what was to be preallocated.
    pub fn build(mut self) -> Result<Pool<R>> {
        let set = crate::settings::overrides();
        self.settings.huge_pages = set.huge_pages.unwrap_or(self.settings.huge_pages);
        self.settings.checked = set.checked.unwrap_or(self.settings.checked);
        self.settings.wipe_on_fork = set.wipe_on_fork.unwrap_or(self.settings.wipe_on_fork);
        let device = &self.domain.core.device;
        device.check_caller()?;
        self.naming.check("pool")?;
        if let Some(node) = self.settings.node.filter(|node| !placement::nodes().contains(node)) {
            let nodes = placement::nodes();
            let message = format!("there is no NUMA node {node}. Choose one of {nodes:?}.");
            return Err(Error::invalid(message));
        }
        let stock = Stock::new(&self.domain.core, self.settings, &self.layout()?)?;
        lock(&stock.books).name = self.naming.name.clone();
        // From here on, an error drops the pool, which gives back all that it has taken.
        // SAFETY: the domain's registrar is an `R`.
        let mut pool = unsafe { Pool::new(stock.clone()) };
        stock.account.claim_reserve(self.reserve)?;
        Current::refresh();
        for (class, count) in self.counts(&stock)? {
            stock.add_preallocated(class, count)?;
        }
        // As a tenant any earlier, the pool could give up one preallocated class for the next.
        device.budget.add_tenant(Order::Last, Arc::downgrade(&stock) as _);
        pool.label = self.naming.into_label("pool", move || PoolStats::figures_of(&stock));
        Ok(pool)
    }
}

impl<R: Registrar> fmt::Debug for PoolBuilder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("PoolBuilder");
        builder.field("naming", &self.naming);
        builder.field("settings", &self.settings).field("classes", &self.classes);
        builder.field("preallocate", &self.preallocate).field("reserve", &self.reserve).finish()
    }
}
