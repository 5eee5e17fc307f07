//! What `CachedDataset` asks of an arena beyond its mapping.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyList};

use crate::arena::Store;
use crate::error::OrRaise;
use crate::memory::{Borrowed, View};
use crate::prefetch::Prefetch;
use crate::value::{self, Draft};
use crate::{fill, reading};

/// A stamp follows the end of a sample's pickle. `_stamp.py` says what is in it.
const STAMP_LEN: usize = 25;
/// No pickle ends with this byte.
const STAMP_END: u8 = b'!';

/// The keys of a batch's samples: a prefix, and each index in decimal.
#[pyclass(frozen, module = "pinhold._native")]
pub struct SampleKeys {
    prefix: Vec<u8>,
    text: Vec<u8>,
    bounds: Vec<usize>,
}

impl SampleKeys {
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.bounds.windows(2).map(|bounds| &self.text[bounds[0]..bounds[1]])
    }
}

#[pymethods]
impl SampleKeys {
    /// Gives `None` unless each index is a plain `int` of at most 64 bits.
    #[staticmethod]
    fn of(prefix: &[u8], indexes: &Bound<'_, PyList>) -> Option<Self> {
        let mut text = Vec::with_capacity((prefix.len() + 8) * indexes.len());
        let mut bounds = Vec::with_capacity(indexes.len() + 1);
        bounds.push(0);
        for index in indexes {
            let index: i64 = index.cast_exact::<PyInt>().ok()?.extract().ok()?;
            text.extend_from_slice(prefix);
            text.extend_from_slice(itoa::Buffer::new().format(index).as_bytes());
            bounds.push(text.len());
        }
        Some(Self { prefix: prefix.into(), text, bounds })
    }

    fn __len__(&self) -> usize {
        self.bounds.len() - 1
    }

    fn to_list(&self) -> Vec<&[u8]> {
        self.iter().collect()
    }

    /// Whether each key is in the arena, which counts that as no lookup.
    fn are_in(&self, arena: &Store) -> PyResult<Vec<bool>> {
        let arena = arena.arena()?;
        self.iter().map(|key| arena.contains(key).or_raise()).collect()
    }
}

/// Where a contiguous buffer starts. NumPy's own ways to say so take ten times as long.
#[pyfunction]
pub fn address_of(buffer: Borrowed) -> usize {
    buffer.address()
}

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
    prefetch: Option<&Prefetch>,
) -> PyResult<Option<(Bound<'py, PyAny>, Bound<'py, PyBytes>)>> {
    let found = match prefetch.and_then(|prefetch| prefetch.take(key)) {
        None => reading::get(py, &arena.arena()?, key)?,
        found => found,
    };
    let Some(view) = found else { return Ok(None) };
    let stamp = PyBytes::new(py, stamp_of(value::pickled_part(&view, 0).unwrap_or_default()));
    Ok(Some((value::decode(&Bound::new(py, View(view))?, copy)?, stamp)))
}

/// Stores the parts of a pickled sample, unless the key has a value.
#[pyfunction]
pub fn add_sample(py: Python<'_>, arena: &Store, key: &[u8], parts: Vec<Borrowed>) -> PyResult<()> {
    let (arena, drafts) = (arena.arena()?, [Draft::pickled(parts)]);
    let prefix = key.iter().rposition(|&byte| byte == b'/').map_or(key, |last| &key[..=last]);
    py.detach(|| fill::store(&arena, prefix, [key].into_iter().zip(&drafts))).or_raise()
}

/// Stores a batch's samples as `add_sample` does, up to the first that fails. A sample's parts are
/// its pickle, and its row of each column. One pickle alone stands for all.
#[pyfunction]
pub fn add_rows(
    py: Python<'_>,
    arena: &Store,
    keys: &SampleKeys,
    pickles: Vec<Borrowed>,
    columns: Vec<Borrowed>,
) -> PyResult<()> {
    let (arena, count) = (arena.arena()?, keys.__len__());
    let draft = |(at, pickle): (_, &Borrowed)| {
        let rows = columns.iter().map(|column| column.row(at, count));
        Draft::pickled(std::iter::once(pickle.clone()).chain(rows).collect())
    };
    let drafts: Vec<_> = (0..count).zip(pickles.iter().cycle()).map(draft).collect();
    py.detach(|| fill::store(&arena, &keys.prefix, keys.iter().zip(&drafts))).or_raise()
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
