//! A real registrar that fails at random.

use std::io;
use std::ptr::NonNull;
use std::sync::Mutex;

use pinhold::registrar::{Limits, Uring, UringKey};
use pinhold::{Access, Registrar};
use pinhold_testkit::Random;

pub struct Flaky(pub Uring, pub Mutex<Random>);

impl Registrar for Flaky {
    type Key = UringKey;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<UringKey> {
        let chance = self.1.lock().unwrap().below(100);
        match chance {
            0..3 => Err(io::ErrorKind::OutOfMemory.into()),
            3 => Err(io::Error::other("on purpose")),
            // Unlike `panic!`, this prints nothing.
            4 => std::panic::resume_unwind(Box::new("on purpose")),
            // SAFETY: the caller keeps the same contract.
            _ => unsafe { self.0.register(start, len, access) },
        }
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: UringKey) -> io::Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.deregister(start, len, key) }
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }
}
