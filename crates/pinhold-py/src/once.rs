//! `Arena.get_or_put`, which waits without the GIL and makes its value with it.

use pinhold::arena::Waited;
use pinhold::{Arena, View};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::value::Draft;
use crate::{foreign, reading};

pub fn get_or_put(arena: &Arena, key: &[u8], make: &Bound<'_, PyAny>) -> PyResult<View> {
    if !make.is_callable() {
        return Err(PyTypeError::new_err(
            "cannot call `make`: give a function of no arguments. For a value, use setdefault.",
        ));
    }
    if let Some(view) = reading::get(make.py(), arena, key)? {
        return Ok(view);
    }
    let (py, mut vacancy) = (make.py(), arena.vacancy(key).or_raise()?);
    loop {
        match py.detach(|| vacancy.wait()).or_raise()? {
            Waited::Found(view) => return Ok(view),
            Waited::NotYet => py.check_signals()?,
            Waited::Make => break,
        }
    }
    let draft = Draft::new(&foreign::call(make, ())?)?;
    py.detach(|| draft.fill(arena, vacancy)).or_raise()
}
