//! An arena as a map from keys to values.

use std::mem::ManuallyDrop;

use super::backing::{Backing, Listing};
use super::block::Block;
use super::keys::{Entry, Found, LockedKeys, MAX_KEY_LEN, check_key};
use super::opened::Arena;
use super::process::{ClientThread, outlast_fork};
use super::shared::{Client, Patience, Trial};
use super::store::{Terms, after_change};
use super::view::View;
use crate::{Rejected, Result};

impl Arena {
    /// The length of the longest key, in bytes.
    pub const MAX_KEY_LEN: usize = MAX_KEY_LEN;

    /// The value of a key, with no copy, no lock and no system call. If only the arena's disk has
    /// the value, this reads it into memory.
    #[inline]
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<View>> {
        self.get_bytes(key.as_ref())
    }

    fn get_bytes(&self, key: &[u8]) -> Result<Option<View>> {
        check_key(key)?;
        self.member().with_thread(|client, thread| {
            let found = client.find(key, |line| thread.protect(client, line))?;
            if let (None, Some(disk)) = (&found, &self.disk) {
                let view = read_one(&**disk, key)?;
                thread.count_lookup(client, view.is_some());
                return Ok(view);
            }
            thread.count_lookup(client, found.is_some());
            found.map(|found| self.view_of(client, thread, found)).transpose()
        })
    }

    /// As [`Arena::get`], but a value that only the disk has is `None`, which counts as no miss. It
    /// serves the Python package, which must not wait for a disk with the GIL, and is not promised.
    #[doc(hidden)]
    pub fn get_from_memory(&self, key: &[u8]) -> Result<Option<View>> {
        check_key(key)?;
        self.member().with_thread(|client, thread| {
            let found = client.segment.find(key, |line| thread.protect(client, line))?;
            let found = found.inspect(|_| thread.count_lookup(client, true));
            found.map(|found| self.view_of(client, thread, found)).transpose()
        })
    }

    /// A lookup in memory alone, which counts as neither a hit nor a miss.
    pub(super) fn find_in_memory(&self, key: &[u8]) -> Result<Option<View>> {
        self.member().with_thread(|client, thread| {
            let found = client.segment.find(key, |line| thread.protect(client, line))?;
            found.map(|found| self.view_of(client, thread, found)).transpose()
        })
    }

    /// Runs `store`, with the terms for it, and returns a view of the value if it was stored in
    /// memory. The hazard comes first, because the value may be evicted or removed at once.
    pub(super) fn store_and_view(
        &self,
        is_current: Option<&dyn Fn() -> bool>,
        store: impl FnOnce(Terms<'_>) -> Result<bool>,
    ) -> Result<Option<View>> {
        let (member, mut held) = (self.member(), None);
        let mut preview = |entry: &Entry<'_>| {
            let hazard = member.with_thread(|client, thread| thread.protect(client, entry.line));
            held = Some((entry.line, Trial(hazard?)));
            Ok(())
        };
        let is_current = is_current.map(|it| it as _);
        let is_stored =
            store(Terms { preview: Some(&mut preview), is_current, ..Terms::default() })?;
        let Some((line, trial)) = held.filter(|_| is_stored) else { return Ok(None) };
        let found = (Entry::at(&member.segment, line)?, trial);
        member.with_thread(|client, thread| self.view_of(client, thread, found)).map(Some)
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
        self.value_len(key).map(|len| len.is_some())
    }

    /// The length of a key's value. It counts as neither a hit, a miss nor a use, and reads no disk.
    pub fn value_len(&self, key: impl AsRef<[u8]>) -> Result<Option<usize>> {
        let key = key.as_ref();
        check_key(key)?;
        if let Some(disk) = &self.disk {
            return disk.value_len(key);
        }
        self.member().with_thread(|client, thread| {
            let found = client.find(key, |line| thread.protect(client, line))?;
            Ok(found.map(|(entry, _)| entry.value.len()))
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
        if let Some(disk) = &self.disk {
            return disk.remove(key.as_ref());
        }
        let writer = self.lock_keys()?;
        let Some((slot, entry)) = writer.lookup(key.as_ref())? else { return Ok(false) };
        writer.unlink(slot, &entry);
        after_change(writer.tidy());
        Ok(true)
    }

    /// Removes every key, a few hundred at a time. Keys that are stored meanwhile may stay.
    pub fn clear(&self) -> Result<()> {
        if let Some(disk) = &self.disk {
            self.keys().try_for_each(|key| disk.remove(&key?).map(drop))?;
            return disk.compact();
        }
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
        if let Some(disk) = &self.disk {
            return disk.key_count();
        }
        let keys = &self.member().segment.header().writer;
        // A writer that died may have left the count one off.
        let _locked = (keys.lock.get() != 0).then(|| self.lock_keys()).transpose()?;
        Ok(keys.entries.get() as usize)
    }

    /// The keys, in no order. Each that is there throughout comes exactly once; those that are
    /// stored or removed meanwhile come once or not at all.
    pub fn keys(&self) -> Keys {
        let listing = self.disk.as_ref().map(|disk| disk.listing());
        Keys { arena: self.clone(), listing, cursor: Some(0), ready: Vec::new() }
    }
}

#[cold]
pub(super) fn read_one(disk: &dyn Backing, key: &[u8]) -> Result<Option<View>> {
    let mut view = [None];
    disk.read(&[key], &mut view).map(|()| view[0].take())
}

/// The iterator of [`Arena::keys`]. It holds no lock between steps, and ends after an error.
#[derive(Debug)]
pub struct Keys {
    arena: Arena,
    /// The walk over the disk's keys, which has a cursor of its own.
    listing: Option<Box<dyn Listing>>,
    cursor: Option<u64>,
    ready: Vec<Vec<u8>>,
}

impl Iterator for Keys {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            let (at, mut keys) = (self.cursor.take()?, Vec::new());
            let next = match &mut self.listing {
                Some(listing) => listing.step(&mut keys).map(|has_more| has_more.then_some(0)),
                None => (self.arena.lock_keys())
                    .and_then(|writer| writer.scan(at, |_, entry| keys.push(entry.key.to_vec()))),
            };
            match next {
                Ok(cursor) => (self.cursor, self.ready) = (cursor, keys),
                Err(error) => return Some(Err(error)),
            }
        }
        self.ready.pop().map(Ok)
    }
}
