//! Python's keys as an arena's. The encoding is stored, and docs/python.md describes it.
//!
//! The encoding is one to one: every key in an arena, whoever wrote it, is exactly one Python key.

use std::borrow::Cow;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyString};

use crate::foreign;

const STR: &[u8] = b"py1.str:";
const INT: &[u8] = b"py1.int:";
/// This tag goes before bytes that would otherwise be read as another key.
const BYTES: &[u8] = b"py1.bytes:";

/// File names that are not UTF-8 come as strings with lone surrogates.
const TEXT: (&str, &str) = ("utf-8", "surrogatepass");

pub fn encode<'a>(key: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
    let py = key.py();
    let tagged = if let Ok(text) = key.cast::<PyString>() {
        match text.to_str() {
            Ok(text) => [STR, text.as_bytes()].concat(),
            Err(_) => [STR, foreign::call(&text.getattr("encode")?, TEXT)?.extract()?].concat(),
        }
    } else if let Ok(bytes) = key.cast::<PyBytes>() {
        if !is_tagged(py, bytes.as_bytes()) {
            return Ok(bytes.as_bytes().into());
        }
        [BYTES, bytes.as_bytes()].concat()
    } else if foreign::has_index(key) {
        let number = foreign::index(key)?;
        match number.extract::<i64>() {
            Ok(short) => [INT, short.to_string().as_bytes()].concat(),
            Err(_) => [INT, number.str()?.to_str()?.as_bytes()].concat(),
        }
    } else {
        let kind = key.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "cannot use a key of type {kind}: give a str, bytes or an int."
        )));
    };
    Ok(tagged.into())
}

pub fn decode<'py>(py: Python<'py>, key: &[u8]) -> Bound<'py, PyAny> {
    str_or_int(py, key).unwrap_or_else(|| {
        let inner = key.strip_prefix(BYTES).filter(|inner| is_tagged(py, inner));
        PyBytes::new(py, inner.unwrap_or(key)).into_any()
    })
}

fn is_tagged(py: Python<'_>, mut key: &[u8]) -> bool {
    while let Some(inner) = key.strip_prefix(BYTES) {
        key = inner;
    }
    str_or_int(py, key).is_some()
}

fn str_or_int<'py>(py: Python<'py>, key: &[u8]) -> Option<Bound<'py, PyAny>> {
    if let Some(text) = key.strip_prefix(STR) {
        return PyBytes::new(py, text).call_method1("decode", TEXT).ok();
    }
    let digits = key.strip_prefix(INT)?;
    let number = py.get_type::<PyInt>().call1((digits,)).ok()?;
    // `int` also reads "+7" and "007", which no int is written as.
    (number.str().ok()?.to_str().ok()?.as_bytes() == digits).then_some(number)
}
