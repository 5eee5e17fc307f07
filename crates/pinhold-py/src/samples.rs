//! What `CachedDataset` asks of an arena beyond its mapping.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arena::Store;
use crate::error::OrRaise;
use crate::memory::{Borrowed, View};
use crate::value::{self, Draft};

/// A stamp follows the end of a sample's pickle. `_stamp.py` says what is in it.
const STAMP_LEN: usize = 25;
/// No pickle ends with this byte.
const STAMP_END: u8 = b'!';

/// The stamp at the end of a sample's pickle, or no bytes.
#[pyfunction]
pub fn stamp_of(pickle: &[u8]) -> &[u8] {
    match pickle.last_chunk::<STAMP_LEN>() {
        Some(stamp @ [.., STAMP_END]) => stamp,
        _ => &[],
    }
}

/// A sample and its stamp, if the key has one. `copy` means the same as in `Arena.get`.
#[pyfunction]
pub fn get_sample<'py>(
    py: Python<'py>,
    arena: &Store,
    key: &[u8],
    copy: Option<bool>,
) -> PyResult<Option<(Bound<'py, PyAny>, Bound<'py, PyBytes>)>> {
    let Some(view) = arena.arena()?.get(key).or_raise()? else { return Ok(None) };
    let stamp = PyBytes::new(py, stamp_of(value::pickled_part(&view, 0).unwrap_or_default()));
    Ok(Some((value::decode(&Bound::new(py, View(view))?, copy)?, stamp)))
}

/// Stores the parts of a pickled sample, unless the key has a value.
#[pyfunction]
pub fn add_sample(py: Python<'_>, arena: &Store, key: &[u8], parts: Vec<Borrowed>) -> PyResult<()> {
    let (arena, draft) = (arena.arena()?, Draft::pickled(parts));
    py.detach(|| draft.store(&arena, key, false)).map(drop).or_raise()
}

/// The count of keys and of bytes for each label that follows `prefix`, up to a `/`.
#[pyfunction]
pub fn census(
    py: Python<'_>,
    arena: &Store,
    prefix: &[u8],
    weighs: bool,
) -> PyResult<BTreeMap<Vec<u8>, (usize, usize)>> {
    let arena = arena.arena()?;
    let groups = py.detach(|| pinhold_cli::census(&arena, prefix, weighs)).or_raise()?;
    Ok(groups.into_iter().map(|(label, group)| (label, (group.keys, group.bytes))).collect())
}
