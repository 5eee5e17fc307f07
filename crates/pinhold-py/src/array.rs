//! NumPy arrays over a view. NumPy's C interface makes one in a fraction of the time that its
//! Python constructors take.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr;
use std::sync::Mutex;

use pyo3::exceptions::PyImportError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

use crate::memory::{View, lock};

/// The version of the C interface in NumPy 2. The entries used here are the same in NumPy 1.
const NEWEST_ABI: c_uint = 0x0200_0000;
/// Arrays with more axes are pickled.
const MAX_AXES: usize = 8;
/// There are endlessly many text and time types, so the list of those seen needs a limit.
const MAX_KNOWN_TYPES: usize = 64;

type AbiVersion = unsafe extern "C" fn() -> c_uint;
type NewFromDescr = unsafe extern "C" fn(
    class: *mut PyObject,
    dtype: *mut PyObject,
    axes: c_int,
    shape: *const isize,
    strides: *const isize,
    data: *const u8,
    flags: c_int,
    parent: *mut PyObject,
) -> *mut PyObject;
type SetBaseObject = unsafe extern "C" fn(array: *mut PyObject, base: *mut PyObject) -> c_int;

pub struct NumPy {
    ndarray: Py<PyAny>,
    dtype: Py<PyAny>,
    pub frombuffer: Py<PyAny>,
    new_from_descr: NewFromDescr,
    set_base_object: SetBaseObject,
    known_types: Mutex<Vec<KnownType>>,
}

struct KnownType {
    name: Box<[u8]>,
    dtype: Py<PyAny>,
    size: isize,
}

impl NumPy {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static NUMPY: PyOnceLock<NumPy> = PyOnceLock::new();
        NUMPY.get_or_try_init(py, || Self::import(py))
    }

    fn import(py: Python<'_>) -> PyResult<Self> {
        let numpy = py.import("numpy")?;
        let core = py.import("numpy._core._multiarray_umath");
        let core = core.or_else(|_| py.import("numpy.core._multiarray_umath"))?;
        let capsule = core.getattr("_ARRAY_API")?.cast_into::<PyCapsule>()?;
        let table = capsule.pointer_checked(None)?.cast::<*const c_void>();
        // SAFETY: the capsule holds NumPy's table of functions, and NumPy is never unloaded. The
        // first entry gives the version, which fixes the places and types of the others.
        let (new_from_descr, set_base_object) = unsafe {
            if transmute::<*const c_void, AbiVersion>(table.read())() > NEWEST_ABI {
                let message = "cannot use this NumPy: it is too new. Upgrade pinhold.";
                return Err(PyImportError::new_err(message));
            }
            (
                transmute::<*const c_void, NewFromDescr>(table.add(94).read()),
                transmute::<*const c_void, SetBaseObject>(table.add(282).read()),
            )
        };
        Ok(Self {
            ndarray: numpy.getattr("ndarray")?.unbind(),
            dtype: numpy.getattr("dtype")?.unbind(),
            frombuffer: numpy.getattr("frombuffer")?.unbind(),
            new_from_descr,
            set_base_object,
            known_types: Mutex::default(),
        })
    }

    /// The dtype that has this name, and its size. None if the package writes no such name.
    fn plain_type(&self, py: Python<'_>, name: &[u8]) -> PyResult<Option<(Py<PyAny>, isize)>> {
        if let Some(known) = lock(&self.known_types).iter().find(|known| *known.name == *name) {
            return Ok(Some((known.dtype.clone_ref(py), known.size)));
        }
        let dtype = is_plain_name(name).then(|| self.dtype.call1(py, (name,)));
        let Some(Ok(dtype)) = dtype else { return Ok(None) };
        let size = dtype.getattr(py, "itemsize")?.extract(py)?;
        if size <= 0 {
            return Ok(None);
        }
        let mut known = lock(&self.known_types);
        if known.len() < MAX_KNOWN_TYPES {
            known.push(KnownType { name: name.into(), dtype: dtype.clone_ref(py), size });
        }
        Ok(Some((dtype, size)))
    }
}

/// Whether `name` has the form of `<f4` or `<m8[25ms]`. NumPy also reads names of types that hold
/// pointers, and divides by zero on `<M8[s/0]`.
fn is_plain_name(name: &[u8]) -> bool {
    let [b'<' | b'>' | b'|', kind, rest @ ..] = name else { return false };
    let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
    match &rest[digits..] {
        [] => b"biufcmMSUqQ".contains(kind),
        [b'[', first, unit @ .., b']'] if b"mM".contains(kind) && *first != b'0' => {
            unit.iter().chain([first]).all(u8::is_ascii_alphanumeric)
        }
        _ => false,
    }
}

/// What the first part of an array's value says.
#[derive(Default)]
struct Layout {
    axes: usize,
    shape: [isize; MAX_AXES],
    strides: [isize; MAX_AXES],
}

impl Layout {
    /// Gives `None` unless the items fill exactly `len` bytes.
    fn new(order: &[u8], extents: &[u8], item_size: isize, len: usize) -> Option<Self> {
        let mut layout = Self { axes: order.len(), ..Self::default() };
        let (extents, mut stride) = (extents.as_chunks().0, item_size);
        for axis in order.iter().rev().map(|&axis| usize::from(axis)) {
            let extent = isize::try_from(u64::from_le_bytes(*extents.get(axis)?)).ok()?;
            if extent == 0 || *layout.shape.get(axis)? != 0 {
                return None;
            }
            (layout.shape[axis], layout.strides[axis]) = (extent, stride);
            stride = stride.checked_mul(extent)?;
        }
        (stride as usize == len && layout.axes <= MAX_AXES).then_some(layout)
    }
}

/// A read-only array over `data`, which lies in `view`. None if `description` does not fit it.
pub fn over<'py>(
    view: &Bound<'py, View>,
    description: &[u8],
    data: &[u8],
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let fields = description.split_first().and_then(|(&axes, rest)| {
        let (order, rest) = rest.split_at_checked(axes.into())?;
        Some((order, rest.split_at_checked(order.len() * 8)?))
    });
    let Some((order, (extents, name))) = fields else { return Ok(None) };
    let (py, numpy) = (view.py(), NumPy::get(view.py())?);
    let Some((dtype, item_size)) = numpy.plain_type(py, name)? else { return Ok(None) };
    let Some(layout) = Layout::new(order, extents, item_size, data.len()) else { return Ok(None) };
    // SAFETY: the layout covers exactly `data`, which the array's base keeps in place. With no
    // flags the array is read-only. The calls take over the references to the dtype and the base.
    unsafe {
        let array = (numpy.new_from_descr)(
            numpy.ndarray.as_ptr(),
            dtype.into_ptr(),
            layout.axes as c_int,
            layout.shape.as_ptr(),
            layout.strides.as_ptr(),
            data.as_ptr(),
            0,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match (numpy.set_base_object)(array.as_ptr(), view.clone().into_ptr()) {
            0 => Ok(Some(array)),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
