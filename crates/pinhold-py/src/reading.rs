//! Lookups that may have to read an arena's disk, and so release the GIL.

use pinhold::{Arena, View};
use pyo3::prelude::*;

use crate::error::OrRaise;

/// The values that are read at once may take this share of the arena.
const SHARE: usize = 4;

pub fn get(py: Python<'_>, arena: &Arena, key: &[u8]) -> PyResult<Option<View>> {
    if arena.disk_folder().is_none() {
        return arena.get(key).or_raise();
    }
    match arena.get_from_memory(key).or_raise()? {
        None => py.detach(|| arena.get(key)).or_raise(),
        found => Ok(found),
    }
}

pub fn get_many(
    py: Python<'_>,
    arena: &Arena,
    keys: impl Iterator<Item = impl AsRef<[u8]>> + Send,
) -> PyResult<Vec<Option<View>>> {
    match arena.disk_folder() {
        None => arena.get_many(keys).or_raise(),
        Some(_) => py.detach(|| arena.get_many(keys)).or_raise(),
    }
}

/// How many of the first keys may be read from the disk at once. It is at least one.
pub fn affordable(arena: &Arena, keys: &[impl AsRef<[u8]>]) -> usize {
    let mut bytes = 0;
    let fits = |key: &&_| {
        bytes += arena.value_len(key).ok().flatten().unwrap_or(0);
        bytes <= arena.capacity() / SHARE
    };
    keys.iter().take_while(fits).count().max(1).min(keys.len())
}
