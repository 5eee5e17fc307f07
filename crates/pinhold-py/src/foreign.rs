//! Calls that run other people's code, which may give up the GIL.
//!
//! Before Python 3.14, a daemon thread that wants the GIL back while the interpreter ends is made
//! to call `pthread_exit`. That unwinds its stack, and aborts the process if it meets PyO3's frames.
//! So the thread is parked here instead, as later Pythons do themselves. PyO3 does the same at the
//! end of `detach`, but not in its calls and conversions: use these for a caller's objects.

use std::mem::{self, transmute};
use std::path::{Path, PathBuf};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

type Object<'py> = Bound<'py, PyAny>;

type Unary<T> = unsafe extern "C" fn(*mut PyObject) -> T;
type UnwindingUnary<T> = unsafe extern "C-unwind" fn(*mut PyObject) -> T;
type Binary = unsafe extern "C" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;
type UnwindingBinary = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;

struct Park;

impl Drop for Park {
    fn drop(&mut self) {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(3600));
        }
    }
}

/// Runs `call` on `function`, and never returns if that unwinds.
fn parking<F: Copy, T>(function: F, call: impl FnOnce(F) -> T) -> T {
    // SAFETY: the read is of a local. Being volatile, it keeps the optimiser from finding PyO3's
    // declaration of the function, which says that it never unwinds.
    let function = unsafe { (&raw const function).read_volatile() };
    let guard = Park;
    let result = call(function);
    mem::forget(guard);
    result
}

/// # Safety
///
/// `function` takes any object, and needs only the GIL.
unsafe fn convert<T>(function: Unary<T>, value: &Object<'_>) -> T {
    // SAFETY: the two kinds of function are called alike. The caller guarantees that the function
    // takes any object.
    unsafe {
        parking(transmute::<Unary<T>, UnwindingUnary<T>>(function), |call| call(value.as_ptr()))
    }
}

/// `callable(*arguments)`.
pub fn call<'py>(
    callable: &Object<'py>,
    arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>>,
) -> PyResult<Object<'py>> {
    let arguments = arguments.into_pyobject(callable.py()).map_err(Into::into)?;
    // SAFETY: the two kinds of function are called alike. This function takes any object and a
    // tuple, and returns a new reference, or null with an exception.
    unsafe {
        let function = transmute::<Binary, UnwindingBinary>(ffi::PyObject_CallObject);
        let result = parking(function, |call| call(callable.as_ptr(), arguments.as_ptr()));
        Bound::from_owned_ptr_or_err(callable.py(), result)
    }
}

/// Whether the value's type has `__index__`.
pub fn has_index(value: &Object<'_>) -> bool {
    // SAFETY: the call only looks at the type of a live object.
    unsafe { ffi::PyIndex_Check(value.as_ptr()) != 0 }
}

/// `operator.index(value)`, which is a plain `int`.
pub fn index<'py>(value: &Object<'py>) -> PyResult<Object<'py>> {
    // SAFETY: the call takes any object, and returns a new reference, or null with an exception.
    unsafe { Bound::from_owned_ptr_or_err(value.py(), convert(ffi::PyNumber_Index, value)) }
}

pub fn float(value: &Object<'_>) -> PyResult<f64> {
    // SAFETY: the call takes any object.
    let number = unsafe { convert(ffi::PyFloat_AsDouble, value) };
    PyErr::take(value.py()).map_or(Ok(number), Err)
}

pub fn path(value: &Object<'_>) -> PyResult<PathBuf> {
    // SAFETY: the call takes any object, and returns a new reference, or null with an exception.
    unsafe { Bound::from_owned_ptr_or_err(value.py(), convert(ffi::PyOS_FSPath, value)) }?.extract()
}

/// A `pathlib.Path`, whose constructor is written in Python.
pub fn new_path<'py>(py: Python<'py>, path: &Path) -> PyResult<Object<'py>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    call(CLASS.import(py, "pathlib", "Path")?, (path.as_os_str(),))
}
