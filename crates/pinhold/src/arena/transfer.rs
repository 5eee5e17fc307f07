//! Getting blocks: new ones, and those that a handle names.

use std::time::Duration;

use super::block::Block;
use super::format::{Class, Kind, LINE, MAX_ALIGN, PAGE};
use super::handle::Handle;
use super::heap::{Shape, Spot};
use super::keys::Purpose;
use super::opened::Arena;
use super::process::outlast_fork;
use super::room::Home;
use super::shared::{Patience, damaged};
use super::view::View;
use crate::sys::clock::now_ms;
use crate::{ByteSize, Error, ErrorKind, Result};

/// A block to allocate, with more to say than its length. [`Arena::request`] starts one.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is allocated until `alloc`"]
pub struct Request<'a> {
    arena: &'a Arena,
    len: usize,
    align: usize,
    client_id: Option<u64>,
}

impl Request<'_> {
    /// Aligns the block, in every process, to a power of two of at most 2 MiB.
    pub fn align(self, bytes: usize) -> Self {
        Self { align: bytes, ..self }
    }

    /// Takes the block from the sub-pool of that client id while it has room, as a server does on
    /// a client's behalf. See [`ArenaBuilder::client_id`](super::ArenaBuilder::client_id).
    pub fn client_id(self, id: u64) -> Self {
        Self { client_id: Some(id), ..self }
    }

    /// Allocates it, as [`Arena::alloc`] does.
    pub fn alloc(self) -> Result<Block> {
        let Self { arena, len, align, client_id } = self;
        if !align.is_power_of_two() || align > MAX_ALIGN {
            return Err(Error::invalid(format!(
                "cannot align a block to {align} bytes: give a power of two of at most {}.",
                ByteSize(MAX_ALIGN)
            )));
        }
        let shape = arena.shape(len, align)?;
        let home = client_id.map(|id| Home::of_client(arena.geometry(), id));
        // Every block of a class is as aligned as its size, up to a page.
        let class = shape.class().filter(|_| home.is_none() && align <= PAGE);
        match class.and_then(|class| arena.take_idle(class, len)) {
            Some(block) => Ok(block),
            None => arena.allocate(shape, home, &Purpose::default()),
        }
    }
}

impl Arena {
    /// Allocates a block of `len` bytes, aligned to 64, with no system call while there is room.
    ///
    /// Before it fails with [`ErrorKind::Exhausted`] it takes back what [`Arena::reclaim`] does,
    /// and evicts values if the arena is set to.
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<Block> {
        match Class::of(len).and_then(|class| self.take_idle(class, len)) {
            Some(block) => Ok(block),
            None => self.alloc_slowly(len),
        }
    }

    /// Starts an allocation of `len` bytes with an alignment, or for another client.
    pub fn request(&self, len: usize) -> Request<'_> {
        Request { arena: self, len, align: LINE, client_id: None }
    }

    #[inline(always)]
    fn take_idle(&self, class: Class, len: usize) -> Option<Block> {
        let thread = self.member().thread()?;
        let offset = thread.pop(class).filter(|&offset| self.geometry().admits(offset, len))?;
        // SAFETY: the block is inside the arena, and the exchange in `pop` made it ours alone.
        Some(unsafe { Block::new(self.member, thread, offset, len, Some(class)) })
    }

    #[inline(never)]
    fn alloc_slowly(&self, len: usize) -> Result<Block> {
        self.allocate(self.shape(len, LINE)?, None, &Purpose::default())
    }

    /// Allocates a block that will be a value or a key.
    #[inline]
    pub(super) fn alloc_for(&self, shape: Shape, purpose: &Purpose<'_>) -> Result<Block> {
        match shape.class().and_then(|class| self.take_idle(class, shape.len)) {
            Some(block) => Ok(block),
            None => self.allocate(shape, None, purpose),
        }
    }

    #[inline]
    pub(super) fn shape(&self, len: usize, align: usize) -> Result<Shape> {
        if len > self.capacity() { Err(self.too_large(len)) } else { Ok(Shape::new(len, align)) }
    }

    #[cold]
    fn too_large(&self, len: usize) -> Error {
        let message = format!(
            "cannot allocate {} ({len} bytes): the whole arena has {} bytes for blocks. Create a \
             larger arena.",
            ByteSize(len),
            self.capacity()
        );
        Error::new(ErrorKind::Exhausted, message)
    }

    /// Allocates from `home`, or else from the calling thread's.
    #[inline]
    pub(super) fn allocate(
        &self,
        shape: Shape,
        home: Option<Home>,
        purpose: &Purpose<'_>,
    ) -> Result<Block> {
        self.member().with_thread(|client, thread| {
            let home = home.map_or_else(|| thread.home(client, shape), Ok)?;
            let offset = client.allocate(shape, &home, purpose)?;
            let class = self.shelf_for(offset, shape.class());
            // SAFETY: the block was just made for this client, inside a sub-pool.
            Ok(unsafe { Block::new(self.member, thread, offset, shape.len, class) })
        })
    }

    /// The shelf for a block of a class. There is none if shelving would keep much of a small arena
    /// idle, or if the block crosses a border, since its tails depend on its recorded length.
    #[inline]
    fn shelf_for(&self, offset: usize, class: Option<Class>) -> Option<Class> {
        let geometry = self.geometry();
        class.filter(|class| {
            class.size() <= geometry.size / 256
                && offset + class.size() <= geometry.span(geometry.sub_pool_at(offset)).end
        })
    }

    /// Takes over an exported block. Of all the processes that try one handle, one succeeds; the
    /// others get [`ErrorKind::StaleHandle`].
    pub fn claim(&self, handle: Handle) -> Result<Block> {
        self.member().with_thread(|client, thread| {
            handle.check(self.geometry())?;
            let take = |spot| {
                let spot = self.named_by(handle, Kind::Exported, spot)?;
                let won =
                    spot.record.change(Kind::Exported.with(handle.ticket().0), client.id.owns());
                if won { Ok(spot) } else { Err(self.stale(handle, Kind::Exported)) }
            };
            let spot = client.with_true_spot(
                handle.offset(),
                |line| thread.protect(client, line),
                take,
            )?;
            let len = length_of(spot)?;
            let class = self.shelf_for(spot.offset, Class::of(spot.capacity));
            // SAFETY: the block is inside the arena, and the exchange made it ours alone.
            Ok(unsafe { Block::new(self.member, thread, spot.offset, len, class) })
        })
    }

    /// Reads a frozen block, which some process still has a view of.
    pub fn view(&self, handle: Handle) -> Result<View> {
        let view = self.member().with_thread(|client, thread| {
            handle.check(self.geometry())?;
            let _locked =
                client.heap(self.geometry().sub_pool_at(handle.offset()), Patience::Full)?;
            let spot = self.named_by(handle, Kind::Frozen, client.segment.spot(handle.offset()))?;
            let (bytes, line) = (spot.offset..spot.offset + length_of(spot)?, spot.frozen_line());
            let (hazard, ticket) = (thread.protect(client, line)?, Some(handle.ticket()));
            self.member().retain(thread);
            // SAFETY: a frozen block is freed only under the lock, and only if it has no hazard.
            Ok(unsafe { View::new(self.member, client.id, hazard, line, bytes, ticket) })
        })?;
        outlast_fork(&self.member().segment).map(|()| view)
    }

    /// Returns `spot` if it is in the state that a handle names. Its record must be a real one.
    fn named_by<'a>(&self, handle: Handle, kind: Kind, spot: Option<Spot<'a>>) -> Result<Spot<'a>> {
        let spot = spot.map(|spot| (spot, spot.record.state()));
        match spot.filter(|(_, state)| state.detail() == handle.ticket().0) {
            Some((spot, state)) if state.kind() == kind => Ok(spot),
            Some((_, state)) if state.kind() == Kind::Frozen => Err(Error::invalid(
                "cannot claim the handle: its block is frozen. Take a view of it instead.",
            )),
            Some((_, state)) if state.kind() == Kind::Exported => Err(Error::invalid(
                "cannot view the handle: its block is exported, not frozen. Claim it instead.",
            )),
            _ => Err(self.stale(handle, kind)),
        }
    }

    #[cold]
    fn stale(&self, handle: Handle, kind: Kind) -> Error {
        let timeout = self.geometry().claim_timeout_ms;
        let message = if kind == Kind::Frozen {
            "cannot view the handle: its block was freed with its last view. Keep one view until \
             the readers have theirs."
                .to_owned()
        } else if handle.ticket().age(now_ms()) < timeout {
            "cannot claim the handle: it was claimed already. A handle works once.".to_owned()
        } else {
            format!(
                "cannot claim the handle: it is older than {:?}, so its block was reclaimed for \
                 space, unless it was claimed already. Claim sooner, or create the arena with a \
                 longer `claim_timeout`.",
                Duration::from_millis(timeout)
            )
        };
        Error::new(ErrorKind::StaleHandle, message)
    }
}

fn length_of(spot: Spot<'_>) -> Result<usize> {
    Some(spot.record.len.get() as usize).filter(|&len| len <= spot.capacity).ok_or_else(damaged)
}
