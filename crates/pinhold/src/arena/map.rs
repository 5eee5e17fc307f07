//! An arena as a map from keys to values.

use std::mem::ManuallyDrop;

use super::block::Block;
use super::format::{LINE, PAGE};
use super::keys::{Entry, Found, Insertion, LockedKeys, MAX_KEY_LEN, check_key};
use super::opened::Arena;
use super::process::{ClientThread, outlast_fork};
use super::room::Home;
use super::shared::{Client, Patience};
use super::view::View;
use crate::runtime::callback::say;
use crate::{Error, Rejected, Result};

/// Up to this length a value's block is made with room for its key. Beyond it, that room could
/// cost far more than a block for the key alone.
const SMALL: usize = 1024;

/// What is shown a new entry once, with no lock held, before the entry can be in the index. A
/// hazard that it takes protects the value from the start. Its error is the put's.
type Preview<'a> = Option<&'a mut dyn FnMut(&Entry<'_>) -> Result<()>>;

impl Arena {
    /// The length of the longest key, in bytes.
    pub const MAX_KEY_LEN: usize = MAX_KEY_LEN;

    /// The value of a key, with no copy, no lock and no system call.
    #[inline]
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<View>> {
        self.get_bytes(key.as_ref())
    }

    fn get_bytes(&self, key: &[u8]) -> Result<Option<View>> {
        check_key(key)?;
        self.member().with_thread(|client, thread| {
            let found = client.find(key, |line| thread.protect(client, line))?;
            thread.count_lookup(client, found.is_some());
            found.map(|found| self.view_of(client, thread, found)).transpose()
        })
    }

    /// Turns the hazard on an entry into a view of its value, which is a use of the entry.
    #[inline(always)]
    pub(super) fn view_of(
        &self,
        client: Client<'_>,
        thread: &ClientThread,
        (entry, trial): Found<'_>,
    ) -> Result<View> {
        outlast_fork(client.segment)?;
        // The clock moves only while values are stored, so readers alone write nothing here.
        let now = client.header().reader.clock.get();
        if self.evicts() && entry.trailer.used.get() != now {
            entry.trailer.used.set(now);
        }
        self.member().retain(thread);
        let hazard = ManuallyDrop::new(trial).0;
        // SAFETY: the entry was in the index after the hazard was set, and its value is checked.
        Ok(unsafe { View::new(self.member, client.id, hazard, entry.line, entry.value, None) })
    }

    /// Whether a key has a value. It counts as neither a hit, a miss nor a use.
    pub fn contains(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        let key = key.as_ref();
        check_key(key)?;
        self.member().with_thread(|client, thread| {
            Ok(client.find(key, |line| thread.protect(client, line))?.is_some())
        })
    }

    /// Stores a copy of `value`, which appears whole or not at all. Views of an earlier value
    /// keep that, and so there must be room for both.
    ///
    /// In a full arena it evicts, or fails with [`Exhausted`](crate::ErrorKind::Exhausted) and
    /// changes nothing, as [`WhenFull`](super::WhenFull) says.
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.store(key.as_ref(), value.as_ref(), true, None).map(drop)
    }

    /// Stores a copy of `value` unless the key has one, and says whether it did.
    pub fn put_if_absent(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<bool> {
        Ok(!self.contains(key.as_ref())?
            && self.store(key.as_ref(), value.as_ref(), false, None)?)
    }

    /// Makes a block of this `Arena` the value of a key, with no copy. Otherwise it is like
    /// [`Arena::put`].
    pub fn publish(&self, key: impl AsRef<[u8]>, block: Block) -> Result<(), Rejected<Block>> {
        self.publish_block(key.as_ref(), block, true, None).map(drop)
    }

    /// Publishes a block unless the key has a value, and says whether it did. If not, the block
    /// is freed.
    pub fn publish_if_absent(
        &self,
        key: impl AsRef<[u8]>,
        block: Block,
    ) -> Result<bool, Rejected<Block>> {
        self.publish_block(key.as_ref(), block, false, None)
    }

    pub(super) fn store(
        &self,
        key: &[u8],
        value: &[u8],
        replace: bool,
        preview: Preview<'_>,
    ) -> Result<bool> {
        check_key(key)?;
        let together = Entry::block_len(value.len(), key.len());
        let mut block = self.alloc(if together <= SMALL { together } else { value.len() })?;
        block[..value.len()].copy_from_slice(value);
        let is_stored = self.enter(key, &block, value.len(), replace, preview)?;
        if is_stored {
            block.disown();
        }
        Ok(is_stored)
    }

    pub(super) fn publish_block(
        &self,
        key: &[u8],
        block: Block,
        replace: bool,
        preview: Preview<'_>,
    ) -> Result<bool, Rejected<Block>> {
        match check_key(key).and_then(|()| self.enter(key, &block, block.len(), replace, preview)) {
            Ok(true) => {
                block.disown();
                Ok(true)
            }
            Ok(false) => Ok(false),
            Err(error) => Err(Rejected::new(error, block)),
        }
    }

    /// Makes the first `len` bytes of a block a key's value. After `Ok(true)` the block is the
    /// arena's.
    fn enter(
        &self,
        key: &[u8],
        block: &Block,
        len: usize,
        replace: bool,
        preview: Preview<'_>,
    ) -> Result<bool> {
        if !std::ptr::eq(block.member(), self.member()) {
            return Err(Error::invalid(
                "cannot publish the block: it came from another arena, or from another opening of \
                 this one. Allocate it here, or export it and claim it here.",
            ));
        }
        let (client, spot) = block.owned()?;
        let together = Entry::block_len(len, key.len());
        let apart = (together > spot.capacity).then(|| self.alloc(Entry::block_len(0, key.len())));
        let apart = apart.transpose()?;
        let end = apart.as_ref().map_or(spot.offset + together, |own| own.offset() + own.len());
        let value = spot.offset..spot.offset + len;
        // SAFETY: the entry goes into spare room of `block`, or into a block of its own.
        let entry = unsafe { Entry::write(client.segment, end, key, value, apart.is_some()) }?;
        preview.map(|preview| preview(&entry)).transpose()?;

        let mut page: Option<Block> = None;
        loop {
            let writer = client.lock_keys(Patience::Full)?;
            match (writer.insert(&entry, replace)?, page.take()) {
                (Insertion::Done, _) => {
                    apart.into_iter().for_each(Block::disown);
                    tidy(&writer);
                    return Ok(true);
                }
                (Insertion::Present, _) => return Ok(false),
                (Insertion::NeedsPage, Some(page)) => {
                    writer.split(key, page.offset())?;
                    page.disown();
                }
                (Insertion::NeedsPage, None) => {
                    // Finding room may need this lock.
                    drop(writer);
                    page = Some(self.index_page()?);
                }
            }
        }
    }

    /// A page for the index. It comes from the end of the arena, because it cannot be evicted.
    fn index_page(&self) -> Result<Block> {
        let mut shape = self.shape(PAGE, LINE)?;
        shape.from_end = true;
        self.allocate(shape, Some(Home::only(self.geometry().sub_pools - 1)))
    }

    fn lock_keys(&self) -> Result<LockedKeys<'_>> {
        self.member().client()?.lock_keys(Patience::Full)
    }

    /// Removes a key, and says whether it had a value. Views of the value keep it.
    ///
    /// It is not called `remove` because [`Arena::remove`] removes a whole arena.
    pub fn remove_key(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        check_key(key.as_ref())?;
        let writer = self.lock_keys()?;
        let Some((slot, entry)) = writer.lookup(key.as_ref())? else { return Ok(false) };
        writer.unlink(slot, &entry);
        tidy(&writer);
        Ok(true)
    }

    /// Removes every key, a few hundred at a time. Keys that are stored meanwhile may stay.
    pub fn clear(&self) -> Result<()> {
        let mut cursor = Some(0);
        while let Some(at) = cursor {
            let writer = self.lock_keys()?;
            cursor = writer.scan(at, |slot, entry| writer.unlink(slot, &entry))?;
            if cursor.is_some() { writer.tidy() } else { writer.collect_garbage() }?;
        }
        Ok(())
    }

    /// How many keys have a value.
    pub fn key_count(&self) -> Result<usize> {
        let keys = &self.member().segment.header().writer;
        // A writer that died may have left the count one off.
        let _locked = (keys.lock.get() != 0).then(|| self.lock_keys()).transpose()?;
        Ok(keys.entries.get() as usize)
    }

    /// The keys, in no order. Each that is there throughout comes exactly once; those that are
    /// stored or removed meanwhile come once or not at all.
    pub fn keys(&self) -> Keys {
        Keys { arena: self.clone(), cursor: Some(0), ready: Vec::new() }
    }
}

/// Collects after a change. The change has been made, so an error here is only logged.
fn tidy(writer: &LockedKeys<'_>) {
    if let Err(error) = writer.tidy() {
        say!(Error, "cannot free removed values: {error}");
    }
}

/// The iterator of [`Arena::keys`]. It holds no lock between steps, and ends after an error.
#[derive(Debug)]
pub struct Keys {
    arena: Arena,
    cursor: Option<u64>,
    ready: Vec<Vec<u8>>,
}

impl Iterator for Keys {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            let (at, mut keys) = (self.cursor.take()?, Vec::new());
            let scan =
                |writer: LockedKeys<'_>| writer.scan(at, |_, entry| keys.push(entry.key.to_vec()));
            match self.arena.lock_keys().and_then(scan) {
                Ok(cursor) => (self.cursor, self.ready) = (cursor, keys),
                Err(error) => return Some(Err(error)),
            }
        }
        self.ready.pop().map(Ok)
    }
}
