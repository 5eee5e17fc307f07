//! A thread's record, and the hot paths that go through its lane.
//!
//! A block on a shelf is still its client's, so a hit writes nothing but the lane. Taking one is an
//! exchange, which lets any client seize it with no help from this thread.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::sync::atomic::AtomicIsize;

use super::{Member, registry};
use crate::Result;
use crate::arena::format::cell::Word;
use crate::arena::format::class::{CLASSES, Class};
use crate::arena::format::layout::{LANE_HOLDS, Lane, Lookups, NO_NODE, SHELF_DEPTH};
use crate::arena::format::state::ClientId;
use crate::arena::heap::{Shape, bin_of, filled_bin};
use crate::arena::room::Home;
use crate::arena::shared::Client;
use crate::arena::shared::holds::hold_word;
use crate::arena::shared::lock::Patience;
use crate::memory::per_thread::Current;
use crate::memory::placement;

/// For this many allocations after its own sub-pool was short of room, a thread takes the best fit
/// of all that are near, and gives idle blocks back. That fills an arena about 2% further.
const THRIFT: u32 = 1024;

/// Other threads read only `count`.
#[repr(C, align(128))]
pub(crate) struct Local {
    /// The blocks and views that this thread made, less those that it dropped.
    pub(super) count: AtomicIsize,
    pub(crate) id: ClientId,
    lane: Option<NonNull<Lane>>,
    /// The start and the length of the sub-pools whose blocks are worth keeping.
    near: Cell<(usize, usize)>,
    /// Whether it is in the member's table, and not a stand-in for one call.
    pub(super) is_recorded: bool,
    depths: [Cell<u8>; CLASSES],
    /// The node's rank when `home` was chosen.
    rank: Cell<usize>,
    home: RefCell<Home>,
    /// Spreads threads over the sub-pools of their node.
    turn: usize,
    /// What is left of [`THRIFT`].
    thrift: Cell<u32>,
    next_to_thin: Cell<usize>,
    hold_cursor: Cell<usize>,
}

impl Local {
    #[inline(always)]
    fn lane(&self) -> Option<&Lane> {
        // SAFETY: the member's mapping outlives its records.
        self.lane.map(|lane| unsafe { lane.as_ref() })
    }

    /// Takes the offset of an idle block. It comes from shared memory, and is not checked yet.
    #[inline(always)]
    pub(crate) fn pop(&self, class: Class) -> Option<usize> {
        let depth = &self.depths[class.index()];
        let top = depth.get().checked_sub(1)?;
        let place = &self.lane()?.shelves[class.index()][top as usize % SHELF_DEPTH];
        depth.set(top);
        let word = place.get();
        (word != 0 && word.is_multiple_of(2) && place.replace(word, 0)).then_some(word as usize)
    }

    /// Keeps a block of this client for later, and says whether there was a place for it.
    #[inline(always)]
    pub(crate) fn push(&self, class: Class, offset: usize) -> bool {
        let (depth, (start, len)) = (&self.depths[class.index()], self.near.get());
        let place =
            self.lane().and_then(|lane| lane.shelves[class.index()].get(depth.get() as usize));
        match place {
            // A place that is not empty is being seized. Only this thread fills an empty one.
            Some(place) if offset.wrapping_sub(start) < len && place.get() == 0 => {
                place.set(offset as u64);
                depth.set(depth.get() + 1);
                true
            }
            _ => false,
        }
    }

    /// Frees an idle block. One that is used again and again never moves, and so keeps the free
    /// space on its two sides apart.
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

    /// Takes a hold on a line.
    #[inline(always)]
    pub(crate) fn hold<'a>(&self, client: Client<'a>, line: u64) -> Result<&'a Word> {
        // SAFETY: the lane is in the client's mapping.
        let holds: Option<&'a [Word; LANE_HOLDS]> =
            self.lane.map(|lane| unsafe { &lane.as_ref().holds });
        let take = |hold: &&Word| hold.get() == 0 && hold.replace(0, hold_word(self.id, line));
        match holds.and_then(|holds| holds.iter().find(take)) {
            Some(hold) => Ok(hold),
            None => client.spare_hold(line, &self.hold_cursor),
        }
    }

    /// Counts a lookup in the counter that `which` picks.
    #[inline(always)]
    pub(crate) fn count_lookup(&self, client: Client<'_>, which: impl Fn(&Lookups) -> &Word) {
        match self.lane() {
            Some(lane) => which(&lane.lookups).add(1),
            None => _ = which(&client.header().lookups).bump(),
        }
    }
}

impl Member {
    /// The calling thread's record, if it has one.
    #[inline(always)]
    pub(crate) fn local(&self) -> Option<&Local> {
        // SAFETY: a record lives as long as its member, and only this thread has its index.
        self.locals.get(Current::get()).map(|local| unsafe { local.as_ref() })
    }

    /// Runs `work` as this process's client, with the calling thread's record.
    #[inline(always)]
    pub(crate) fn with_local<'a, T>(
        &'a self,
        work: impl FnOnce(Client<'a>, &Local) -> Result<T>,
    ) -> Result<T> {
        let mut stand_in = None;
        let local = match self.local() {
            Some(local) => local,
            None => self.new_local(&mut stand_in)?,
        };
        work(Client { segment: &self.segment, id: local.id }, local)
    }

    #[cold]
    fn new_local<'a>(&'a self, stand_in: &'a mut Option<Box<Local>>) -> Result<&'a Local> {
        let (client, thread) = (self.client()?, Current::refresh());
        // The index may come with the record of a thread that has ended.
        if let Some(local) = self.local() {
            return Ok(local);
        }
        let is_recorded = thread.index() != 0;
        let lane = is_recorded.then(|| client.take_lane()).flatten();
        let turn = lane.unwrap_or(client.id.seat() + thread.index());
        let local = Box::new(Local {
            count: AtomicIsize::new(0),
            id: client.id,
            lane: lane.map(|lane| NonNull::from(&client.lanes()[lane])),
            near: Cell::new((0, 0)),
            is_recorded,
            depths: [const { Cell::new(0) }; CLASSES],
            rank: Cell::new(0),
            home: RefCell::new(Home::only(0)),
            turn,
            thrift: Cell::new(0),
            next_to_thin: Cell::new(0),
            hold_cursor: Cell::new(turn * 64),
        });
        self.settle(&local, thread.node_rank());
        if !is_recorded {
            return Ok(stand_in.insert(local));
        }
        let local = NonNull::from(Box::leak(local));
        registry().of(self).locals.push(local);
        self.locals.set(thread, local);
        // SAFETY: as in `local`.
        Ok(unsafe { local.as_ref() })
    }

    /// Chooses a thread's sub-pool, for the node that has `rank`.
    fn settle(&self, local: &Local, rank: usize) {
        let (geometry, sub_pools) = (&self.segment.geometry, self.segment.sub_pools());
        let home = self.named.map(|id| self.home_of(id)).unwrap_or_else(|| {
            let node = placement::nodes().get(rank).map_or(NO_NODE, |&node| node.into());
            let is_near = |index: &usize| sub_pools[*index].node.get() == node;
            let near = match (0..sub_pools.len()).find(is_near) {
                Some(start) => {
                    start..start + 1 + (start + 1..sub_pools.len()).take_while(is_near).count()
                }
                None => 0..sub_pools.len(),
            };
            Home { sub_pool: near.start + local.turn % near.len(), near }
        });
        let start = geometry.span(home.near.start).start;
        local.near.set((start, geometry.span(home.near.end - 1).end - start));
        local.rank.set(rank);
        local.home.replace(home);
    }

    /// The home of a client id that the user names.
    pub(crate) fn home_of(&self, id: u64) -> Home {
        Home::only((id % self.segment.geometry.sub_pools as u64) as usize)
    }

    /// Where the calling thread looks first. It follows a thread that has moved to another node.
    #[inline]
    pub(crate) fn home(&self, client: Client<'_>, local: &Local, shape: Shape) -> Result<Home> {
        if let Some(rank) = self.follows_threads.then(placement::current_rank)
            && rank != local.rank.get()
        {
            self.settle(local, rank);
            local.lane().map(|lane| client.clear_shelves(lane, Patience::Brief)).transpose()?;
        }
        let mut home = local.home.borrow().clone();
        if shape.has_own_extent() {
            let best_fit =
                |index: usize| filled_bin(&client.sub_pools()[index], bin_of(shape.run()));
            if best_fit(home.sub_pool).is_none() {
                local.thrift.set(THRIFT);
            }
            if local.thrift.get() > 0 {
                local.spend_thrift(client)?;
                let fits = home.nearest().filter_map(|index| Some((index, best_fit(index)?)));
                let best = fits.min_by_key(|&(_, bin)| bin);
                home.sub_pool = best.map_or(home.sub_pool, |(index, _)| index);
            }
        }
        Ok(home)
    }
}
