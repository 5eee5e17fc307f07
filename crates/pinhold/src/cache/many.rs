//! Several requests that share one probe of the kernel.

use super::front::Cache;
use super::guards::{Sink, Source};
use crate::witness::Probe;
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
        let (mut sources, mut probe) = (Vec::with_capacity(parts.len()), Probe::default());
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
        let (mut sinks, mut probe) = (Vec::with_capacity(parts.len()), Probe::default());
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
        let mut probe = Probe::default();
        // SAFETY: the caller keeps the same contract, and the probe is made after this call began.
        let get = move |(start, len)| unsafe { self.one_of_many(start, len, access, &mut probe) };
        ranges.into_iter().map(get)
    }

    /// # Safety
    ///
    /// As for [`Cache::get_raw`], and the range has had its pages since before `probe` was made.
    #[inline]
    unsafe fn one_of_many(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
        probe: &mut Probe,
    ) -> Result<Hold<R>> {
        // SAFETY: the caller keeps the same contract, and the region is this domain's.
        unsafe { self.core.get_one_of_many(start, len, access, probe).map(|held| Hold::new(held)) }
    }
}
