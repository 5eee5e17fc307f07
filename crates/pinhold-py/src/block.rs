//! Writable blocks, which are never given up while Python code can still reach their bytes.
//!
//! A buffer may still be in use after its release. `torch.frombuffer` releases its buffer at once
//! and keeps the object that the buffer names, so each buffer names a [`Loan`] of its own.
//! `numpy.ndarray(buffer=block)` keeps only the block, so there the bytes stay until the block's
//! object dies, and a copy is exported.

use std::ffi::c_int;
use std::ptr;
use std::sync::Mutex;

use pinhold::Arena;
use pyo3::exceptions::{PyBufferError, PyRuntimeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::NumPy;
use crate::error::OrRaise;
use crate::memory::{lend, lock};

/// What `numpy.ndarray` asks a buffer for. Callers that keep their buffer ask for less, or for a
/// format.
const UNKEPT_REQUEST: c_int = ffi::PyBUF_ANY_CONTIGUOUS | ffi::PyBUF_WRITABLE;

/// DLPack's type of device and number of device for main memory.
const DLPACK_CPU: (i32, i32) = (1, 0);

/// Writable bytes in an arena, with the buffer protocol and DLPack. They are freed with this object.
#[pyclass(frozen, module = "pinhold")]
pub struct Block {
    len: usize,
    process: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The block and its arena, or `None` once the block is exported or freed.
    owned: Option<(pinhold::Block, Arena)>,
    loans: usize,
    /// Whether an array may point into the block without a loan.
    has_escaped: bool,
    /// An escaped block after its export or its `free`.
    retired: Option<pinhold::Block>,
}

impl Block {
    pub fn new(block: pinhold::Block, arena: Arena) -> Self {
        let len = block.len();
        let state = State { owned: Some((block, arena)), ..State::default() };
        Self { len, process: std::process::id(), state: Mutex::new(state) }
    }

    fn check_process(&self) -> PyResult<()> {
        if self.process == std::process::id() {
            return Ok(());
        }
        Err(PyRuntimeError::new_err(
            "cannot use the block: it was inherited through fork, and is still the parent's. \
             Export it there and claim it here.",
        ))
    }

    /// Takes the block out, and says whether it has escaped.
    fn take(&self, verb: &str) -> PyResult<Option<(pinhold::Block, Arena, bool)>> {
        let mut state = lock(&self.state);
        if state.loans > 0 {
            return Err(PyBufferError::new_err(format!(
                "cannot {verb} the block: a memoryview, an array or a tensor still points into \
                 it. Delete that first."
            )));
        }
        Ok(state.owned.take().map(|(block, arena)| (block, arena, state.has_escaped)))
    }
}

fn gone() -> PyErr {
    PyValueError::new_err("cannot use the block: it was exported or freed.")
}

#[pymethods]
impl Block {
    /// Gives the block up, and returns the 16 bytes that `Arena.claim` takes in any process.
    fn export(&self, py: Python<'_>) -> PyResult<[u8; 16]> {
        self.check_process()?;
        let (block, arena, has_escaped) = self.take("export")?.ok_or_else(gone)?;
        if !has_escaped {
            return Ok(block.export().to_bytes());
        }
        let exported: pinhold::Result<_> = py.detach(|| {
            let mut copy = arena.alloc(block.len())?;
            copy.copy_from_slice(&block);
            Ok(copy.export().to_bytes())
        });
        match exported {
            Ok(_) => lock(&self.state).retired = Some(block),
            Err(_) => lock(&self.state).owned = Some((block, arena)),
        }
        exported.or_raise()
    }

    /// Frees the block now, unless it was exported or freed before.
    fn free(&self, py: Python<'_>) -> PyResult<()> {
        match self.take("free")? {
            Some((block, _, true)) => lock(&self.state).retired = Some(block),
            unused => py.detach(|| drop(unused)),
        }
        Ok(())
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __repr__(&self) -> String {
        let remark = if lock(&self.state).owned.is_some() { "" } else { ", exported or freed" };
        format!("<pinhold.Block of {} bytes{remark}>", self.len)
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(pyo3::exceptions::PyTypeError::new_err(
            "cannot pickle a block: send block.export(), and pass that to Arena.claim.",
        ))
    }

    /// The bytes as a DLPack tensor of `uint8`. NumPy makes it, of an array that has a loan.
    #[pyo3(signature = (**options))]
    fn __dlpack__<'py>(
        this: &Bound<'py, Self>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = NumPy::get(this.py())?.frombuffer.bind(this.py()).call1((this, "u1"))?;
        array.call_method("__dlpack__", (), options)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        DLPACK_CPU
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        request: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        this.get().check_process()?;
        let bytes = {
            let mut state = lock(&this.get().state);
            let bytes = ptr::from_mut::<[u8]>(&mut state.owned.as_mut().ok_or_else(gone)?.0);
            state.has_escaped |= flags == UNKEPT_REQUEST;
            state.loans += 1;
            bytes
        };
        let loan = Bound::new(this.py(), Loan(this.unbind()))?;
        // SAFETY: the loan keeps the block's object, which keeps the block while it has loans.
        unsafe { lend(&loan, bytes, false, request, flags) }
    }

    /// `numpy.frombuffer` keeps its buffer only if this method exists.
    unsafe fn __releasebuffer__(&self, _request: *mut ffi::Py_buffer) {}
}

/// One use of a block's bytes.
#[pyclass(frozen, module = "pinhold._native")]
struct Loan(Py<Block>);

#[pymethods]
impl Loan {
    /// NumPy asks an array's base whether the array may be made writable.
    unsafe fn __getbuffer__(
        &self,
        py: Python<'_>,
        request: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: the request is passed on unchanged.
        unsafe { Block::__getbuffer__(self.0.bind(py).clone(), request, flags) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.0.get().state).loans -= 1;
    }
}
