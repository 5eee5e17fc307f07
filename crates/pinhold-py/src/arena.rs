//! The base class of `pinhold.Arena`.
//!
//! A lookup in memory never waits, and keeps the GIL. Whatever can wait for another process or for
//! a disk releases it.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::Mutex;

use pinhold::{Arena, Handle};
use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::block::Block;
use crate::error::OrRaise;
use crate::memory::{Borrowed, View, lock};
use crate::value::{self, Draft};
use crate::{foreign, key, once, options, reading};

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, mapping, subclass, module = "pinhold._native")]
pub struct Store {
    /// The arena, or `None` once it is closed.
    arena: Mutex<Option<Arena>>,
    /// The arena's name, if it has one.
    #[pyo3(get)]
    name: Option<String>,
    folder: Option<PathBuf>,
    disk: Option<PathBuf>,
    /// The arena's whole size, in bytes.
    #[pyo3(get)]
    size: usize,
    #[pyo3(get, name = "_id")]
    id: u64,
}

impl Store {
    pub fn arena(&self) -> PyResult<Arena> {
        let arena = lock(&self.arena).clone();
        arena.ok_or_else(|| PyValueError::new_err("cannot use the arena: it is closed."))
    }

    /// Runs `work` without the GIL.
    fn detached<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Arena) -> pinhold::Result<T> + Send,
    ) -> PyResult<T> {
        let arena = self.arena()?;
        py.detach(|| work(&arena)).or_raise()
    }

    fn find<'py>(&self, key: &Object<'py>) -> PyResult<Option<Bound<'py, View>>> {
        let found = reading::get(key.py(), &self.arena()?, &key::encode(key)?)?;
        found.map(|view| Bound::new(key.py(), View(view))).transpose()
    }

    fn store(&self, key: &Object<'_>, draft: &Draft, replace: bool) -> PyResult<bool> {
        let encoded = key::encode(key)?;
        self.detached(key.py(), |arena| draft.store(arena, &encoded, replace))
    }

    #[cold]
    fn missing(&self, key: &Object<'_>) -> PyErr {
        let error = PyKeyError::new_err((key.clone().unbind(),));
        if let (Ok(text), Ok(arena)) = (key.extract::<&str>(), self.arena())
            && arena.contains(text).unwrap_or(false)
        {
            _ = error.add_note(key.py(), "The arena has this key as bytes, which is another key.");
        }
        error
    }
}

fn handle(bytes: &Borrowed) -> PyResult<Handle> {
    let mut wire = [0; 16];
    if bytes.len() != wire.len() {
        return Err(PyValueError::new_err(format!(
            "cannot use {} bytes as a handle: give the 16 that Block.export returned.",
            bytes.len()
        )));
    }
    bytes.copy_to(&mut wire);
    Ok(Handle::from_bytes(wire))
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (name = None, **options))]
    fn new(
        py: Python<'_>,
        name: Option<String>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let arena = options::open(py, name, options)?;
        Ok(Self {
            name: arena.name().map(Into::into),
            folder: arena.folder().map(Into::into),
            disk: arena.disk_folder().map(Into::into),
            size: arena.size(),
            id: arena.id(),
            arena: Mutex::new(Some(arena)),
        })
    }

    /// Removes the arena with this name. Processes that have it open go on using it.
    #[staticmethod]
    #[pyo3(signature = (name, *, folder = None))]
    fn remove(py: Python<'_>, name: String, folder: Option<&Object<'_>>) -> PyResult<()> {
        let folder = folder.map(foreign::path).transpose()?;
        let builder = folder.into_iter().fold(Arena::builder(name), |b, folder| b.folder(folder));
        py.detach(|| builder.remove()).or_raise()
    }

    /// The names of the arenas in `PINHOLD_DIR`, or else in `/dev/shm`, in order.
    #[staticmethod]
    fn list(py: Python<'_>) -> PyResult<Vec<String>> {
        py.detach(Arena::list).or_raise()
    }

    /// The folder of the arena's file, if the arena has a name.
    #[getter]
    fn folder<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        self.folder.as_deref().map(|folder| foreign::new_path(py, folder)).transpose()
    }

    /// The folder of the arena's disk, if it has one.
    #[getter]
    fn disk<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        self.disk.as_deref().map(|folder| foreign::new_path(py, folder)).transpose()
    }

    /// Makes all earlier puts and removals, by any process, outlast a power cut. Without a disk
    /// this does nothing.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.detached(py, Arena::flush)
    }

    /// Gives back the disk space of replaced and removed values, before the disk needs it.
    fn compact(&self, py: Python<'_>) -> PyResult<()> {
        self.detached(py, Arena::compact)
    }

    /// The sizes and counts of the arena's disk, or None if it has no disk.
    fn disk_stats<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        self.arena()?.disk_stats().map(|disk| options::disk_figures(py, &disk)).transpose()
    }

    /// Leaves the arena. Arrays and blocks that came from it stay valid.
    fn close(&self, py: Python<'_>) {
        let arena = lock(&self.arena).take();
        py.detach(|| drop(arena));
    }

    fn __getitem__<'py>(&self, key: &Object<'py>) -> PyResult<Object<'py>> {
        value::decode(&self.find(key)?.ok_or_else(|| self.missing(key))?, None)
    }

    /// The value of a key, or `default`.
    ///
    /// Arrays are shared and read-only, and tensors are copies. With `copy=True` both are copies.
    /// With `copy=False` both are shared, and writing to such a tensor kills the process.
    #[pyo3(signature = (key, /, default = None, *, copy = None))]
    fn get<'py>(
        &self,
        key: &Object<'py>,
        default: Option<Object<'py>>,
        copy: Option<bool>,
    ) -> PyResult<Option<Object<'py>>> {
        self.find(key)?.map_or(Ok(default), |view| value::decode(&view, copy).map(Some))
    }

    /// The value of a key, as `get` gives it. If there is none, `make()` makes it.
    ///
    /// Of all threads and processes that miss the key at once, one calls `make`, and the others
    /// wait for as long as its process runs. If it raises, dies or is stopped for two seconds, one
    /// of them takes over.
    #[pyo3(signature = (key, make, /, *, copy = None))]
    fn get_or_put<'py>(
        &self,
        key: &Object<'py>,
        make: &Object<'py>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        let view = once::get_or_put(&self.arena()?, &key::encode(key)?, make)?;
        value::decode(&Bound::new(key.py(), View(view))?, copy)
    }

    fn _get_many<'py>(
        &self,
        keys: &Bound<'py, PyTuple>,
        default: Object<'py>,
        copy: Option<bool>,
    ) -> PyResult<Vec<Object<'py>>> {
        let (arena, keys) = (self.arena()?, Vec::from_iter(keys));
        let mut values = Vec::with_capacity(keys.len());
        // Values that are copied out need their views only briefly, so few are taken at a time. A
        // disk needs more to be kept busy.
        let most = if self.disk.is_some() { 512 } else { 32 };
        while values.len() < keys.len() {
            let next = keys[values.len()..].iter().take(most).map(key::encode);
            let mut encoded = next.collect::<PyResult<Vec<_>>>()?;
            if self.disk.is_some() {
                encoded.truncate(reading::affordable(&arena, &encoded));
            }
            for found in reading::get_many(default.py(), &arena, encoded.iter())? {
                values.push(match found {
                    Some(view) => value::decode(&Bound::new(default.py(), View(view))?, copy)?,
                    None => default.clone(),
                });
            }
        }
        Ok(values)
    }

    /// A value of bytes as a read-only memoryview, with no copy.
    fn view<'py>(&self, key: &Object<'py>) -> PyResult<Object<'py>> {
        value::memory(&self.find(key)?.ok_or_else(|| self.missing(key))?)
    }

    fn __setitem__(&self, key: &Object<'_>, value: &Object<'_>) -> PyResult<()> {
        self.store(key, &Draft::new(value)?, true).map(drop)
    }

    fn __delitem__(&self, key: &Object<'_>) -> PyResult<()> {
        let encoded = key::encode(key)?;
        let was_there = self.detached(key.py(), |arena| arena.remove_key(&encoded))?;
        if was_there { Ok(()) } else { Err(self.missing(key)) }
    }

    fn __contains__(&self, key: &Object<'_>) -> PyResult<bool> {
        self.arena()?.contains(key::encode(key)?).or_raise()
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        self.detached(py, Arena::key_count)
    }

    fn __iter__(&self) -> PyResult<Keys> {
        Ok(Keys { source: self.arena()?.keys(), ready: Vec::new() })
    }

    /// Removes every key.
    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        self.detached(py, Arena::clear)
    }

    /// A writable block of `size` bytes, which holds whatever was there before.
    fn alloc(&self, size: &Object<'_>) -> PyResult<Block> {
        let len = options::size(size)?;
        self.detached(size.py(), |arena| Ok(Block::new(arena.alloc(len)?, arena.clone())))
    }

    /// Takes over the block that `Block.export` gave this handle for. A handle works once.
    fn claim(&self, handle: Borrowed) -> PyResult<Block> {
        let arena = self.arena()?;
        Ok(Block::new(arena.claim(self::handle(&handle)?).or_raise()?, arena))
    }

    /// Counts of keys, lookups and bytes, over all processes.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        options::figures(py, &self.detached(py, Arena::stats)?)
    }

    /// The counts of keys, hits, misses and evictions, with no lock and no walk of the arena.
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        options::counts(py, &self.arena()?.counters())
    }

    fn _add(&self, key: &Object<'_>, value: &Object<'_>) -> PyResult<bool> {
        self.store(key, &Draft::new(value)?, false)
    }

    /// The different runs of `len` bytes that follow `prefix` in keys.
    fn _following(&self, py: Python<'_>, prefix: &[u8], len: usize) -> PyResult<BTreeSet<Vec<u8>>> {
        let run = |key: Vec<u8>| Some(key.strip_prefix(prefix)?.get(..len)?.to_vec());
        self.detached(py, |arena| arena.keys().filter_map(|key| key.map(run).transpose()).collect())
    }

    /// Removes the keys that start with `prefix`, and counts them.
    fn _remove_prefixed(&self, py: Python<'_>, prefix: &[u8]) -> PyResult<usize> {
        self.detached(py, |arena| {
            let remove = |key: Vec<u8>| Ok(key.starts_with(prefix) && arena.remove_key(key)?);
            arena.keys().map(|key| key.and_then(remove).map(usize::from)).sum()
        })
    }

    fn _reclaim(&self, py: Python<'_>) -> PyResult<()> {
        self.detached(py, Arena::reclaim)
    }

    fn _fileno(&self) -> PyResult<RawFd> {
        Ok(self.arena()?.as_fd().as_raw_fd())
    }
}

/// The keys of an arena.
#[pyclass(module = "pinhold._native")]
pub struct Keys {
    source: pinhold::arena::Keys,
    ready: Vec<Vec<u8>>,
}

#[pymethods]
impl Keys {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        if self.ready.is_empty() {
            let some = py.detach(|| self.source.by_ref().take(256).collect::<pinhold::Result<_>>());
            self.ready = some.or_raise()?;
        }
        Ok(self.ready.pop().map(|key| key::decode(py, &key)))
    }
}
