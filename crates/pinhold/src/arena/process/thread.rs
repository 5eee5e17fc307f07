//! A thread's record, and the hot paths that go through its lane.
//!
//! A block on a shelf is still its client's, so allocating and dropping it write only the lane.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use super::tally::Tally;
use crate::Result;
use crate::arena::format::{CLASSES, Class, ClientId, Lane, NO_NODE, SHELF_DEPTH, Word};
use crate::arena::heap::{Shape, bin_of, filled_bin};
use crate::arena::room::Home;
use crate::arena::shared::{Client, Patience, Segment, SpareCursor, shelf};
use crate::memory::per_thread::Current;
use crate::memory::placement;

/// For this many allocations after its own sub-pool was short of room, a thread takes the best fit
/// of all that are near, and gives idle blocks back. That fills an arena about 2% further.
const THRIFT: u32 = 1024;

/// One thread of a client. Other threads read only `tally`.
#[repr(C, align(128))]
pub(crate) struct ClientThread {
    /// The blocks and views that this thread made, less those that it dropped.
    pub(super) tally: Tally,
    pub(crate) id: ClientId,
    lane: Option<NonNull<Lane>>,
    /// The start and the length of the sub-pools whose blocks are worth keeping.
    near: Cell<(usize, usize)>,
    /// Whether this record is in the member's table. If not, it is a stand-in for one call.
    pub(super) is_recorded: bool,
    /// Whether the node that the thread runs on decides its sub-pool.
    follows_node: bool,
    depths: [Cell<u8>; CLASSES],
    /// The node's rank when `home` was chosen.
    rank: Cell<usize>,
    home: RefCell<Home>,
    /// A number that spreads threads over the sub-pools of their node.
    turn: usize,
    /// What is left of [`THRIFT`].
    thrift: Cell<u32>,
    next_to_thin: Cell<usize>,
    hazard_cursor: SpareCursor,
    /// The census's count of stocked lanes.
    stockings: NonNull<Word>,
}

impl ClientThread {
    /// Takes a lane for the calling thread. `client_id` is the one that the user gave.
    pub(super) fn new(client: Client<'_>, current: Current, client_id: Option<u64>) -> Self {
        let is_recorded = current.index() != 0;
        let lane = is_recorded.then(|| client.take_lane()).flatten();
        let turn = lane.unwrap_or(client.id.seat() + current.index());
        let thread = Self {
            tally: Tally::default(),
            id: client.id,
            lane: lane.map(|lane| NonNull::from(&client.lanes()[lane])),
            near: Cell::new((0, 0)),
            is_recorded,
            follows_node: client_id.is_none() && placement::nodes().len() > 1,
            depths: [const { Cell::new(0) }; CLASSES],
            rank: Cell::new(0),
            home: RefCell::new(Home::only(0)),
            turn,
            thrift: Cell::new(0),
            next_to_thin: Cell::new(0),
            hazard_cursor: SpareCursor::at(turn * 64),
            stockings: NonNull::from(&client.header().census.stockings),
        };
        thread.settle(client.segment, client_id, current.node_rank());
        thread
    }

    /// Chooses the thread's sub-pool: by the user's `client_id`, or else on the node with `rank`.
    fn settle(&self, segment: &Segment, client_id: Option<u64>, rank: usize) {
        let (geometry, sub_pools) = (&segment.geometry, segment.sub_pools());
        let home = client_id.map(|id| Home::of_client(geometry, id)).unwrap_or_else(|| {
            let node = placement::nodes().get(rank).map_or(NO_NODE, |&node| node.into());
            let is_near = |index: &usize| sub_pools[*index].node.get() == node;
            let near = match (0..sub_pools.len()).find(is_near) {
                Some(start) => {
                    start..start + 1 + (start + 1..sub_pools.len()).take_while(is_near).count()
                }
                None => 0..sub_pools.len(),
            };
            Home { sub_pool: near.start + self.turn % near.len(), near }
        });
        let start = geometry.span(home.near.start).start;
        self.near.set((start, geometry.span(home.near.end - 1).end - start));
        self.rank.set(rank);
        self.home.replace(home);
    }

    /// Where this thread looks for room first. The home follows a thread to another node.
    #[inline]
    pub(crate) fn home(&self, client: Client<'_>, shape: Shape) -> Result<Home> {
        if let Some(rank) = self.follows_node.then(placement::current_rank)
            && rank != self.rank.get()
        {
            self.settle(client.segment, None, rank);
            self.lane().map(|lane| client.clear_shelves(lane, Patience::Brief)).transpose()?;
        }
        let mut home = self.home.borrow().clone();
        if shape.has_own_extent() {
            let best_fit =
                |index: usize| filled_bin(&client.sub_pools()[index], bin_of(shape.run()));
            if best_fit(home.sub_pool).is_none() {
                self.thrift.set(THRIFT);
            }
            if self.thrift.get() > 0 {
                self.spend_thrift(client)?;
                let fits = home.nearest().filter_map(|index| Some((index, best_fit(index)?)));
                let best = fits.min_by_key(|&(_, bin)| bin);
                home.sub_pool = best.map_or(home.sub_pool, |(index, _)| index);
            }
        }
        Ok(home)
    }

    #[inline(always)]
    fn lane(&self) -> Option<&Lane> {
        // SAFETY: the member's mapping outlives its records.
        self.lane.map(|lane| unsafe { lane.as_ref() })
    }

    /// Takes an idle block. Its offset comes from shared memory, and is not checked yet.
    #[inline(always)]
    pub(crate) fn pop(&self, class: Class) -> Option<usize> {
        let depth = &self.depths[class.index()];
        let top = depth.get().checked_sub(1)?;
        let place = &self.lane()?.shelves[class.index()][top as usize % SHELF_DEPTH];
        depth.set(top);
        shelf::take(place)
    }

    /// Keeps a block of this client for later, and says whether there was a place for it.
    #[inline(always)]
    pub(crate) fn push(&self, class: Class, offset: usize) -> bool {
        let (depth, (start, len)) = (&self.depths[class.index()], self.near.get());
        let Some(lane) = self.lane() else { return false };
        match lane.shelves[class.index()].get(depth.get() as usize) {
            // A place above the depth is empty, unless its block is still being seized.
            Some(place) if offset.wrapping_sub(start) < len && shelf::put(place, offset) => {
                depth.set(depth.get() + 1);
                // SAFETY: the member's mapping outlives its records.
                shelf::mark_stocked(lane, unsafe { self.stockings.as_ref() });
                true
            }
            _ => false,
        }
    }

    /// Frees one idle block. A block that is reused again and again never moves, and so keeps the
    /// free space on its two sides from merging.
    #[cold]
    fn spend_thrift(&self, client: Client<'_>) -> Result<()> {
        self.thrift.set(self.thrift.get() - 1);
        let turn = self.next_to_thin.get();
        let classes =
            (turn..CLASSES).chain(0..turn).filter_map(|index| Class::numbered(index as u64));
        let mut idle = classes.filter_map(|class| Some((class, self.pop(class)?)));
        if let Some((class, offset)) = idle.next() {
            self.next_to_thin.set(class.index() + 1);
            client.free(offset, self.id.owns())?;
        }
        Ok(())
    }

    /// Publishes a hazard on a line.
    #[inline(always)]
    pub(crate) fn protect<'a>(&self, client: Client<'a>, line: u64) -> Result<&'a Word> {
        // SAFETY: the lane is in the client's mapping.
        client.protect(line, self.lane.map(|lane| unsafe { lane.as_ref() }), &self.hazard_cursor)
    }

    /// Clears a hazard of this thread's client.
    #[inline(always)]
    pub(crate) fn unprotect(&self, segment: &Segment, hazard: &Word) {
        if let Some(index) = segment.clear_hazard(hazard) {
            self.hazard_cursor.remember(index);
        }
    }

    /// Counts a lookup as a hit or as a miss.
    #[inline(always)]
    pub(crate) fn count_lookup(&self, client: Client<'_>, is_hit: bool) {
        let lookups = self.lane().map_or(&client.header().lookups, |lane| &lane.lookups);
        let counter = if is_hit { &lookups.hits } else { &lookups.misses };
        if self.lane.is_some() { counter.add(1) } else { _ = counter.bump() }
    }
}
