//! The same dataset in LMDB.

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use peers::Shim;

use crate::store::{Dataset, Key};

pub struct Lmdb {
    shim: Shim,
    folder: CString,
}

impl Lmdb {
    pub fn filled(dataset: &Dataset) -> Result<Self> {
        type Fill = unsafe extern "C" fn(*const c_char, *const Key, usize, usize, *const u8, usize);
        let fix = "apt-get install liblmdb-dev";
        let shim = Shim::load("lmdb.c", include_str!("lmdb.c"), &["-llmdb".as_ref()], fix)?;
        let folder = CString::new(dataset.folder("lmdb")?.as_os_str().as_bytes())?;
        let (keys, value, key_len) = (dataset.keys(), &dataset.value, size_of::<Key>());
        // SAFETY: that is its signature in the shim, and the lengths are the arrays'.
        unsafe {
            let fill: Fill = shim.function("fill")?;
            fill(folder.as_ptr(), keys.as_ptr(), key_len, keys.len(), value.as_ptr(), value.len());
        }
        Ok(Self { shim, folder })
    }

    /// Gives `work` a function that reads a batch. The files are mapped only meanwhile.
    pub fn opened<T>(
        &self,
        reads_ahead: bool,
        work: impl FnOnce(&mut dyn FnMut(&[Key]) -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: those are their signatures in the shim, and it is open while it is read.
        unsafe {
            let begin: unsafe extern "C" fn(*const c_char, bool) = self.shim.function("begin")?;
            let batch: unsafe extern "C" fn(*const Key, usize, usize) =
                self.shim.function("batch")?;
            let end: unsafe extern "C" fn() = self.shim.function("end")?;
            begin(self.folder.as_ptr(), reads_ahead);
            let outcome = work(&mut |keys| {
                batch(keys.as_ptr(), size_of::<Key>(), keys.len());
                Ok(())
            });
            end();
            outcome
        }
    }
}
