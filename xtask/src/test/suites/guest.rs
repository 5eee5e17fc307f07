//! Every ignored test with `guest` in its path, in one boot of the guest.

use std::process::Command;

use anyhow::Result;

use super::xtask;
use crate::cargo::Executable;
use crate::guest::{self, quote, quote_path};
use crate::host;
use crate::test::Run;

const SELECTION: [&str; 2] = ["--ignored", "guest"];

pub fn tests(run: &mut Run) -> Result<()> {
    if !run.can(guest::prepare().map(drop)) {
        return Ok(());
    }
    let (build, mut chosen) = (run.build()?, Vec::new());
    for test in build.tests() {
        let listed = host::output(Command::new(&test.path).arg("--list").args(SELECTION))?;
        chosen.extend(listed.lines().any(|line| line.ends_with(": test")).then_some(test));
    }
    run.tests("in the guest", &mut boot("x86_64", chosen, &SELECTION)?);
    Ok(())
}

/// One boot of the guest of that architecture, in which each of `tests` runs with `arguments`.
pub fn boot<'a>(
    arch: &str,
    tests: impl IntoIterator<Item = &'a Executable>,
    arguments: &[&str],
) -> Result<Command> {
    let arguments = Vec::from_iter(arguments.iter().map(|word| quote(word))).join(" ");
    let mut boot = with_time_limit(arch);
    let mut script = "status=0\n".to_owned();
    for test in tests {
        let (package, binary) = (quote_path(&test.package)?, quote_path(&test.path)?);
        script += &format!("cd {package} && {binary} {arguments} || status=1\n");
        // Cargo may be set to keep test binaries outside the target folder.
        boot.arg("--share").args(test.path.parent());
    }
    boot.arg(script + "exit $status");
    Ok(boot)
}

/// `cargo xtask guest` with the step's time limit, which the guest's own could cut short.
pub fn with_time_limit(arch: &str) -> Command {
    let mut boot = xtask(["guest", "--arch", arch]);
    boot.args(host::TIME_LIMIT.get().map(|limit| format!("--timeout={}", limit.as_secs())));
    boot
}
