//! The released command, built from this repository's history, beside today's clients.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::test::Run;
use crate::{cargo, host};

/// The first release, whose clients must be able to share an arena with all later ones.
const RELEASE: &str = "8191ea7a7633717d8a3786628b77382bbb794771";

pub fn shared(run: &mut Run) -> Result<()> {
    let released = command()?;
    run.build()?;
    let mut test = cargo::on_everything("test");
    test.args(["--test", "cli", "--", "--ignored", "--test-threads=1", "released::"]);
    run.tests("one arena for both releases", test.env("RELEASED_PINHOLD", released));
    Ok(())
}

/// The released command. It is a debug build, whose longer stays in locks give kills more to hit.
pub fn command() -> Result<PathBuf> {
    let folder = host::cached(&format!("release-{RELEASE}"), |folder| {
        let (source, target) = (folder.join("source"), folder.join("source/target"));
        fs::create_dir_all(&source)?;
        let mut archive = host::command("git");
        archive.args(["archive", RELEASE, "--output"]).arg(source.join("all.tar"));
        host::output(archive.current_dir(host::root())).with_context(|| {
            format!(
                "cannot get the release, commit {RELEASE}, from this repository's history. Use a \
                 full clone (git fetch --unshallow)"
            )
        })?;
        host::output(host::command("tar").args(["-xf", "all.tar"]).current_dir(&source))?;
        let mut build = cargo::command(["build", "--locked", "--package", "pinhold-cli"]);
        host::output(build.current_dir(&source).env("CARGO_TARGET_DIR", &target))?;
        fs::rename(target.join("debug/pinhold"), folder.join("pinhold"))?;
        Ok(fs::remove_dir_all(source)?)
    })?;
    Ok(folder.join("pinhold"))
}
