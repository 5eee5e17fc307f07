//! pinhold's test and benchmark runner: `cargo xtask --help`.

mod api;
mod cargo;
mod conda;
mod confined;
mod gpu;
mod group;
mod guest;
mod host;
mod install;
mod layers;
mod mutate;
mod peers;
mod python;
mod source;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// pinhold's test and benchmark runner.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the test suites
    Test(test::Args),
    /// Take out each fence and weaken each ordering, and list the changes that no model notices
    Mutate(mutate::Args),
    /// Record the public interfaces in api/, for the suite of that name
    Api(api::Args),
    /// Install the C and C++ library, and the preload hooks
    Install(install::Args),
    /// Time pinhold against its peers
    Peers(peers::Args),
    /// Make a folder that tests and times pinhold on a machine with a GPU, and needs no network
    GpuBundle,
    /// Run a command in a virtual machine with Soft-RoCE, two NUMA nodes and huge pages
    Guest(guest::Args),
    /// Run a command as an ordinary user, or as in a locked-down container
    Confined(confined::Args),
}

/// The status of a failure of the runner itself, as with `env` and `timeout`.
const RUNNER_FAILED: u8 = 125;

fn main() -> ExitCode {
    let outcome: Result<ExitCode> = match Task::parse() {
        Task::Test(args) => Ok(test::main(&args)),
        Task::Mutate(args) => mutate::main(&args),
        Task::Api(args) => api::main(&args),
        Task::Install(args) => install::main(&args),
        Task::Peers(args) => peers::main(&args),
        Task::GpuBundle => gpu::main(),
        Task::Guest(args) => guest::main(&args),
        Task::Confined(args) => confined::main(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(RUNNER_FAILED)
    })
}
