//! What an arena holds, for people and monitors.

use std::collections::{HashMap, HashSet};

use super::format::{ClientId, Geometry, Kind, Lookups, PAGE, flag};
use super::opened::Arena;
use super::shared::{Patience, hazard_seat};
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
    keys: usize,
    hits: u64,
    misses: u64,
    evictions: u64,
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

    /// How many keys have a value.
    pub fn keys(&self) -> usize {
        self.keys
    }

    /// How many times `get` has found a value, in all processes.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// How many times `get` has found none.
    pub fn misses(&self) -> u64 {
        self.misses
    }

    /// How many values were evicted.
    pub fn evictions(&self) -> u64 {
        self.evictions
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
    /// Counts what the arena holds. It reads every block's record, one sub-pool at a time.
    pub fn stats(&self) -> Result<ArenaStats> {
        let client = self.member().client()?;
        let (geometry, header) = (self.geometry(), client.header());
        // Removed values would otherwise count until a batch of them is due.
        client.lock_keys(Patience::Full)?.collect_garbage()?;
        let lookups = client.used_lanes().iter().map(|lane| &lane.lookups).chain([&header.lookups]);
        let total =
            |count: fn(&Lookups) -> u64| lookups.clone().map(count).fold(0, u64::wrapping_add);
        let mut stats = ArenaStats {
            keys: self.key_count()?,
            hits: total(|lookups| lookups.hits.get()),
            misses: total(|lookups| lookups.misses.get()),
            evictions: header.writer.evictions.get(),
            geometry: *geometry,
            largest_free_run: 0,
            garbage_bytes: 0,
            exported_bytes: 0,
            frozen_bytes: 0,
            keyed_bytes: 0,
            sub_pools: Vec::new(),
            clients: Vec::new(),
        };

        let mut by_seat = HashMap::new();
        for (index, seat) in client.used_seats().iter().enumerate() {
            let id = ClientId(seat.client.get());
            if id.0 != 0 {
                by_seat.insert(index, (id, stats.clients.len()));
                let (is_alive, is_self) = (client.is_alive(id), id == client.id);
                stats.clients.push(ClientStats {
                    pid: seat.pid.get() as u32,
                    is_alive,
                    is_self,
                    blocks: 0,
                    owned_bytes: 0,
                    idle_bytes: 0,
                    views: 0,
                });
            }
        }
        for (_, place) in client.hazards().filter_map(|(_, word)| by_seat.get(&hazard_seat(word))) {
            stats.clients[*place].views += 1;
        }
        let shelves = client.used_lanes().iter().flat_map(|lane| lane.shelves.as_flattened());
        let idle: HashSet<_> = shelves.map(|place| place.get() as usize).collect();

        let mut run = 0;
        for index in 0..geometry.sub_pools {
            let (heap, bytes) = (client.heap(index, Patience::Full)?, geometry.span(index));
            let (node, offset, size) =
                (heap.head.node.get().try_into().ok(), bytes.start, bytes.len());
            let mut sub_pool =
                SubPoolStats { node, offset, size, free_bytes: 0, largest_free_run: 0 };
            for extent in heap.extents() {
                let extent = extent?;
                let is_free = extent.state.kind() == Kind::Free;
                let free = if is_free { extent.pages as usize * PAGE } else { 0 };
                run = if free == 0 { 0 } else { run + free };
                stats.largest_free_run = stats.largest_free_run.max(run);
                sub_pool.largest_free_run = sub_pool.largest_free_run.max(free);
                sub_pool.free_bytes += free;
                for (spot, state) in heap.blocks_in(extent)? {
                    let owner = by_seat.get(&ClientId(state.detail()).seat());
                    let count = match (state.kind(), owner) {
                        (Kind::Exported, _) => &mut stats.exported_bytes,
                        (Kind::Frozen, _) => &mut stats.frozen_bytes,
                        (Kind::Keyed | Kind::Index, _) => &mut stats.keyed_bytes,
                        (_, Some(&(id, place))) if id.owns() == state => {
                            let owner = &mut stats.clients[place];
                            if idle.contains(&spot.offset) {
                                &mut owner.idle_bytes
                            } else {
                                owner.blocks += 1;
                                &mut owner.owned_bytes
                            }
                        }
                        _ => &mut stats.garbage_bytes,
                    };
                    *count = count.saturating_add(spot.capacity);
                }
            }
            stats.sub_pools.push(sub_pool);
        }
        Ok(stats)
    }
}
