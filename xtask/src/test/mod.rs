//! Runs the suites one after another, whatever fails, and ends with a summary.

mod run;
mod suites;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};

use crate::host;
use run::{Findings, LeftOut, Run};
use suites::SUITES;

/// A set of checks that can be asked for by name.
struct Suite {
    name: &'static str,
    about: &'static str,
    /// An error fails the suite, and so does a failed [`Run::step`].
    run: fn(&mut Run) -> Result<()>,
}

#[derive(clap::Args)]
pub struct Args {
    /// Fail if a suite or a test cannot run on this machine
    #[arg(long)]
    strict: bool,
    /// Also run the tests that are slow under AddressSanitizer or emulation
    #[arg(long)]
    thorough: bool,
    /// Stop and fail any step that takes longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    step_limit: u32,
    /// The suites to run; all of them if none is named
    #[arg(value_name = "SUITE", value_parser = suite_names())]
    suites: Vec<String>,
}

fn suite_names() -> PossibleValuesParser {
    SUITES.iter().map(|suite| PossibleValue::new(suite.name).help(suite.about)).into()
}

pub fn main(args: &Args) -> ExitCode {
    let is_chosen = |suite: &&Suite| {
        args.suites.is_empty() || args.suites.iter().any(|name| name == suite.name)
    };
    let step_limit = *host::TIME_LIMIT.get_or_init(|| Duration::from_secs(args.step_limit.into()));
    let mut run = Run::new(args.strict, step_limit);
    run.thorough = args.thorough;
    let mut reports = Vec::new();
    suites::ahead::prepare(SUITES.iter().filter(is_chosen).skip(1).map(|it| it.name).collect());
    for suite in SUITES.iter().filter(is_chosen) {
        println!("\n==== {}: {}", suite.name, suite.about);
        let start = Instant::now();
        let findings = run.suite(suite.run);
        reports.push(Report { name: suite.name, time: start.elapsed(), findings });
    }
    print!("\n==== summary\n{}", summary(&reports));
    let failed = reports.iter().any(|report| report.verdict() == Verdict::Failed);
    if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

struct Report {
    name: &'static str,
    time: Duration,
    findings: Findings,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Passed,
    Failed,
    NotRun,
}

impl Report {
    fn verdict(&self) -> Verdict {
        match &self.findings {
            Findings { failures, .. } if !failures.is_empty() => Verdict::Failed,
            Findings { steps: 0, .. } => Verdict::NotRun,
            _ => Verdict::Passed,
        }
    }
}

fn summary(reports: &[Report]) -> String {
    let mut text = String::new();
    for report @ Report { name, time, findings } in reports {
        let verdict = match report.verdict() {
            Verdict::Passed => "ok",
            Verdict::Failed => "FAILED",
            Verdict::NotRun => "not run",
        };
        text += &format!("{verdict:8}{name:12}{:4} s", time.as_secs());
        if findings.tests_passed > 0 {
            text += &format!("{:6} passed", findings.tests_passed);
        }
        text += "\n";
        let Findings { failures, skips, left_out, .. } = findings;
        for (label, lines) in [("failed", failures), ("skipped", skips), ("left out", left_out)] {
            text.extend(lines.iter().map(|line| format!("{:10}{label}: {line}\n", "")));
        }
    }
    let [passed, failed, skipped] = [Verdict::Passed, Verdict::Failed, Verdict::NotRun]
        .map(|verdict| reports.iter().filter(|report| report.verdict() == verdict).count());
    text + &format!("suites: {passed} passed, {failed} failed, {skipped} skipped\n")
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    fn shell(script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec >&2; {script}")]);
        shell
    }

    fn summarise(strict: bool, suite: fn(&mut Run) -> Result<()>) -> Vec<String> {
        summarise_run(Run::silent(strict, Duration::from_secs(600)), suite)
    }

    fn summarise_run(mut run: Run, suite: fn(&mut Run) -> Result<()>) -> Vec<String> {
        let findings = run.suite(suite);
        let text = summary(&[Report { name: "demo", time: Duration::ZERO, findings }]);
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }

    #[test]
    fn a_suite_goes_on_after_a_failure_and_names_it() {
        let summary = summarise(false, |run| {
            run.step("first", &mut shell("echo 'test pool::grows ... FAILED'; exit 101"));
            run.step("second", &mut shell("echo 'test result: ok. 3 passed; 0 failed'"));
            anyhow::bail!("third")
        });
        let expected = [
            "FAILED demo 0 s 3 passed",
            "failed: first (exit status: 101)",
            "failed: pool::grows",
            "failed: third",
            "suites: 0 passed, 1 failed, 0 skipped",
        ];
        assert_eq!(summary, expected);
    }

    #[test]
    fn a_step_that_hangs_is_stopped_and_its_tests_are_named() {
        const HANGS: &str = "
            echo 'test slow has been running for over 60 seconds'
            echo 'test stuck has been running for over 60 seconds'
            echo 'test slow ... ok'
            printf 'test last ... '
            sleep 1000 & sleep 1000";
        let mut other = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        // The unfinished line arrives only once both sleepers are dead.
        let summary = summarise_run(Run::silent(false, Duration::from_secs(3)), |run| {
            assert!(run.step("tests", &mut shell(HANGS)).is_none());
            Ok(())
        });
        let expected = [
            "FAILED demo 0 s",
            "failed: tests was stopped after 3 s (see --step-limit)",
            "failed: stuck did not end",
            "failed: last did not end",
        ];
        assert_eq!(summary[..4], expected);
        assert!(other.wait().unwrap().success(), "a process outside the step was killed");
    }

    #[test]
    fn a_skipped_test_is_named_and_fails_only_when_strict() {
        fn suite(run: &mut Run) -> Result<()> {
            run.step("tests", &mut shell("echo 'test a ... SKIPPED a: no device'"));
            Ok(())
        }
        assert_eq!(summarise(false, suite)[..2], ["ok demo 0 s", "skipped: a: no device"]);
        assert_eq!(
            summarise(true, suite)[..2],
            ["FAILED demo 0 s", "failed: skipped: a: no device"]
        );
    }

    #[test]
    fn a_suite_that_cannot_run_is_named_and_fails_only_when_strict() {
        fn suite(run: &mut Run) -> Result<()> {
            run.skip("no QEMU");
            Ok(())
        }
        let expected =
            ["not run demo 0 s", "skipped: no QEMU", "suites: 0 passed, 0 failed, 1 skipped"];
        assert_eq!(summarise(false, suite), expected);
        assert_eq!(summarise(true, suite)[0], "FAILED demo 0 s");
    }

    #[test]
    fn tests_that_are_left_out_are_named() {
        let summary = summarise(true, |run| {
            let tests = [LeftOut::Cannot(&["a", "b"], "no heap"), LeftOut::Slow(&["c"])];
            assert_eq!(run.leave_out(&tests), ["--skip", "a", "--skip", "b", "--skip", "c"]);
            run.thorough = true;
            assert!(run.leave_out(&tests[1..]).is_empty());
            Ok(())
        });
        let expected = ["left out: a, b: no heap", "left out: c: slow here (see --thorough)"];
        assert_eq!(summary[1..3], expected);
    }

    #[test]
    fn a_step_of_tests_fails_if_none_ran() {
        let summary = summarise(false, |run| {
            run.tests("models", &mut shell("echo 'test result: ok. 0 passed; 0 failed'"));
            Ok(())
        });
        assert_eq!(summary[..2], ["FAILED demo 0 s", "failed: models: no test ran"]);
    }
}
