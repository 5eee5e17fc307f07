//! pinhold with the rights that most of its users have.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::xtask;
use crate::host;
use crate::test::{LeftOut, Run};

/// These are long, and need no right that the others do not.
const LEFT_OUT: &[LeftOut] = &[LeftOut::Slow(&[
    "crash_tests::makers::",
    "crash_tests::scenes::",
    "crash_tests::stops::at_every_write",
    "disk::damage::",
    "disk::tests::kills::",
    "disk::tests::power::",
    "eviction::",
    "limits::a_million_regions_work",
    "space::long_churn",
])];

pub fn all(run: &mut Run) -> Result<()> {
    let build = run.build()?;
    for mode in ["user", "container"] {
        if let Err(error) = command_line(run, build.program("pinhold")?, mode) {
            run.fail(format!("in the mode {mode}: {error:#}"));
        }
    }
    let library = host::root().join("crates/pinhold");
    let selection = run.leave_out(LEFT_OUT);
    // A test that needs more than an ordinary user has may say so; the other suites run it.
    run.allowing_skips(|run| {
        for test in build.tests().filter(|test| test.package == library) {
            let mut command = xtask(["confined", "user"]);
            command.arg(&test.path).args(&selection).current_dir(&test.package);
            run.step(&format!("the tests of {} as an ordinary user", test.name), &mut command);
        }
    });
    Ok(())
}

/// `doctor` must name what the mode takes away, and `bench` must work and say how.
fn command_line(run: &mut Run, pinhold: &Path, mode: &str) -> Result<()> {
    let mut report = |subcommand: &str| -> Result<(Value, String)> {
        let file = tempfile::NamedTempFile::new()?;
        let mut command = xtask(["confined", mode]);
        command.arg(pinhold).args([subcommand, "--json"]);
        let name = format!("{subcommand} in the mode {mode}");
        let notes = run.step_into(&name, &mut command, Some(file.reopen()?));
        let notes = notes.with_context(|| format!("{subcommand} failed"))?;
        Ok((serde_json::from_reader(file).context("that is not JSON")?, notes))
    };

    let (doctor, notes) = report("doctor")?;
    let lacking: &[_] = match mode {
        // The summary names the part of the confinement that this machine cannot give.
        _ if notes.contains("SKIPPED") => &[],
        "container" => &["memlock", "io_uring", "userfaultfd", "shm"],
        _ => &["memlock"],
    };
    for name in lacking {
        let mut checks = doctor["checks"].as_array().into_iter().flatten();
        let check = checks.find(|check| check["name"] == *name).unwrap_or(&Value::Null);
        ensure!(check["status"] != "ok" && check["fix"].is_string(), "doctor on {name}: {check}");
    }

    let (bench, notes) = report("bench")?;
    let rows =
        bench["rows"].as_array().filter(|rows| !rows.is_empty()).context("bench has no row")?;
    ensure!(rows.iter().all(|row| row["verified"] == true), "bench did not verify every row");
    let used = bench["registrar"].as_str().context("bench names no registrar")?;
    ensure!(doctor["registrar"] == used, "doctor names {}, bench used {used}", doctor["registrar"]);
    if used == "io_uring" {
        ensure!(!lacking.contains(&used), "bench claims to use io_uring, which is refused");
    } else {
        ensure!(notes.contains(&format!("Fell back to {used}")), "bench used {used} silently");
    }
    Ok(())
}
