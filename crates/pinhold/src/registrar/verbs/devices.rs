//! Finding and opening RDMA devices.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::{fs, io, slice};

use super::library::{Context, Library};
use crate::{Error, ErrorKind, Result};

/// An RDMA device of this machine, from [`Verbs::devices`](super::Verbs::devices).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VerbsDevice {
    name: String,
    numa_node: Option<u32>,
}

impl VerbsDevice {
    /// # Safety
    ///
    /// `device` is a live `ibv_device`.
    pub(super) unsafe fn describe(library: &Library, device: *mut c_void) -> Self {
        // SAFETY: a live device's name is a C string inside it.
        let name = unsafe { CStr::from_ptr((library.get_device_name)(device)) };
        let name = name.to_string_lossy().into_owned();
        let node = fs::read_to_string(format!("/sys/class/infiniband/{name}/device/numa_node"));
        // The kernel writes -1 for "none", which does not parse.
        Self { name, numa_node: node.ok().and_then(|node| node.trim().parse().ok()) }
    }

    /// The device's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The NUMA node that the device is attached to. A software device has none.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }
}

/// The library's list of devices, which keeps them alive.
pub(super) struct DeviceList<'a> {
    library: &'a Library,
    /// `None` if the kernel has no RDMA support loaded.
    list: Option<NonNull<[*mut c_void]>>,
}

impl<'a> DeviceList<'a> {
    pub(super) fn new(library: &'a Library) -> Result<Self> {
        let mut count = 0;
        // SAFETY: `count` is valid for writing.
        let first = NonNull::new(unsafe { (library.get_device_list)(&mut count) });
        let error = io::Error::last_os_error();
        if first.is_none() && error.raw_os_error() != Some(libc::ENOSYS) {
            let message = format!("cannot list RDMA devices: {error}");
            return Err(Error::caused(ErrorKind::Os, message, &error));
        }
        let list = first.map(|first| NonNull::slice_from_raw_parts(first, count as usize));
        Ok(Self { library, list })
    }

    fn raw(&self) -> slice::Iter<'_, *mut c_void> {
        // SAFETY: the library gave that many entries, and they last until `drop`.
        self.list.map_or(&[][..], |list| unsafe { list.as_ref() }).iter()
    }

    pub(super) fn describe(&self) -> Vec<VerbsDevice> {
        // SAFETY: the list keeps its devices alive.
        self.raw().map(|&device| unsafe { VerbsDevice::describe(self.library, device) }).collect()
    }

    /// Opens the device of that name, or else the first.
    pub(super) fn open(&self, name: Option<&str>) -> Result<NonNull<Context>> {
        let devices = self.describe();
        let wanted = |(device, _): &(&VerbsDevice, _)| name.is_none_or(|name| name == device.name);
        let Some((device, &raw)) = devices.iter().zip(self.raw()).find(wanted) else {
            return Err(not_among(&devices, name.unwrap_or_default()));
        };
        // SAFETY: the list keeps the device alive, and so does the context from here on.
        NonNull::new(unsafe { (self.library.open_device)(raw) }).ok_or_else(|| {
            let error = io::Error::last_os_error();
            let kind = match error.kind() {
                io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
                _ => ErrorKind::Os,
            };
            let message = format!(
                "cannot open the RDMA device {:?}: {error}. Check that this user may read and \
                 write /dev/infiniband/uverbs* (in Docker, --device /dev/infiniband).",
                device.name
            );
            Error::caused(kind, message, &error)
        })
    }
}

impl Drop for DeviceList<'_> {
    fn drop(&mut self) {
        if let Some(list) = self.list {
            // SAFETY: the list came from `get_device_list`, and is freed only here.
            unsafe { (self.library.free_device_list)(list.as_ptr().cast()) };
        }
    }
}

fn not_among(devices: &[VerbsDevice], name: &str) -> Error {
    if devices.is_empty() {
        return Error::new(
            ErrorKind::Unsupported,
            "this machine has no RDMA device. Load the card's driver and install \
             ibverbs-providers, or add a software device (rdma link add rxe0 type rxe netdev eth0).",
        );
    }
    let names: Vec<_> = devices.iter().map(VerbsDevice::name).collect();
    let message = format!("no RDMA device is named {name:?}. Use one of {names:?}.");
    Error::new(ErrorKind::NotFound, message)
}
