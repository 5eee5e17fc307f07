//! The library's tests under AddressSanitizer, and its check for leaks.

use std::env::consts::ARCH;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{self, Build};
use crate::host;
use crate::test::{LeftOut, Run};

/// Tests ask for impossible sizes, and expect an error.
const OPTIONS: &str = "allocator_may_return_null=1";
/// With these as well, leaks pass, and a freed block can be used again at once.
const LENIENT_OPTIONS: &str =
    "detect_leaks=0:quarantine_size_mb=0:thread_local_quarantine_size_kb=0";

const LENIENT_TESTS: &[&str] = &[
    // They need a new block at an old address.
    "stale::io_uring",
    "stale::cuda::",
    // They leak on purpose.
    "buffers::a_leaked_buffer_keeps_only_its_own_slab",
    "fork::a_child_is_refused_everything_and_deregisters_nothing",
    "ownership::what_is_forgotten_keeps_its_own_region_and_nothing_else",
    "parallel::callbacks_of_a_member_wait_for_the_caller",
    "transport::a_token_that_is_dropped_keeps_its_buffer_and_says_so",
    "waiting::a_leaked_wait_ends_with_its_pool",
    "waiting::whatever_frees_room_wakes_a_waiter",
    // A logger, a payload or a fake registrar's hook keeps what they made alive.
    "callbacks::",
    "reentry::",
    "behaviour::a_registrar_that_refuses_overlaps_never_sees_one",
    "limits::every_kind_of_refusal_evicts_and_retries",
    "waiting::a_waiter_also_waits_for_a_class_a_region_or_the_kernel",
];

const LEFT_OUT: &[LeftOut] = &[
    LeftOut::Cannot(&["hot_paths::"], "the tracer would protect the sanitizer's own memory"),
    LeftOut::Cannot(
        &["blocks::allocating_freeing_and_reading_make_no_system_call"],
        "the sanitizer makes system calls of its own",
    ),
    LeftOut::Cannot(&["::it_needs_no_thread"], "the search for leaks needs a thread"),
    LeftOut::Cannot(&["pool::invariants::"], "the pools that they damage cannot be torn down"),
    LeftOut::Cannot(&["soak::"], "freed memory stays resident, which it takes for a leak"),
    // Forks are slow, and the sanitizer sees nothing of what happens inside an arena.
    LeftOut::Slow(&[
        "crash_tests::forgeries::a_value_that_was_freed_already",
        "crash_tests::makers::",
        "crash_tests::scenes::",
        "crash_tests::stops::at_every_write",
        "clients::four_thousand_and_ninety_six_clients_fit",
        "damage::no_damage_crashes_or_hangs_a_client",
        "disk::damage::a_flipped_bit",
        "disk::memory::shuffled_epochs",
        "disk::sharing::clients_that_are_killed",
        "disk::space::the_catalog_grows",
        "disk::tests::kills::",
        "disk::tests::power::",
        "eviction::",
        "keys::removing_keys_makes_room",
        "keys::the_index_grows_under_readers",
        "kills::",
        "limits::a_million_regions_work",
        "space::long_churn",
        "space::metadata_takes",
    ]),
];

pub fn tests(run: &mut Run) -> Result<()> {
    if !run.can(has_sanitizer(&target())) {
        return Ok(());
    }
    let build = Build::by(&mut build()?)?;
    let mut selection = run.leave_out(LEFT_OUT);
    selection.extend(LENIENT_TESTS.iter().flat_map(|&name| ["--skip", name]));
    for test in build.tests() {
        let with = |options: &str, selection: &[&str]| {
            let mut command = Command::new(&test.path);
            command.args(selection).current_dir(&test.package).env("ASAN_OPTIONS", options);
            // UCX would patch the sanitizer's `mmap`, which then crashes.
            command.env("UCX_MEM_EVENTS", "no");
            command
        };
        run.tests(&format!("the tests of {}", test.name), &mut with(OPTIONS, &selection));
        let mut lenient = with(&format!("{OPTIONS}:{LENIENT_OPTIONS}"), LENIENT_TESTS);
        run.step(&format!("the lenient tests of {}", test.name), &mut lenient);
    }
    Ok(())
}

fn target() -> String {
    format!("{ARCH}-unknown-linux-gnu")
}

pub fn build() -> Result<Command> {
    // With a target named, the flags do not reach build scripts and macros.
    let mut cargo = cargo::command(["build", "--package", "pinhold", "--target", &target()]);
    cargo.args(["--all-features", "--tests"]).env("CARGO_TARGET_DIR", host::target()?.join("asan"));
    cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
    Ok(cargo)
}

fn has_sanitizer(target: &str) -> Result<()> {
    let mut rustc = Command::new("rustc");
    let folder = host::output(rustc.args(["--print", "target-libdir", "--target", target]))?;
    let mut files = std::fs::read_dir(folder.trim_end())?.flatten();
    let found = files.any(|file| file.file_name().to_string_lossy().ends_with("rt.asan.a"));
    ensure!(found, "this Rust has no run-time for AddressSanitizer; rustup's has");
    Ok(())
}
