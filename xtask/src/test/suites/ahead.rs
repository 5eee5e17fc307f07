//! Downloads and builds for later suites, made in the time that earlier ones leave the CPUs idle.

use std::thread;

use anyhow::Result;

use super::{aarch64, asan, compio, fuzz, hosts, oldest, released};
use crate::gpu::Toolkit;
use crate::python::Environment;
use crate::{cargo, guest, host, install};

/// A suite's name, and something that it needs. Each takes a lock, so the suite may do it too.
type Need = (&'static str, fn() -> Result<()>);

const NEEDS: &[Need] = &[
    ("loom", || host::output(cargo::with_loom("test")?.arg("--no-run")).map(drop)),
    ("fuzz", || host::output(&mut fuzz::command(["build", "--release"])?).map(drop)),
    ("compio", || host::output(compio::tests()?.arg("--no-run")).map(drop)),
    ("python", || Environment::tools().map(drop)),
    ("python", || Environment::with_torch().map(drop)),
    ("python", || Environment::with_oldest_torch().map(drop)),
    ("python", || Environment::with_newest_torch().map(drop)),
    ("guest", || guest::prepare().map(drop)),
    ("c", || install::build().map(drop)),
    ("hosts", || hosts::install_newer_libraries().map(drop)),
    ("gpu", || Toolkit::install().map(drop)),
    ("released", || released::command().map(drop)),
    ("asan", || host::output(&mut asan::build()?).map(drop)),
    ("oldest", || host::output(&mut oldest::command()?).map(drop)),
    ("aarch64", || {
        aarch64::check_machine().and_then(|()| host::output(&mut aarch64::build()?)).map(drop)
    }),
];

/// Starts on the needs of `suites`. A failure is left for its suite to meet and report.
pub fn prepare(suites: Vec<&'static str>) {
    thread::spawn(move || {
        // SAFETY: it takes no pointer. On Linux it affects this thread and what it starts.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 19) };
        for (_, need) in NEEDS.iter().filter(|(suite, _)| suites.contains(suite)) {
            let _ = need();
        }
    });
}
