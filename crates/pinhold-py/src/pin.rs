//! Shared memory that is pinned for CUDA.

use std::ptr::NonNull;

use pinhold::registrar::Cuda;
use pinhold::{Access, Domain, Registration};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arena::Store;
use crate::error::OrRaise;
use crate::memory::Borrowed;

/// Keeps memory mapped and pinned until it is dropped. In a forked child it does nothing.
#[pyclass(frozen, module = "pinhold._native")]
pub struct Pin {
    /// Its members are dropped in order, so the memory comes last.
    parts: Option<Box<dyn Send + Sync>>,
    /// Why an arena's values are not pinned, though its blocks are.
    #[pyo3(get)]
    shortfall: Option<String>,
}

/// The caller has chosen what to pin, so only `PINHOLD_BUDGET` limits it.
fn domain(gpu: u32, len: usize) -> pinhold::Result<Domain<Cuda>> {
    Domain::builder(Cuda::open(gpu)?).budget(len.saturating_mul(2)).build()
}

#[pymethods]
impl Pin {
    /// Pins both mappings of an arena: that of its blocks, and the read-only one of its values.
    #[staticmethod]
    fn of_arena(py: Python<'_>, arena: &Store, gpu: u32) -> PyResult<Self> {
        let arena = arena.arena()?;
        let pin = || -> pinhold::Result<_> {
            let domain = domain(gpu, arena.size())?;
            let blocks = arena.attach(&domain)?;
            // SAFETY: the attachment keeps the arena mapped, and is dropped after this.
            let values = unsafe {
                domain.register_raw(arena.read_only_base(), arena.size(), Access::LOCAL_READ)
            };
            let shortfall = values.as_ref().err().map(ToString::to_string);
            Ok(Self { parts: Some(Box::new((values.ok(), blocks))), shortfall })
        };
        py.detach(pin).or_raise()
    }

    /// Pins a whole mapping, which cannot be closed meanwhile.
    #[staticmethod]
    fn of_mapping(py: Python<'_>, mapping: Borrowed, gpu: u32) -> PyResult<Self> {
        let (address, len) = (mapping.address(), mapping.len());
        let start = NonNull::new(address as *mut u8).map(NonNull::addr);
        let start = start.ok_or_else(|| PyValueError::new_err("cannot pin an empty mapping."))?;
        let pin = || -> pinhold::Result<Registration<Cuda>> {
            let start = NonNull::without_provenance(start);
            // SAFETY: `mapping` keeps the bytes in place, and is dropped after the registration.
            unsafe { domain(gpu, len)?.register_raw(start, len, Access::LOCAL_READ) }
        };
        Ok(Self { parts: Some(Box::new((py.detach(pin).or_raise()?, mapping))), shortfall: None })
    }
}

/// Deregistering may wait for the GPU, whose work may wait for another Python thread.
impl Drop for Pin {
    fn drop(&mut self) {
        let parts = self.parts.take();
        Python::try_attach(|py| py.detach(|| drop(parts)));
    }
}
