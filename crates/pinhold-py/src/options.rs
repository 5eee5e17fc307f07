//! How an arena is opened, and what it reports.

use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use pinhold::arena::{ArenaBuilder, ArenaCounters, ArenaStats, DiskStats, WhenFull};
use pinhold::{Arena, ByteSize};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::error::OrRaise;
use crate::foreign;

/// Opens or creates an arena. The options are those of `Arena`, and its descriptor as `fd`.
pub fn open(
    py: Python<'_>,
    name: Option<String>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Arena> {
    let mut builder = name.map_or_else(Arena::anonymous, Arena::builder);
    let (mut descriptor, mut disk, mut disk_size) = (None, None, None);
    for (option, value) in options.into_iter().flatten() {
        match option.extract()? {
            "fd" => descriptor = Some(value.extract::<RawFd>()?),
            "disk" | "disk_size" if value.is_none() => {}
            "disk" => disk = Some(noted(py, "disk", foreign::path(&value))?),
            "disk_size" => disk_size = Some(noted(py, "disk_size", size(&value))?),
            option => {
                let set = set(builder, option, &value).map_err(|error| in_range(&value, error));
                builder = noted(py, option, set)?;
            }
        }
    }
    match (disk, disk_size) {
        (Some(folder), Some(size)) => builder = builder.disk(folder, size),
        (None, None) => {}
        _ => {
            let message = "cannot take only one of disk= and disk_size=: give both, such as \
                           disk=\"/nvme/train\", disk_size=\"500GiB\". To open an arena, give neither.";
            return Err(PyValueError::new_err(message));
        }
    }
    // SAFETY: the package passes a descriptor that it owns, and closes it afterwards.
    let descriptor = descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) });
    py.detach(|| descriptor.map_or_else(|| builder.open_or_create(), |fd| builder.open_fd(fd)))
        .or_raise()
}

fn noted<T>(py: Python<'_>, option: &str, outcome: PyResult<T>) -> PyResult<T> {
    outcome.inspect_err(|error| _ = error.add_note(py, format!("in {option}=")))
}

fn set(builder: ArenaBuilder, option: &str, value: &Bound<'_, PyAny>) -> PyResult<ArenaBuilder> {
    Ok(match option {
        "size" | "folder" | "owner" | "max_clients" | "max_views" if value.is_none() => builder,
        "size" => builder.size(size(value)?),
        "folder" => builder.folder(foreign::path(value)?),
        "owner" => builder.owner(foreign::index(value)?.extract()?),
        "mode" => builder.mode(foreign::index(value)?.extract()?),
        "temporary" => builder.temporary(value.extract()?),
        "max_clients" => builder.max_clients(foreign::index(value)?.extract()?),
        "max_views" => builder.max_views(foreign::index(value)?.extract()?),
        "lock_timeout" => builder.lock_timeout(seconds(value)?),
        "claim_timeout" => builder.claim_timeout(seconds(value)?),
        "when_full" => builder.when_full(match value.extract()? {
            "refuse" => WhenFull::Refuse,
            "evict" => WhenFull::Evict,
            other => {
                let message =
                    format!("when_full cannot be {other:?}: give \"refuse\" or \"evict\".");
                return Err(PyValueError::new_err(message));
            }
        }),
        _ => return Err(PyTypeError::new_err(format!("Arena has no option {option:?}."))),
    })
}

/// A number of bytes, or text such as "8GiB".
pub fn size(value: &Bound<'_, PyAny>) -> PyResult<usize> {
    if let Ok(text) = value.cast::<PyString>() {
        return text.to_str()?.parse().map(ByteSize::bytes).or_raise();
    }
    let bytes: isize = foreign::index(value)?.extract().map_err(|error| in_range(value, error))?;
    usize::try_from(bytes)
        .map_err(|_| PyValueError::new_err(format!("{bytes} is not a size: it is negative.")))
}

/// Makes a number that overflows a bad value like any other.
fn in_range(value: &Bound<'_, PyAny>, error: PyErr) -> PyErr {
    match error.is_instance_of::<PyOverflowError>(value.py()) {
        true => PyValueError::new_err(format!("{value} is out of range.")),
        false => error,
    }
}

fn seconds(value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    let seconds = foreign::float(value)?;
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        PyValueError::new_err(format!("{seconds} is not a number of seconds to wait."))
    })
}

pub fn counts<'py>(py: Python<'py>, counters: &ArenaCounters) -> PyResult<Bound<'py, PyDict>> {
    let counts = PyDict::new(py);
    counts.set_item("keys", counters.keys())?;
    counts.set_item("hits", counters.hits())?;
    counts.set_item("misses", counters.misses())?;
    counts.set_item("evictions", counters.evictions())?;
    Ok(counts)
}

pub fn figures<'py>(py: Python<'py>, stats: &ArenaStats) -> PyResult<Bound<'py, PyDict>> {
    let figures = counts(py, stats.counters())?;
    figures.set_item("free_bytes", stats.free_bytes())?;
    figures.set_item("keyed_bytes", stats.keyed_bytes())?;
    figures.set_item("exported_bytes", stats.exported_bytes())?;
    Ok(figures)
}

pub fn disk_figures<'py>(py: Python<'py>, disk: &DiskStats) -> PyResult<Bound<'py, PyDict>> {
    let figures = PyDict::new(py);
    figures.set_item("size", disk.size())?;
    figures.set_item("capacity", disk.capacity())?;
    figures.set_item("used_bytes", disk.used_bytes())?;
    figures.set_item("live_bytes", disk.live_bytes())?;
    figures.set_item("keys", disk.keys())?;
    figures.set_item("max_keys", disk.max_keys())?;
    figures.set_item("catalog_bytes", disk.catalog_bytes())?;
    figures.set_item("keys_in_memory", disk.keys_in_memory())?;
    figures.set_item("reads", disk.reads())?;
    figures.set_item("written_bytes", disk.written_bytes())?;
    figures.set_item("damaged", disk.damaged())?;
    figures.set_item("uses_io_uring", disk.uses_io_uring())?;
    figures.set_item("uses_direct_io", disk.uses_direct_io())?;
    Ok(figures)
}
