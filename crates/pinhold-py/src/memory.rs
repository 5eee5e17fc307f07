//! Bytes on their way between Python's buffer protocol and an arena.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::marker::Ungil;
use pyo3::prelude::*;

/// Locks a mutex. Its guard must be gone before Python code can run or the GIL is released.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a copy of `len` bytes, without the GIL if it is long. Getting the GIL back can take
/// milliseconds, which a short copy is not worth.
pub fn copying<T: Ungil>(py: Python<'_>, len: usize, copy: impl FnOnce() -> T + Ungil) -> T {
    if len < 256 << 10 { copy() } else { py.detach(copy) }
}

/// Bytes of a Python object, which can be neither freed nor resized while this lives.
#[derive(Clone)]
pub struct Borrowed {
    buffer: Arc<PyUntypedBuffer>,
    /// It lies inside the buffer.
    range: Range<usize>,
}

impl Borrowed {
    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn address(&self) -> usize {
        self.start().addr()
    }

    fn start(&self) -> *const u8 {
        self.buffer.buf_ptr().cast::<u8>().wrapping_add(self.range.start)
    }

    /// The row with the number `at`, of `count` equal rows.
    pub fn row(&self, at: usize, count: usize) -> Self {
        assert!(at < count);
        let len = self.len() / count;
        let start = self.range.start + at * len;
        Self { buffer: Arc::clone(&self.buffer), range: start..start + len }
    }

    /// Copies the bytes to the start of `target`.
    pub fn copy_to(&self, target: &mut [u8]) {
        let target = &mut target[..self.len()];
        // SAFETY: the source is contiguous, and as long as `target`. It is read through a pointer
        // because another thread may be writing it.
        unsafe { target.as_mut_ptr().copy_from(self.start(), target.len()) };
    }
}

impl FromPyObject<'_, '_> for Borrowed {
    type Error = PyErr;

    fn extract(object: pyo3::Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(&object)?;
        if !buffer.is_c_contiguous() {
            return Err(PyBufferError::new_err("cannot copy a buffer that is not contiguous."));
        }
        Ok(Self { range: 0..buffer.len_bytes(), buffer: Arc::new(buffer) })
    }
}

/// Answers a request for a buffer with `bytes`. The buffer refers to `owner`.
///
/// # Safety
///
/// `request` and `flags` are those of `__getbuffer__`, and `owner` keeps the bytes in place.
pub unsafe fn lend(
    owner: &Bound<'_, PyAny>,
    bytes: *const [u8],
    is_read_only: bool,
    request: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let (start, len) = (bytes.cast_mut().cast(), bytes.len() as isize);
    // SAFETY: the caller guarantees the request, and that `owner` keeps the bytes in place.
    let status = unsafe {
        ffi::PyBuffer_FillInfo(request, owner.as_ptr(), start, len, is_read_only.into(), flags)
    };
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(owner.py())) }
}

/// Read-only bytes in an arena. A view cannot be closed, so whatever refers to it stays valid.
#[pyclass(frozen, module = "pinhold._native")]
pub struct View(pub pinhold::View);

#[pymethods]
impl View {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        request: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: the view lives as long as its object.
        unsafe { lend(&this, &*this.get().0, true, request, flags) }
    }
}
