//! An arena as a map from keys to values.

use std::mem::ManuallyDrop;

use super::block::Block;
use super::keys::{Found, LockedKeys, MAX_KEY_LEN, check_key};
use super::opened::Arena;
use super::process::{ClientThread, outlast_fork};
use super::shared::{Client, Patience};
use super::store::{Terms, after_change};
use super::view::View;
use crate::{Rejected, Result};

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
        self.store_copy(key.as_ref(), value.as_ref(), Terms { replace: true, ..Terms::default() })
            .map(drop)
    }

    /// Stores a copy of `value` unless the key has one, and says whether it did.
    pub fn put_if_absent(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<bool> {
        Ok(!self.contains(key.as_ref())?
            && self.store_copy(key.as_ref(), value.as_ref(), Terms::default())?)
    }

    /// Makes a block of this `Arena` the value of a key, with no copy. Otherwise it is like
    /// [`Arena::put`].
    pub fn publish(&self, key: impl AsRef<[u8]>, block: Block) -> Result<(), Rejected<Block>> {
        self.publish_block(key.as_ref(), block, Terms { replace: true, ..Terms::default() })
            .map(drop)
    }

    /// Publishes a block unless the key has a value, and says whether it did. If not, the block
    /// is freed.
    pub fn publish_if_absent(
        &self,
        key: impl AsRef<[u8]>,
        block: Block,
    ) -> Result<bool, Rejected<Block>> {
        self.publish_block(key.as_ref(), block, Terms::default())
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
        after_change(writer.tidy());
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
