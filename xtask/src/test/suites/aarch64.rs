//! The library's and the command's tests on an aarch64 kernel with pages of 16 KiB.

use std::process::Command;

use anyhow::Result;

use super::guest;
use super::oldest::{AARCH64, Toolchain};
use crate::cargo::Build;
use crate::guest::Machine;
use crate::host;
use crate::test::{LeftOut, Run};

const LINKER: &str = "aarch64-linux-gnu-gcc";

const LEFT_OUT: &[LeftOut] = &[
    LeftOut::Cannot(&["hot_paths"], "the tracer needs x86-64's trap flag"),
    LeftOut::Cannot(
        &["layouts_match_the_header", "the_constructor_of_a_library"],
        "the guest has no C compiler",
    ),
    LeftOut::Cannot(&["on_fabric", "on_ucx"], "the guest has neither libfabric nor UCX"),
    LeftOut::Cannot(&["cuda::"], "the simulated driver is built for the host"),
    LeftOut::Cannot(&["without_direct_reads"], "this kernel's tmpfs takes O_DIRECT"),
    LeftOut::Cannot(&["released::"], "the released command is built for the host"),
    LeftOut::Cannot(
        &["streams::creating_shows_progress", "live::a_new_size", "live::every_way_out"],
        "the guest has no pseudo-terminals",
    ),
    LeftOut::Cannot(&["after_ibv_fork_init"], "this libibverbs ignores a needless ibv_fork_init"),
    LeftOut::Cannot(
        &["guest::huge_pages_are_real", "guest::huge_pages_are_used"],
        "their sizes are for huge pages of 2 MiB",
    ),
    // Forks, changes of mappings and switches between threads are slow to emulate.
    LeftOut::Slow(&[
        "crash_tests::makers::",
        "crash_tests::scenes::",
        "crash_tests::stops::at_every_write",
        "arena::stores_gets_lists_and_deletes_values",
        "bench::many_threads_fit",
        "blocks::blocks_and_views_keep_their_client",
        "clients::four_thousand_and_ninety_six_clients_fit",
        "damage::no_damage_crashes_or_hangs_a_client",
        "disk::damage::",
        "disk::memory::",
        "disk::sharing::",
        "disk::space::a_disk_does_what",
        "disk::space::a_full_catalog",
        "disk::space::a_value_of_over",
        "disk::space::many_reopenings",
        "disk::space::the_catalog_grows",
        "disk::space::the_longest_value",
        "disk::tests::",
        "eviction::a_client_that_loses_a_free_run",
        "faults::a_fault_at_any_call",
        "files::racing_creators",
        "host::default_caches_together",
        "host::watching_leaves",
        "kills::",
        "limits::a_million_regions_work",
        "liveness::caches_come_and_go",
        "liveness::invalidation_from_inside_the_allocator",
        "mlock::a_region_that_ends_never_unlocks",
        "observers::beside_a_writer",
        "observers::no_damage",
        "outstanding::the_list",
        "processes::",
        "soak::",
        "stale::guest_io_uring",
        "stale::guest_verbs_without_userfaultfd",
        "stress::",
        "threads::the_same_holds_without_membarrier",
        "top::",
        "witnesses::more_frees_than_the_log_holds",
    ]),
];

pub fn tests(run: &mut Run) -> Result<()> {
    if !run.can(check_machine()) {
        return Ok(());
    }
    let build = Build::by(&mut build()?)?;

    let mut selection = run.leave_out(LEFT_OUT);
    selection.push("--include-ignored");
    run.tests("in the aarch64 guest", &mut guest::boot("aarch64", build.tests(), &selection)?);
    Ok(())
}

pub fn build() -> Result<Command> {
    let mut cargo = Toolchain::install()?.cargo(["build", "--target", AARCH64])?;
    // `--lib` links the C library and the hooks.
    cargo.args(["--all-features", "--lib", "--tests"]);
    cargo.args(["", "-cli", "-c", "-hooks"].map(|suffix| format!("--package=pinhold{suffix}")));
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", LINKER);
    // Above level 0, cargo would also optimise across a crate's units, which lengthens the build.
    cargo.env("CARGO_PROFILE_DEV_LTO", "off");
    // What the optimiser takes, the emulator gives back.
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1").env("CARGO_PROFILE_DEV_DEBUG", "false");
    Ok(cargo)
}

pub fn check_machine() -> Result<()> {
    Toolchain::check_machine()?;
    let needs = [
        ("gcc-aarch64-linux-gnu", host::find_program(LINKER).is_some()),
        ("libc6-dev-arm64-cross", std::fs::exists("/usr/aarch64-linux-gnu/lib/crt1.o")?),
    ];
    host::require_packages("building for aarch64", &needs)?;
    Machine::Aarch64.prepare().map(drop)
}
