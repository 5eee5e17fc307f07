//! `pinhold._native`: what the Python package cannot do in Python, or not fast enough.

// Layers, lowest first.
mod error;
mod foreign;
mod memory;
mod stream;
mod team;

mod array;
mod key;
mod value;

mod block;
mod fill;
mod once;
mod options;

mod arena;

mod board;
mod lease;
mod pin;
mod prefetch;
mod reading;
mod samples;

mod gather;

use pyo3::prelude::*;

// The GIL is what keeps a fork from finding one of this crate's mutexes locked.
#[pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        arena::{Keys, Store},
        block::Block,
        board::Board,
        gather::{Rows, stack},
        lease::{Lease, Lessor},
        memory::View,
        pin::Pin,
        prefetch::Prefetch,
        samples::{SampleKeys, add_rows, add_sample, address_of, census, get_sample, stamp_of},
    };

    /// Runs the `pinhold` command, and returns its exit code.
    #[pyfunction]
    fn run(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| pinhold_cli::run(arguments))
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::set_up_early(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}

/// PyO3 fills a lazy cell while it holds the cell but not the GIL, so a child that another thread
/// forks just then waits on it for ever. Hence the cells that this crate uses, PyO3's own included,
/// are filled at import, and it has no `intern!`.
fn set_up_early(py: Python<'_>) -> PyResult<()> {
    team::note_import();
    value::encoder(py)?;
    value::unpickler(py)?;
    // A NumPy that is too new is an error only for those who read arrays.
    _ = array::NumPy::get(py);
    foreign::new_path(py, "".as_ref())?;
    let class = py.get_type::<arena::Store>();
    class.fully_qualified_name().and(class.name())?;
    // Notes on errors: PyO3's on a bad argument, and this crate's.
    _ = class.call1((0,));
    pyo3::exceptions::PyKeyError::new_err(()).add_note(py, "")
}
