//! The suites, in the order in which they run.

mod aarch64;
pub(super) mod ahead;
mod api;
mod asan;
mod c;
mod compio;
mod confined;
mod fuzz;
mod gpu;
mod guest;
mod hosts;
mod installed;
mod lints;
mod loom;
mod manual;
mod oldest;
mod packages;
mod python;
mod released;
mod rust;
mod transports;

use std::process::Command;

use super::Suite;

pub(super) const SUITES: &[Suite] = &[
    Suite { name: "rustfmt", about: "the layout of all Rust code", run: lints::rustfmt },
    Suite { name: "clippy", about: "lints on all Rust code, warnings denied", run: lints::clippy },
    Suite { name: "rustdoc", about: "the API documentation, warnings denied", run: lints::rustdoc },
    Suite { name: "layers", about: "imports run one way, names are unique", run: lints::layers },
    Suite { name: "packages", about: "the crates as they are published", run: packages::crates },
    Suite { name: "unit", about: "the tests inside each crate", run: rust::unit },
    Suite { name: "integration", about: "the tests under tests/", run: rust::integration },
    Suite { name: "doc", about: "the examples in the API documentation", run: rust::doc },
    Suite { name: "loom", about: "models of the lock-free code", run: loom::models },
    Suite { name: "mutants", about: "the models notice a weaker ordering", run: loom::mutants },
    Suite { name: "fuzz", about: "arena files, handles, sizes and settings", run: fuzz::targets },
    Suite { name: "compio", about: "fixed buffers under compio's runtime", run: compio::all },
    Suite { name: "python", about: "the Python package, and its linters", run: python::all },
    Suite { name: "guest", about: "verbs, two NUMA nodes, huge pages", run: guest::tests },
    Suite { name: "confined", about: "as an ordinary user, in a container", run: confined::all },
    Suite { name: "c", about: "the installed C library and hooks", run: c::library },
    Suite { name: "hosts", about: "beside libfabric, UCX and Open MPI", run: hosts::all },
    Suite { name: "transports", about: "on top of libfabric and UCX", run: transports::all },
    Suite { name: "gpu", about: "CUDA's header, stub and a simulated driver", run: gpu::all },
    Suite { name: "api", about: "the public interfaces, as promised", run: api::snapshots },
    Suite { name: "released", about: "the first release in one arena", run: released::shared },
    Suite { name: "asan", about: "the library under AddressSanitizer", run: asan::tests },
    Suite { name: "oldest", about: "everything compiles with `rust-version`", run: oldest::check },
    Suite { name: "aarch64", about: "an Arm kernel with 16 KiB pages", run: aarch64::tests },
];

/// `cargo xtask ARGS`, through a path that holds even if cargo has built the runner again.
fn xtask<'a>(args: impl IntoIterator<Item = &'a str>) -> Command {
    let mut xtask = Command::new("/proc/self/exe");
    xtask.args(args);
    xtask
}
