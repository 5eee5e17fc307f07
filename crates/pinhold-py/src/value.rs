//! Python's values as an arena's. The encoding is stored, and docs/python.md describes it.
//!
//! Bytes are stored as they are. Anything else is a frame around the parts that `_values.py` makes.

use std::ops::Range;

use pinhold::Arena;
use pinhold::arena::Vacancy;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyMemoryView, PySlice};

use crate::memory::{Borrowed, View, copying};
use crate::{array, foreign};

const MAGIC: &[u8; 8] = b"\x93pinhold";
const VERSION: u16 = 1;
const HEADER_LEN: usize = 16;
/// Every part but the first starts on a multiple of this.
const ALIGN: usize = 64;

const BYTES: u16 = 0;
const ARRAY: u16 = 1;
const PICKLE: u16 = 2;

/// Up to this length `Arena::put` keeps a value and its key in one block, which is worth a copy.
pub const SMALL: usize = 1024;

pub fn encoder(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static ENCODE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    ENCODE.import(py, "pinhold._values", "encode")
}

pub fn unpickler(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static UNPICKLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    UNPICKLE.import(py, "pinhold._values", "unpickle")
}

/// A value that is ready to be stored.
pub struct Draft {
    header: Vec<u8>,
    parts: Vec<Borrowed>,
}

impl Draft {
    pub fn new(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        match value.cast_exact::<PyBytes>() {
            Ok(bytes) if bytes.as_bytes().starts_with(MAGIC) => {
                Ok(Self::framed(BYTES, vec![value.extract()?]))
            }
            Ok(_) => Ok(Self { header: Vec::new(), parts: vec![value.extract()?] }),
            Err(_) if value.is_instance_of::<PyMemoryView>() => {
                Self::new(&value.call_method0("tobytes")?)
            }
            Err(_) => {
                let (is_array, parts) = foreign::call(encoder(value.py())?, (value,))?.extract()?;
                Ok(Self::framed(if is_array { ARRAY } else { PICKLE }, parts))
            }
        }
    }

    pub fn pickled(parts: Vec<Borrowed>) -> Self {
        Self::framed(PICKLE, parts)
    }

    fn framed(kind: u16, parts: Vec<Borrowed>) -> Self {
        let count = u32::try_from(parts.len()).expect("memory holds fewer parts");
        let mut header =
            [&MAGIC[..], &VERSION.to_le_bytes(), &kind.to_le_bytes(), &count.to_le_bytes()]
                .concat();
        header.extend(parts.iter().flat_map(|part| (part.len() as u64).to_le_bytes()));
        Self { header, parts }
    }

    fn places(&self) -> impl Iterator<Item = Range<usize>> {
        places(self.header.len(), self.parts.iter().map(Borrowed::len))
    }

    pub fn len(&self) -> usize {
        self.places().last().map_or(self.header.len(), |place| place.end)
    }

    pub fn write(&self, target: &mut [u8]) {
        let mut end = self.header.len();
        target[..end].copy_from_slice(&self.header);
        for (part, place) in self.parts.iter().zip(self.places()) {
            target[end..place.start].fill(0);
            end = place.end;
            part.copy_to(&mut target[place]);
        }
    }

    /// Stores the value unless the key has one by now, and returns the key's. Release the GIL.
    pub fn fill(&self, arena: &Arena, vacancy: Vacancy<'_>) -> pinhold::Result<pinhold::View> {
        if let Some(bytes) = [0; SMALL].get_mut(..self.len()) {
            self.write(bytes);
            return vacancy.put(bytes);
        }
        let mut block = arena.alloc(self.len())?;
        self.write(&mut block);
        vacancy.publish(block)
    }

    /// Stores the value, and says whether it did. This copies and may wait, so release the GIL.
    pub fn store(&self, arena: &Arena, key: &[u8], replace: bool) -> pinhold::Result<bool> {
        if !replace && arena.contains(key)? {
            return Ok(false);
        }
        let len = self.len();
        if len <= SMALL {
            let bytes = &mut [0; SMALL][..len];
            self.write(bytes);
            return match replace {
                true => arena.put(key, bytes).map(|()| true),
                false => arena.put_if_absent(key, bytes),
            };
        }
        let mut block = arena.alloc(len)?;
        self.write(&mut block);
        Ok(match replace {
            true => arena.publish(key, block).map(|()| true)?,
            false => arena.publish_if_absent(key, block)?,
        })
    }
}

/// Where parts of these lengths lie, after a header that ends at `end`.
fn places(mut end: usize, lens: impl Iterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    lens.enumerate().map(move |(index, len)| {
        let align = if index == 0 { 1 } else { ALIGN };
        let start = end.checked_next_multiple_of(align).unwrap_or(usize::MAX);
        end = start.saturating_add(len);
        start..end
    })
}

/// A stored value that starts with the magic.
struct Frame<'a> {
    kind: u16,
    lens: &'a [[u8; 8]],
}

impl<'a> Frame<'a> {
    /// Gives `None` for plain bytes. A frame's parts are checked to end where the value does.
    fn read(value: &'a [u8]) -> PyResult<Option<Self>> {
        let Some(rest) = value.strip_prefix(MAGIC) else { return Ok(None) };
        let (&[v0, v1, k0, k1, count @ ..], rest) =
            rest.split_first_chunk::<8>().ok_or_else(damaged)?;
        let (version, kind) = (u16::from_le_bytes([v0, v1]), u16::from_le_bytes([k0, k1]));
        if version != VERSION || kind > PICKLE {
            return Err(PyValueError::new_err(format!(
                "cannot read the value: it has version {version} and kind {kind}, which this \
                 release does not know. Upgrade pinhold."
            )));
        }
        let lens = rest.as_chunks().0.get(..u32::from_le_bytes(count) as usize);
        let frame = Self { kind, lens: lens.ok_or_else(damaged)? };
        match frame.places().last() {
            Some(last) if last.end == value.len() => Ok(Some(frame)),
            _ => Err(damaged()),
        }
    }

    fn places(&self) -> impl Iterator<Item = Range<usize>> {
        let lens = self.lens.iter().map(|&len| u64::from_le_bytes(len) as usize);
        places(HEADER_LEN + self.lens.len() * 8, lens)
    }

    fn part(&self, index: usize) -> PyResult<Range<usize>> {
        self.places().nth(index).ok_or_else(damaged)
    }
}

#[cold]
fn damaged() -> PyErr {
    PyValueError::new_err(
        "cannot read the value: it starts like one that Python stored, but is not whole. Store it \
         again.",
    )
}

/// The value in a view. `copy` means the same as in `Arena.get`.
pub fn decode<'py>(view: &Bound<'py, View>, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
    let (py, value) = (view.py(), &*view.get().0);
    let Some(frame) = Frame::read(value)? else { return bytes(py, value) };
    match frame.kind {
        BYTES => bytes(py, &value[frame.part(0)?]),
        ARRAY => {
            let array = array::over(view, &value[frame.part(0)?], &value[frame.part(1)?])?;
            let array = array.ok_or_else(damaged)?;
            match copy {
                Some(true) => foreign::call(&array.getattr("copy")?, ("K",)),
                _ => Ok(array),
            }
        }
        _ => {
            let whole = PyMemoryView::from(view)?;
            let parts = frame.places().map(|place| slice(&whole, place));
            let parts = parts.collect::<PyResult<Vec<_>>>()?;
            foreign::call(unpickler(py)?, (parts, copy))
        }
    }
}

/// A part of a pickled value, of which the first is the pickle. `None` for any other value.
pub fn pickled_part(value: &[u8], index: usize) -> Option<&[u8]> {
    let frame = Frame::read(value).ok()?.filter(|frame| frame.kind == PICKLE)?;
    value.get(frame.places().nth(index)?)
}

/// The same part of each value. A run of values with one header is parsed once.
pub fn pickled_parts<'a>(
    values: impl IntoIterator<Item = &'a [u8]>,
    index: usize,
) -> Option<Vec<&'a [u8]>> {
    let (mut header, mut len, mut place) = (&[][..], usize::MAX, 0..0);
    let values = values.into_iter();
    let mut parts = Vec::with_capacity(values.size_hint().0);
    for value in values {
        if value.len() != len || !value.starts_with(header) {
            let frame = Frame::read(value).ok()?.filter(|frame| frame.kind == PICKLE)?;
            header = &value[..frame.part(0).ok()?.start];
            (len, place) = (value.len(), frame.places().nth(index)?);
        }
        parts.push(value.get(place.clone())?);
    }
    Some(parts)
}

/// A value of bytes as a memoryview.
pub fn memory<'py>(view: &Bound<'py, View>) -> PyResult<Bound<'py, PyAny>> {
    let whole = PyMemoryView::from(view)?;
    match Frame::read(&view.get().0)? {
        None => Ok(whole.into_any()),
        Some(frame) if frame.kind == BYTES => slice(&whole, frame.part(0)?),
        Some(_) => {
            Err(PyTypeError::new_err("cannot view the value: it is not bytes. Use arena[key]."))
        }
    }
}

fn slice<'py>(whole: &Bound<'py, PyMemoryView>, at: Range<usize>) -> PyResult<Bound<'py, PyAny>> {
    whole.get_item(PySlice::new(whole.py(), at.start as isize, at.end as isize, 1))
}

fn bytes<'py>(py: Python<'py>, source: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let len = source.len();
    // SAFETY: given no source, Python makes `len` bytes for the caller to fill. Until they are
    // returned no other thread knows of them, so filling them needs no GIL.
    unsafe {
        let bytes = pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), len as isize);
        let bytes = Bound::from_owned_ptr_or_err(py, bytes)?;
        let start = pyo3::ffi::PyBytes_AsString(bytes.as_ptr());
        let target = std::slice::from_raw_parts_mut(start.cast::<std::mem::MaybeUninit<u8>>(), len);
        copying(py, len, || _ = target.write_copy_of_slice(source));
        Ok(bytes)
    }
}
