//! The samples of one batch as they are stored, and the copy of their arrays into a batch's.

use std::sync::Mutex;

use pinhold::View;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arena::Store;
use crate::error::OrRaise;
use crate::memory::{copying, lock};
use crate::prefetch::Prefetch;
use crate::samples::SampleKeys;
use crate::team::Team;
use crate::{reading, stream, value};

/// Copying less than this takes about as long as starting a thread.
const BYTES_PER_THREAD: usize = 2 << 20;
/// More threads than this find no more memory bandwidth.
const MAX_THREADS: usize = 8;
/// A batch this large outgrows a core's own caches, so it is written past them. Its rows must be
/// long enough for that to pay.
const STREAMED_BATCH: usize = 8 << 20;
const STREAMED_ROW: usize = 16 << 10;
/// So many bytes of a row are prefetched, so many rows before it is copied.
const SHORT_ROW: usize = 2048;
const ROWS_AHEAD: usize = 3;
const LINE: usize = 64;
/// A frame's header and a typical pickle take this many bytes.
const HEAD_LEN: usize = 4 * LINE;

type RowCopy = fn(&[u8], &mut [u8]);

/// Views of several pickled values.
#[pyclass(frozen, module = "pinhold._native")]
pub struct Rows(Vec<View>);

impl Rows {
    /// The part with this number of each value.
    fn column(&self, part: usize) -> PyResult<Vec<&[u8]>> {
        value::pickled_parts(self.0.iter().map(|view| &**view), part).ok_or_else(|| {
            PyValueError::new_err(format!("cannot gather: a value has no pickled part {part}."))
        })
    }
}

#[pymethods]
impl Rows {
    /// The samples with these keys, or `None` if one is missing.
    ///
    /// The caller then looks each up itself. So that the arena does not count those twice, this
    /// first checks that all are there, unless that `is_likely`.
    #[staticmethod]
    fn find(
        py: Python<'_>,
        arena: &Store,
        keys: &SampleKeys,
        is_likely: bool,
        fetched: Option<&Prefetch>,
    ) -> PyResult<Option<Self>> {
        let arena = arena.arena()?;
        if !is_likely {
            for key in keys.iter() {
                if !arena.contains(key).or_raise()? {
                    return Ok(None);
                }
            }
        }
        let views: Option<Vec<_>> = match fetched {
            None => reading::get_many(py, &arena, keys.iter())?.into_iter().collect(),
            Some(fetched) => {
                let taken = Vec::from_iter(keys.iter().map(|key| fetched.take(key)));
                let rest = keys.iter().zip(&taken).filter(|(_, view)| view.is_none());
                let mut rest = reading::get_many(py, &arena, rest.map(|(key, _)| key))?.into_iter();
                taken.into_iter().map(|view| view.or_else(|| rest.next()?)).collect()
            }
        };
        let views = views.inspect(|views| views.iter().for_each(|view| prefetch(view, HEAD_LEN)));
        Ok(views.map(Self))
    }

    /// Each value's pickle, or just one if all are equal.
    fn pickles<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let mut column = self.column(0)?;
        if column.is_sorted_by(|one, next| one == next) {
            column.truncate(1);
        }
        Ok(column.into_iter().map(|pickle| PyBytes::new(py, pickle)).collect())
    }

    /// Fills `target`, which no other thread may be using, with this part of each value in turn.
    fn gather(&self, part: usize, target: &Bound<'_, PyAny>, threads: usize) -> PyResult<()> {
        fill(&self.column(part)?, target, threads)
    }
}

/// As `Rows.gather`, from `len` bytes at each address. The caller must keep those readable.
#[pyfunction]
pub fn stack(
    addresses: Vec<usize>,
    len: usize,
    target: &Bound<'_, PyAny>,
    threads: usize,
) -> PyResult<()> {
    // SAFETY: the only caller passes the starts of contiguous arrays of this length, none of them
    // null, which it has just loaded and holds during the call.
    let row = |&address: &usize| unsafe { std::slice::from_raw_parts(address as *const u8, len) };
    fill(&Vec::from_iter(addresses.iter().map(row)), target, threads)
}

fn fill(sources: &[&[u8]], target: &Bound<'_, PyAny>, threads: usize) -> PyResult<()> {
    let buffer = PyUntypedBuffer::get(target)?;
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
    let copy: RowCopy = match len >= STREAMED_BATCH && row_len >= STREAMED_ROW {
        true => stream::copy,
        false => |source, row| row.copy_from_slice(source),
    };
    copying(target.py(), len, || match threads.min(len / BYTES_PER_THREAD).min(MAX_THREADS) {
        0 | 1 => copy_rows(sources, bytes, copy),
        useful => share_rows(sources, bytes, copy, Team { size: threads, useful }),
    });
    Ok(())
}

/// Asks the CPU to fetch the first `len` bytes, and does not wait for them.
fn prefetch(bytes: &[u8], len: usize) {
    for line in bytes[..len.min(bytes.len())].iter().step_by(LINE).map(std::ptr::from_ref) {
        // SAFETY: a prefetch changes nothing, and every x86-64 CPU has the instruction.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(line.cast());
        }
        // SAFETY: a prefetch changes nothing.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly));
        }
    }
}

/// The CPU's own prefetcher learns too late where a short row is.
fn copy_rows(sources: &[&[u8]], target: &mut [u8], copy: RowCopy) {
    for (at, (row, source)) in target.chunks_exact_mut(sources[0].len()).zip(sources).enumerate() {
        if let Some(later) = sources.get(at + ROWS_AHEAD) {
            prefetch(later, SHORT_ROW);
        }
        copy(source, row);
    }
}

/// Each thread takes the next row when it is ready, so one that starts late delays nothing.
fn share_rows(sources: &[&[u8]], target: &mut [u8], copy: RowCopy, team: Team) {
    let rows = Mutex::new(target.chunks_exact_mut(sources[0].len()).zip(sources));
    let next = || lock(&rows).next();
    let work = || std::iter::from_fn(next).for_each(|(row, source)| copy(source, row));
    team.run(&work);
}
