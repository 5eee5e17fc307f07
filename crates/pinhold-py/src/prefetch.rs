//! Reading a batch's samples from a disk together, and ahead of their use.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::{process, thread};

use pinhold::{Arena, View};
use pyo3::prelude::*;

use crate::arena::Store;
use crate::memory::lock;
use crate::reading::affordable;

type Views = HashMap<Vec<u8>, View>;

/// The samples of one batch, which are read together before each is asked for. A sample that cannot
/// be read is left out, and its own lookup then raises the error.
#[pyclass(frozen, module = "pinhold._native")]
pub struct Prefetch {
    /// The thread that is reading them, and its process.
    pending: Mutex<Option<(Receiver<Views>, u32)>>,
    views: Mutex<Views>,
}

fn read(arena: &Arena, mut keys: Vec<Vec<u8>>) -> Views {
    // A missing sample is looked up again, and must count as one miss.
    keys.retain(|key| arena.contains(key).unwrap_or(false));
    keys.truncate(affordable(arena, &keys));
    let views = arena.get_many(&keys).unwrap_or_default();
    keys.into_iter().zip(views).filter_map(|(key, view)| Some((key, view?))).collect()
}

impl Prefetch {
    pub fn take(&self, key: &[u8]) -> Option<View> {
        lock(&self.views).remove(key)
    }
}

#[pymethods]
impl Prefetch {
    /// Reads the samples now or, `ahead`, on a thread of their own.
    #[new]
    fn new(py: Python<'_>, arena: &Store, keys: Vec<Vec<u8>>, ahead: bool) -> PyResult<Self> {
        let arena = arena.arena()?;
        if !ahead {
            return Ok(Self {
                pending: None.into(),
                views: py.detach(|| read(&arena, keys)).into(),
            });
        }
        let (sender, receiver) = mpsc::channel();
        // Without a thread the channel is closed, and each sample is read when it is asked for.
        let reader = thread::Builder::new().name("pinhold-ahead".into());
        _ = reader.spawn(move || drop(sender.send(read(&arena, keys))));
        Ok(Self { pending: Some((receiver, process::id())).into(), views: Mutex::default() })
    }

    /// Waits until the samples are read. A forked child has no thread to wait for.
    fn wait(&self, py: Python<'_>) {
        let pending = lock(&self.pending).take();
        if let Some((receiver, _)) = pending.filter(|(_, reader)| *reader == process::id()) {
            let views = py.detach(move || receiver.recv()).unwrap_or_default();
            *lock(&self.views) = views;
        }
    }
}
