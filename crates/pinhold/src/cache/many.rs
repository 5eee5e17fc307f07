//! Several requests that share one probe of the kernel.

use super::front::Cache;
use super::guards::{Sink, Source};
use super::miss::CacheCore;
use crate::domain::RawHold;
use crate::witness::{Monitor, Probe};
use crate::{Access, Hold, Registrar, Result};

impl<R: Registrar> Cache<R> {
    /// [`Cache::get`] for each part of a scatter list, in order. Watched memory costs one system
    /// call for all parts, not one for each. If a part fails, the others are let go.
    ///
    /// ```
    /// # let domain = pinhold::Domain::builder(pinhold::registrar::Mlock::new()).build()?;
    /// # let cache = pinhold::Cache::builder(&domain).build()?;
    /// let (header, body) = (vec![1; 100], vec![2; 10_000]);
    /// let parts = cache.get_many(&[&header, &body])?;
    /// assert_eq!(parts[1].as_ptr(), body.as_ptr());
    /// # Ok::<(), pinhold::Error>(())
    /// ```
    pub fn get_many<'a>(&self, parts: &[&'a [u8]]) -> Result<Vec<Source<'a, R>>> {
        let (mut sources, mut probe) = (Vec::with_capacity(parts.len()), ListProbe::default());
        for &bytes in parts {
            let (start, len) = (bytes.as_ptr(), bytes.len());
            // SAFETY: every part was borrowed before the probe, and the device may read it.
            let hold = unsafe { self.one_of_many(start, len, Access::LOCAL_READ, &mut probe) }?;
            sources.push(Source { hold, bytes });
        }
        Ok(sources)
    }

    /// [`Cache::get_many`], for parts that the device may also write.
    pub fn get_many_mut<'a>(
        &self,
        parts: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<Vec<Sink<'a, R>>> {
        // An iterator may map memory as it goes, which an earlier probe would not cover.
        let parts = Vec::from_iter(parts);
        let (mut sinks, mut probe) = (Vec::with_capacity(parts.len()), ListProbe::default());
        for bytes in parts {
            let (start, len) = (bytes.as_mut_ptr(), bytes.len());
            // SAFETY: every part was borrowed before the probe, and exclusively.
            let hold = unsafe { self.one_of_many(start, len, Access::LOCAL_WRITE, &mut probe) }?;
            sinks.push(Sink { hold, bytes });
        }
        Ok(sinks)
    }

    /// [`Cache::get_raw`] for each start and length, with one probe as in [`Cache::get_many`]. A
    /// range is looked up when the iterator reaches it, and no list is allocated.
    ///
    /// # Safety
    ///
    /// As for `get_raw`. Every range has its pages already when this is called, and keeps them.
    pub unsafe fn get_many_raw(
        &self,
        ranges: impl IntoIterator<Item = (*const u8, usize)>,
        access: Access,
    ) -> impl Iterator<Item = Result<Hold<R>>> {
        let mut probe = ListProbe::default();
        // SAFETY: the caller keeps the same contract, and the probe is made after this call began.
        let get = move |(start, len)| unsafe { self.one_of_many(start, len, access, &mut probe) };
        ranges.into_iter().map(get)
    }

    /// # Safety
    ///
    /// As for [`Cache::get_raw`], and the range has had its pages since before `probe` was made.
    #[inline(always)]
    unsafe fn one_of_many(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
        probe: &mut ListProbe,
    ) -> Result<Hold<R>> {
        let end = start.addr().checked_add(len).filter(|_| probe.is_swept && !access.is_remote());
        let hit =
            end.and_then(|end| self.core.hit_path.hit_after_sweep(&(start.addr()..end), access));
        let held = match hit {
            Some(held) => held,
            // SAFETY: the caller keeps the same contract.
            None => unsafe { probe.get(&self.core, (start, len), access) }?,
        };
        // SAFETY: the region is this domain's.
        Ok(unsafe { Hold::new(held) })
    }
}

/// What the parts of one list know about watched memory.
#[derive(Default)]
struct ListProbe {
    probe: Probe,
    /// The probe was clear, and the cache has swept all that the log had after it.
    is_swept: bool,
}

impl ListProbe {
    /// # Safety
    ///
    /// As for [`CacheCore::get_with`].
    #[inline(never)]
    unsafe fn get(
        &mut self,
        core: &CacheCore,
        part: (*const u8, usize),
        access: Access,
    ) -> Result<RawHold> {
        // SAFETY: the caller keeps the same contract.
        let held = unsafe { core.get_with(&mut self.probe, part, access) };
        if !self.probe.was_clear() {
            // One unclear answer must not leave all later parts uncached.
            self.probe = Probe::default();
        } else if !self.is_swept {
            let swept = &core.entries.watched_swept;
            self.is_swept = Monitor::running().is_some_and(|it| swept.has_all_of(&it.reports.log));
        }
        held
    }
}
