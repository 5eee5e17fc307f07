//! DPDK's `rte_mempool`, as a side.

use std::ffi::{CStr, OsStr, c_char};
use std::process::Command;

use anyhow::{Result, ensure};
use peers::{Shim, Side};

/// Each of `threads` threads runs the shim's function `pattern` on one pool of `size`-byte buffers.
pub fn side<'a>(pattern: &str, size: usize, threads: usize) -> Result<Side<'a>> {
    let fix = "apt-get install pkg-config libdpdk-dev";
    let found = Command::new("pkg-config").args(["--cflags", "--libs", "libdpdk"]).output();
    let found = found.map(|output| output.stdout).unwrap_or_default();
    // A program finds its core's number with one load, and so must this shared library.
    let flags = String::from_utf8(found)? + " -D_GNU_SOURCE -ftls-model=initial-exec";
    let flags: Vec<&OsStr> = flags.split_whitespace().map(OsStr::new).collect();
    let shim = Shim::load("dpdk.c", include_str!("dpdk.c"), &flags, fix)?;
    // SAFETY: those are their signatures in the shim, whose strings stay valid until its next call.
    let (name, enter, work) = unsafe {
        let error = shim.function::<extern "C" fn(usize) -> *const c_char>("prepare")?(size);
        ensure!(error.is_null(), "cannot start DPDK: {:?}", CStr::from_ptr(error));
        let name = CStr::from_ptr(shim.function::<extern "C" fn() -> *const c_char>("version")?());
        let work = shim.function::<extern "C" fn(usize) -> usize>(pattern)?;
        (name.to_str()?, shim.function::<extern "C" fn()>("enter")?, work)
    };
    Ok(Side::new(name, threads, move |_| {
        enter();
        move |count| work(count)
    }))
}
