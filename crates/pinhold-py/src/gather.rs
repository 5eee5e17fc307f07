//! The samples of one batch as they are stored, and the copy of their arrays into a batch's.

use std::sync::Mutex;
use std::thread;

use pinhold::View;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::arena::Store;
use crate::error::OrRaise;
use crate::memory::{copying, lock};
use crate::value;

/// Copying less than this takes about as long as starting a thread.
const BYTES_PER_THREAD: usize = 2 << 20;
/// More threads than this find no more memory bandwidth.
const MAX_THREADS: usize = 8;

/// Views of several pickled values.
#[pyclass(frozen, module = "pinhold._native")]
pub struct Rows(Vec<View>);

impl Rows {
    /// The part with this number of each value.
    fn column(&self, part: usize) -> PyResult<Vec<&[u8]>> {
        let parts = self.0.iter().map(|view| value::pickled_part(view, part));
        parts.collect::<Option<_>>().ok_or_else(|| {
            PyValueError::new_err(format!("cannot gather: a value has no pickled part {part}."))
        })
    }
}

#[pymethods]
impl Rows {
    /// The values of all these keys, or `None` if one is missing. That counts as no lookup, since
    /// the caller will then look each key up itself.
    #[staticmethod]
    fn find(arena: &Store, keys: Vec<PyBackedBytes>) -> PyResult<Option<Self>> {
        let arena = arena.arena()?;
        for key in &keys {
            if !arena.contains(key).or_raise()? {
                return Ok(None);
            }
        }
        Ok(arena.get_many(&keys).or_raise()?.into_iter().collect::<Option<_>>().map(Self))
    }

    /// Each value's pickle. Equal neighbours are one object, which Python then hashes only once.
    fn pickles<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let column = self.column(0)?;
        let runs = column.chunk_by(|one, next| one == next);
        Ok(runs.flat_map(|run| std::iter::repeat_n(PyBytes::new(py, run[0]), run.len())).collect())
    }

    /// Fills `target`, which no other thread may be using, with this part of each value in turn.
    fn gather(&self, part: usize, target: &Bound<'_, PyAny>, threads: usize) -> PyResult<()> {
        let (sources, buffer) = (self.column(part)?, PyUntypedBuffer::get(target)?);
        let (len, row_len) = (buffer.len_bytes(), sources.first().map_or(0, |first| first.len()));
        if buffer.readonly()
            || !buffer.is_c_contiguous()
            || row_len == 0
            || row_len.checked_mul(sources.len()) != Some(len)
            || sources.iter().any(|source| source.len() != row_len)
        {
            return Err(PyValueError::new_err("cannot gather: the parts do not fit the target."));
        }
        // SAFETY: the buffer is writable, contiguous and this long, and is held until the copy has
        // ended. The caller has just made it, so nothing else refers to its bytes.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.buf_ptr().cast(), len) };
        let threads = threads.min(len / BYTES_PER_THREAD).min(MAX_THREADS);
        copying(target.py(), len, || copy_rows(&sources, bytes, threads));
        Ok(())
    }
}

/// Each thread takes the next row when it is ready, so one that starts late delays nothing.
fn copy_rows(sources: &[&[u8]], target: &mut [u8], threads: usize) {
    let rows = Mutex::new(target.chunks_exact_mut(sources[0].len()).zip(sources));
    let next = || lock(&rows).next();
    let work = || std::iter::from_fn(next).for_each(|(row, source)| row.copy_from_slice(source));
    thread::scope(|scope| {
        for _ in 1..threads {
            // The other threads do the share of one that cannot be started.
            _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}
