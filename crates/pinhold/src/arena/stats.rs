//! What an arena holds, for people and monitors.

use std::collections::{HashMap, HashSet};

use super::counters::ArenaCounters;
use super::format::{BlockState, ClientId, Geometry, Kind, PAGE, flag};
use super::heap::{Spot, Stride, Walk};
use super::opened::Arena;
use super::shared::{Client, Pace, Patience, Segment, hazard_seat};
use crate::Result;
use crate::snapshot::snapshot;

/// An arena at about one moment. Bytes are those that blocks take, rounding included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArenaStats {
    geometry: Geometry,
    largest_free_run: usize,
    garbage_bytes: usize,
    exported_bytes: usize,
    frozen_bytes: usize,
    keyed_bytes: usize,
    counters: ArenaCounters,
    sub_pools: Vec<SubPoolStats>,
    clients: Vec<ClientStats>,
}

snapshot! {
    /// One sub-pool.
    pub struct SubPoolStats {
        /// The node that it is bound to. It has none if it is interleaved, or `mbind` was refused.
        node: Option<u32>,
        /// Where it starts in the arena.
        offset: usize,
        /// Its length.
        size: usize,
        /// The bytes in free pages.
        free_bytes: usize,
        /// The longest run of free pages, in bytes.
        largest_free_run: usize,
    }
}

snapshot! {
    /// One client.
    pub struct ClientStats {
        /// Its process, in that process's own PID namespace.
        pid: u32,
        /// A dead client is listed until its blocks may be taken back.
        is_alive: bool,
        /// Whether it is the client that asked.
        is_self: bool,
        /// How many blocks it has in use.
        blocks: usize,
        /// The bytes of those blocks.
        owned_bytes: usize,
        /// The bytes of blocks that are idle in its caches.
        idle_bytes: usize,
        /// How many views it has.
        views: usize,
    }
}

impl ArenaStats {
    /// Counts as [`Arena::stats`] does, but writes nothing. What changes meanwhile may be miscounted.
    pub(super) fn without_locks(segment: &Segment, counters: ArenaCounters) -> Self {
        // No client has this id.
        let mut count = Count::begin(Client { segment, id: ClientId(0) }, counters);
        let geometry = &segment.geometry;
        let mut sub_pools = Vec::from_iter((0..geometry.sub_pools).map(|it| count.unwalked(it)));
        for extent in segment.chain_from(segment.payload_pages().start) {
            let blocks = segment.blocks_of(extent).into_iter().flatten();
            blocks.for_each(|(spot, state)| count.block(spot, state));
            // An extent is blank while it is cut or joined.
            let is_free = matches!(extent.state.kind(), Kind::Free | Kind::Blank);
            let sub_pool = &mut sub_pools[geometry.sub_pool_at(extent.first as usize * PAGE)];
            count.free(sub_pool, if is_free { extent.pages } else { 0 });
        }
        Self { sub_pools, ..count.stats }
    }

    /// The bytes in free pages.
    pub fn free_bytes(&self) -> usize {
        self.sub_pools.iter().map(SubPoolStats::free_bytes).sum()
    }

    /// The longest run of free pages, in bytes. It may cross sub-pools.
    pub fn largest_free_run(&self) -> usize {
        self.largest_free_run
    }

    /// The bytes of blocks that are idle in clients' caches.
    pub fn idle_bytes(&self) -> usize {
        self.clients.iter().map(ClientStats::idle_bytes).fold(0, usize::saturating_add)
    }

    /// The bytes of blocks whose owner is gone, which no sweep has freed yet.
    pub fn garbage_bytes(&self) -> usize {
        self.garbage_bytes
    }

    /// The bytes of blocks that are exported and not claimed.
    pub fn exported_bytes(&self) -> usize {
        self.exported_bytes
    }

    /// The bytes of frozen blocks.
    pub fn frozen_bytes(&self) -> usize {
        self.frozen_bytes
    }

    /// The bytes of keys, values and their index, with removed values that are still read.
    pub fn keyed_bytes(&self) -> usize {
        self.keyed_bytes
    }

    /// The running counts, as they were when the call began.
    pub fn counters(&self) -> &ArenaCounters {
        &self.counters
    }

    /// How many keys have a value.
    pub fn keys(&self) -> usize {
        self.counters.keys()
    }

    /// How many times `get` has found a value, in all processes.
    pub fn hits(&self) -> u64 {
        self.counters.hits()
    }

    /// How many times `get` has found none.
    pub fn misses(&self) -> u64 {
        self.counters.misses()
    }

    /// How many values were evicted.
    pub fn evictions(&self) -> u64 {
        self.counters.evictions()
    }

    /// How many clients it takes at once.
    pub fn max_clients(&self) -> usize {
        self.geometry.seats
    }

    /// Whether its pages are spread over nodes.
    pub fn is_interleaved(&self) -> bool {
        self.geometry.has(flag::INTERLEAVED)
    }

    /// Whether it is in huge pages.
    pub fn has_huge_pages(&self) -> bool {
        self.geometry.has(flag::HUGE_PAGES)
    }

    /// Whether its name goes with its last client.
    pub fn is_temporary(&self) -> bool {
        self.geometry.has(flag::TEMPORARY)
    }

    /// The sub-pools, in the order of their offsets.
    pub fn sub_pools(&self) -> &[SubPoolStats] {
        &self.sub_pools
    }

    /// The clients.
    pub fn clients(&self) -> &[ClientStats] {
        &self.clients
    }
}

impl Arena {
    /// Counts what the arena holds. It reads every block's record, and so takes time in proportion
    /// to the blocks; [`Arena::counters`] does not.
    ///
    /// It holds a lock for about a millisecond at a time. The figures are exact if nobody writes
    /// meanwhile. Otherwise each part of the arena is counted as it was at some moment of the call.
    pub fn stats(&self) -> Result<ArenaStats> {
        let client = self.member().client()?;
        let writer = client.lock_keys(Patience::Full)?;
        // Removed values would otherwise count until a batch of them is due.
        writer.collect_garbage()?;
        let counters = self.counters();
        drop(writer);
        let (mut count, mut pace) = (Count::begin(client, counters), Pace::default());
        (0..client.geometry.sub_pools).try_for_each(|index| count.sub_pool(index, &mut pace))?;
        Ok(count.stats)
    }
}

/// The statistics while they are being made.
struct Count<'a> {
    client: Client<'a>,
    stats: ArenaStats,
    /// For each seat that is taken, its client and that client's place in `stats`.
    by_seat: HashMap<usize, (ClientId, usize)>,
    /// The offsets of the blocks on shelves.
    idle: HashSet<usize>,
    /// The free bytes that end where the walk is.
    run: usize,
}

impl<'a> Count<'a> {
    /// Lists the clients, with their views.
    fn begin(client: Client<'a>, counters: ArenaCounters) -> Self {
        let (mut by_seat, mut clients) = (HashMap::new(), Vec::new());
        for (index, seat) in client.used_seats().iter().enumerate() {
            let id = ClientId(seat.client.get());
            if id.0 != 0 {
                by_seat.insert(index, (id, clients.len()));
                clients.push(ClientStats {
                    pid: seat.pid.get() as u32,
                    is_alive: client.is_alive(id),
                    is_self: id == client.id,
                    blocks: 0,
                    owned_bytes: 0,
                    idle_bytes: 0,
                    views: 0,
                });
            }
        }
        for (_, place) in client.hazards().filter_map(|(_, word)| by_seat.get(&hazard_seat(word))) {
            clients[*place].views += 1;
        }
        let shelves = client.used_lanes().iter().flat_map(|lane| lane.shelves.as_flattened());
        let idle = shelves.map(|place| place.get() as usize).filter(|&it| it != 0).collect();
        let stats = ArenaStats {
            geometry: client.geometry,
            largest_free_run: 0,
            garbage_bytes: 0,
            exported_bytes: 0,
            frozen_bytes: 0,
            keyed_bytes: 0,
            counters,
            sub_pools: Vec::new(),
            clients,
        };
        Self { client, stats, by_seat, idle, run: 0 }
    }

    fn unwalked(&self, index: usize) -> SubPoolStats {
        let bytes = self.client.geometry.span(index);
        SubPoolStats {
            node: self.client.sub_pools()[index].node.get().try_into().ok(),
            offset: bytes.start,
            size: bytes.len(),
            free_bytes: 0,
            largest_free_run: 0,
        }
    }

    /// Counts a step of a walk that has passed this many free pages, or something else.
    fn free(&mut self, sub_pool: &mut SubPoolStats, pages: u32) {
        let free = pages as usize * PAGE;
        self.run = if free == 0 { 0 } else { self.run + free };
        self.stats.largest_free_run = self.stats.largest_free_run.max(self.run);
        sub_pool.largest_free_run = sub_pool.largest_free_run.max(free);
        sub_pool.free_bytes += free;
    }

    fn sub_pool(&mut self, index: usize, pace: &mut Pace) -> Result<()> {
        let (client, mut walk, mut sub_pool) = (self.client, Walk::default(), self.unwalked(index));
        let lock = || client.heap(index, Patience::Full);
        pace.run(lock, |heap| {
            let Some(step) = walk.next(heap)? else { return Ok(None) };
            let free_pages = match step {
                Stride::Extent(extent) => {
                    heap.blocks_in(extent)?.for_each(|(spot, state)| self.block(spot, state));
                    if extent.state.kind() == Kind::Free { extent.pages } else { 0 }
                }
                Stride::Passed { free } => free,
            };
            self.free(&mut sub_pool, free_pages);
            Ok(Some(step.records()))
        })?;
        self.stats.sub_pools.push(sub_pool);
        Ok(())
    }

    fn block(&mut self, spot: Spot<'_>, state: BlockState) {
        let (stats, id) = (&mut self.stats, ClientId(state.detail()));
        let count = match state.kind() {
            Kind::Exported => &mut stats.exported_bytes,
            Kind::Frozen => &mut stats.frozen_bytes,
            Kind::Keyed | Kind::Index | Kind::Catalog => &mut stats.keyed_bytes,
            _ => match self.by_seat.get(&id.seat()).filter(|(seated, _)| seated.owns() == state) {
                Some(&(_, place)) if self.idle.contains(&spot.offset) => {
                    &mut stats.clients[place].idle_bytes
                }
                Some(&(_, place)) => {
                    stats.clients[place].blocks += 1;
                    &mut stats.clients[place].owned_bytes
                }
                // The owner has joined since the clients were listed, so its block is no garbage.
                None if self.client.is_seated(id) => return,
                None => &mut stats.garbage_bytes,
            },
        };
        *count = count.saturating_add(spot.capacity);
    }
}
