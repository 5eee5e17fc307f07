//! A few words that all processes of a job read and write, in a frozen block.
//!
//! The arena frees the block with its last view, however the processes end. So whoever fails to
//! join a board knows that its job is over.

use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
// Relaxed: each word is a count or a flag of its own, and publishes no other memory.
use std::sync::atomic::Ordering::Relaxed;

use pinhold::{Arena, ErrorKind, Handle, View};
use pyo3::prelude::*;

use crate::arena::Store;
use crate::error::{OrRaise, exception};
use crate::memory::lock;

const WORDS: usize = 32;
type Words = [AtomicU64; WORDS];

/// `Board()` is one for this process alone. A word's number is taken modulo the count of words.
#[pyclass(frozen, module = "pinhold._native")]
#[derive(Default)]
pub struct Board {
    shared: Mutex<Option<Shared>>,
    own: Words,
}

/// The view only keeps the block. It is never read, since its bytes change.
struct Shared {
    view: View,
    words: NonNull<Words>,
}

// SAFETY: the words are atomic, and the view may be sent.
unsafe impl Send for Shared {}

impl Board {
    /// The block of a job of the first release is empty. Joining one gives a private board.
    fn over(arena: &Arena, view: View, len: usize) -> Self {
        let start = arena.address_of(view.offset()).filter(|_| len == size_of::<Words>());
        let shared = start.map(|start| Shared { view, words: start.cast() });
        Self { shared: Mutex::new(shared), own: Words::default() }
    }

    fn word<T>(&self, number: usize, work: impl FnOnce(&AtomicU64) -> T) -> T {
        let shared = lock(&self.shared);
        // SAFETY: the view keeps the block and its mapping. The block is as long as the words,
        // starts on a multiple of 64, and is only used atomically.
        let words = shared.as_ref().map_or(&self.own, |shared| unsafe { shared.words.as_ref() });
        work(&words[number % WORDS])
    }
}

#[pymethods]
impl Board {
    #[classattr]
    const WORDS: usize = WORDS;

    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// A new board of zeroes in the arena.
    #[staticmethod]
    fn create(py: Python<'_>, arena: &Store) -> PyResult<Self> {
        let arena = arena.arena()?;
        let view: pinhold::Result<_> = py.detach(|| {
            let mut block = arena.alloc(size_of::<Words>())?;
            block.fill(0);
            Ok(block.freeze()?)
        });
        Ok(Self::over(&arena, view.or_raise()?, size_of::<Words>()))
    }

    /// The board that has this handle, if any process still has it.
    #[staticmethod]
    fn join(py: Python<'_>, arena: &Store, handle: [u8; 16]) -> PyResult<Option<Self>> {
        let arena = arena.arena()?;
        match py.detach(|| arena.view(Handle::from_bytes(handle))) {
            Ok(view) => {
                let len = view.len();
                Ok(Some(Self::over(&arena, view, len)))
            }
            Err(error) => match error.kind() {
                ErrorKind::StaleHandle | ErrorKind::InvalidInput => Ok(None),
                _ => Err(exception(&error)),
            },
        }
    }

    /// What `join` takes. A private board has none.
    #[getter]
    fn handle(&self) -> Option<[u8; 16]> {
        lock(&self.shared).as_ref()?.view.handle().map(Handle::to_bytes)
    }

    /// Makes the board private.
    fn leave(&self) {
        let shared = lock(&self.shared).take();
        drop(shared);
    }

    fn __getitem__(&self, number: usize) -> u64 {
        self.word(number, |word| word.load(Relaxed))
    }

    fn __setitem__(&self, number: usize, value: u64) {
        self.word(number, |word| word.store(value, Relaxed));
    }

    /// Adds to a word, and returns the sum.
    fn add(&self, number: usize, amount: u64) -> u64 {
        self.word(number, |word| word.fetch_add(amount, Relaxed).wrapping_add(amount))
    }
}
