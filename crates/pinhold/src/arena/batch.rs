//! Getting the values of many keys in one call.

use std::array;

use super::backing::Backing;
use super::keys::{GROUP_OF_KEYS, check_key};
use super::opened::Arena;
use super::view::View;
use crate::Result;

impl Arena {
    /// The value of each key, in order, as [`Arena::get`] gives it. The lookups wait for memory
    /// together, which makes them faster where the index is larger than the processor's caches.
    /// The values that only the disk has are read together too, and must all fit in memory.
    ///
    /// It is no snapshot: each key is looked up at some moment during the call. Each value that is
    /// found counts against [`max_views`](super::ArenaBuilder::max_views). After an error no view
    /// is kept.
    ///
    /// ```
    /// let arena = pinhold::Arena::anonymous().size(1 << 20).create()?;
    /// arena.put("b", "two")?;
    /// let views = arena.get_many(["a", "b"])?;
    /// assert!(views[0].is_none());
    /// assert_eq!(views[1].as_deref(), Some(&b"two"[..]));
    /// # Ok::<(), pinhold::Error>(())
    /// ```
    pub fn get_many(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Vec<Option<View>>> {
        let mut keys = keys.into_iter().fuse();
        if let Some(disk) = &self.disk {
            let keys = Vec::from_iter(keys);
            return self.get_with_disk(&**disk, &Vec::from_iter(keys.iter().map(AsRef::as_ref)));
        }
        let mut views = Vec::with_capacity(keys.size_hint().0);
        loop {
            // The caller's code runs only here, between groups, so it may do anything.
            let group: [_; GROUP_OF_KEYS] = array::from_fn(|_| keys.next());
            let bytes = group.each_ref().map(|key| key.as_ref().map_or(&[][..], AsRef::as_ref));
            let len = group.iter().flatten().count();
            self.get_group(&bytes[..len], &mut views, true)?;
            if len < GROUP_OF_KEYS {
                return Ok(views);
            }
        }
    }

    fn get_with_disk(&self, disk: &dyn Backing, keys: &[&[u8]]) -> Result<Vec<Option<View>>> {
        let mut views = Vec::with_capacity(keys.len());
        keys.chunks(GROUP_OF_KEYS).try_for_each(|keys| self.get_group(keys, &mut views, false))?;
        if views.iter().any(Option::is_none) {
            disk.read(keys, &mut views)?;
        }
        self.member().with_thread(|client, thread| {
            views.iter().for_each(|view| thread.count_lookup(client, view.is_some()));
            Ok(views)
        })
    }

    #[inline]
    fn get_group(&self, keys: &[&[u8]], views: &mut Vec<Option<View>>, counts: bool) -> Result<()> {
        keys.iter().try_for_each(|key| check_key(key))?;
        self.member().with_thread(|client, thread| {
            let protect = |line| thread.protect(client, line);
            client.segment.find_group(keys, protect, |found| {
                counts.then(|| thread.count_lookup(client, found.is_some()));
                views.push(found.map(|found| self.view_of(client, thread, found)).transpose()?);
                Ok(())
            })
        })
    }
}
