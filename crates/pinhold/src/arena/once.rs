//! Making a missing value once, however many threads and processes miss it at the same time.

use super::block::Block;
use super::keys::check_key;
use super::maker::{Maker, wait_unless_circular};
use super::map::read_one;
use super::opened::Arena;
use super::shared::{Pledged, Vigil};
use super::store::Terms;
use super::view::View;
use crate::{Error, Result};

impl Arena {
    /// The value of a key, which `make` makes if there is none. Of all threads and processes that
    /// miss the key at once, one calls `make`, and the others wait for its value.
    ///
    /// They wait for as long as the maker's process runs, with no limit. One of them takes over as
    /// soon as `make` fails or panics, the value cannot be stored or the process dies, and after
    /// two seconds if the process is stopped. An error of `make` reaches only its own caller.
    ///
    /// The value is stored as by [`Arena::put_if_absent`]. So if the key gets a value meanwhile,
    /// that one is returned. `make` may use the arena, also for the same key, and may fork. It must
    /// not wait for another thread that asks for the same key.
    ///
    /// ```
    /// let arena = pinhold::Arena::anonymous().size(1 << 20).create()?;
    /// let decode = || Ok::<_, pinhold::Error>(vec![7; 1000]);
    /// assert_eq!(arena.get_or_put("sample/7", decode)?.len(), 1000);
    /// # Ok::<(), pinhold::Error>(())
    /// ```
    pub fn get_or_put<V: AsRef<[u8]>, E: From<Error>>(
        &self,
        key: impl AsRef<[u8]>,
        make: impl FnOnce() -> Result<V, E>,
    ) -> Result<View, E> {
        self.get_or(key.as_ref(), |vacancy| Ok(vacancy.put(make()?.as_ref())?))
    }

    /// Like [`Arena::get_or_put`], but `make` fills a block of this `Arena`, which becomes the
    /// value with no copy.
    pub fn get_or_publish<E: From<Error>>(
        &self,
        key: impl AsRef<[u8]>,
        make: impl FnOnce() -> Result<Block, E>,
    ) -> Result<View, E> {
        self.get_or(key.as_ref(), |vacancy| Ok(vacancy.publish(make()?)?))
    }

    #[inline]
    fn get_or<E: From<Error>>(
        &self,
        key: &[u8],
        fill: impl FnOnce(Vacancy<'_>) -> Result<View, E>,
    ) -> Result<View, E> {
        match self.get(key) {
            Ok(Some(view)) => Ok(view),
            Ok(None) => self.after_miss(key, fill),
            Err(error) => Err(error.into()),
        }
    }

    #[cold]
    fn after_miss<E: From<Error>>(
        &self,
        key: &[u8],
        fill: impl FnOnce(Vacancy<'_>) -> Result<View, E>,
    ) -> Result<View, E> {
        let mut vacancy = self.vacancy(key)?;
        loop {
            match vacancy.wait()? {
                Waited::Found(view) => return Ok(view),
                Waited::Make => return fill(vacancy),
                Waited::NotYet => {}
            }
        }
    }

    /// The steps of [`Arena::get_or_put`] after its miss, for a caller that must act between them.
    #[doc(hidden)]
    pub fn vacancy<'a>(&'a self, key: &'a [u8]) -> Result<Vacancy<'a>> {
        check_key(key).map(|()| Vacancy { arena: self, key, vigil: None, maker: None })
    }
}

/// A key that had no value.
#[doc(hidden)]
pub struct Vacancy<'a> {
    arena: &'a Arena,
    key: &'a [u8],
    vigil: Option<Vigil<'a>>,
    maker: Option<Maker<'a>>,
}

/// What [`Vacancy::wait`] came to.
#[doc(hidden)]
pub enum Waited {
    Found(View),
    /// The caller is to make the value.
    Make,
    NotYet,
}

impl Vacancy<'_> {
    /// Tries to become the key's maker, or else waits for the maker for at most a quarter second.
    pub fn wait(&mut self) -> Result<Waited> {
        let client = self.arena.member().client()?;
        let mut vigil = self.vigil.take().filter(|vigil| vigil.pledge.stands(client.segment));
        if vigil.is_none() {
            match client.pledge(self.key) {
                Pledged::Own(pledge) => self.maker = Some(Maker::new(self.arena, pledge)),
                Pledged::Foreign(pledge) => vigil = Some(Vigil::new(client.segment, pledge)),
                Pledged::NoRoom => {}
            }
        }
        let waits = vigil.as_mut().is_some_and(|it| wait_unless_circular(client.segment, it));
        self.vigil = vigil.filter(|_| waits);
        // A new maker looks too, since the last one stored its value before it ended its pledge.
        Ok(self.find()?.map_or(if waits { Waited::NotYet } else { Waited::Make }, Waited::Found))
    }

    /// A lookup that counts as neither a hit nor a miss.
    fn find(&self) -> Result<Option<View>> {
        match (self.arena.find_in_memory(self.key)?, &self.arena.disk) {
            (None, Some(disk)) => read_one(&**disk, self.key),
            (found, _) => Ok(found),
        }
    }

    /// Stores a copy of `value` unless the key has one by now, and returns the key's value.
    pub fn put(self, value: &[u8]) -> Result<View> {
        self.fill(|terms| self.arena.store_copy(self.key, value, terms))
    }

    /// The same with no copy, unless the arena has a disk.
    pub fn publish(self, block: Block) -> Result<View> {
        if self.arena.disk.is_some() {
            self.arena.place_of(&block)?;
            return self.put_and_freeze(block);
        }
        let mut block = Some(block);
        self.fill(|terms| {
            let own = block.as_ref().expect("it is kept until it is stored");
            let is_stored = self.arena.enter(self.key, own, own.len(), terms)?;
            Ok(block.take_if(|_| is_stored).map(Block::disown).is_some())
        })
    }

    /// Calls `store`, with the terms for it, until it stores or a value is found.
    fn fill(&self, mut store: impl FnMut(Terms<'_>) -> Result<bool>) -> Result<View> {
        loop {
            // A value that came while this one was made must not cost room for a second.
            if let Some(view) = self.find()? {
                return Ok(view);
            }
            // A value that went to a disk gives no view here, and is found in the next turn.
            if let Some(view) = self.arena.store_and_view(None, &mut store)? {
                return Ok(view);
            }
        }
    }

    /// Writes a block to the disk. The block itself is the view, since there may be no room for two.
    fn put_and_freeze(self, block: Block) -> Result<View> {
        while !self.arena.store_copy(self.key, &block, Terms::default())? {
            if let Some(view) = self.find()? {
                return Ok(view);
            }
        }
        Ok(block.freeze()?)
    }
}
