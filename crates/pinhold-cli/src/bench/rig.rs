//! Domains, and a device for each thread, on each kind of registrar.

use std::io;

use anyhow::{Context, Result, anyhow};
use pinhold::registrar::{Mlock, Uring, Verbs};
use pinhold::{Domain, Registrar};
use pinhold_loopback::{Loopback, PipeLoopback, RingLoopback, VerbsLoopback};

use crate::limits::budget;

/// A ring's slots, enough for what any strategy keeps registered on one thread.
const SLOTS: u16 = 64;

pub(super) type Device<R> = Box<dyn Loopback<Key = <R as Registrar>::Key>>;

pub(super) struct Rig<R: Registrar> {
    /// Each thread has a device of its own.
    pub(super) devices: Vec<Device<R>>,
    /// The threads share one domain, or each has its own.
    pub(super) domains: Vec<Domain<R>>,
}

impl<R: Registrar> Rig<R> {
    pub(super) fn shared<L: Loopback<Key = R::Key> + 'static>(
        registrar: R,
        threads: usize,
        device: impl Fn(&R) -> io::Result<L>,
    ) -> Result<Self> {
        let devices = (0..threads).map(|_| Ok(Box::new(device(&registrar).map_err(explain)?) as _));
        let devices = devices.collect::<Result<_>>()?;
        Ok(Self { devices, domains: vec![Domain::builder(registrar).budget(budget()).build()?] })
    }
}

/// Each thread has a ring and a domain of its own, as is usual with io_uring. In a shared domain
/// every registration would be made once for each ring, which is unfair to `register-each`.
pub(super) fn io_uring(threads: usize) -> Result<Rig<Uring>> {
    let (mut rig, budget) = (Rig { devices: vec![], domains: vec![] }, budget());
    for _ in 0..threads {
        let device = RingLoopback::new().map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => anyhow!(
                "{error}. Allow the io_uring system calls in the seccomp profile, and set the \
                 sysctl kernel.io_uring_disabled to 0."
            ),
            Some(libc::ENOSYS) => {
                anyhow!("{error}. Use Linux 5.13 or later, with CONFIG_IO_URING.")
            }
            _ => explain(error),
        });
        let device = device.context("cannot make an io_uring")?;
        rig.domains.push(
            Domain::builder(Uring::new(&device, 0..SLOTS)?).budget(budget / threads).build()?,
        );
        rig.devices.push(Box::new(device));
    }
    Ok(rig)
}

/// A rig on the named device or the first, for messages of up to `largest` bytes.
pub(super) fn verbs(name: Option<&str>, threads: usize, largest: usize) -> Result<Rig<Verbs>> {
    let verbs = name.map_or_else(Verbs::open_first, Verbs::open)?;
    Rig::shared(verbs, threads, |verbs| VerbsLoopback::with_message_len(verbs, largest))
}

pub(super) fn mlock(threads: usize) -> Result<Rig<Mlock>> {
    Rig::shared(Mlock::new(), threads, |_| PipeLoopback::new())
}

/// Adds the fix for the limits that making a device runs into.
fn explain(error: io::Error) -> anyhow::Error {
    if error.raw_os_error() == Some(libc::EMFILE) {
        anyhow!("{error}. Raise the limit on open files (ulimit -n), or use fewer threads.")
    } else if error.kind() == io::ErrorKind::OutOfMemory {
        anyhow!(
            "{error}. Raise the memlock limit (ulimit -l), which also counts a device's queues."
        )
    } else {
        error.into()
    }
}
