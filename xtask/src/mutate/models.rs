//! The loom models, built once from a copy of the library that has every mutant behind a switch.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::sites::{Mutant, with_switches};
use crate::cargo::{self, Build};
use crate::host;

pub const SOURCE: &str = "crates/pinhold/src";

/// One test, and what it did on the unchanged library.
pub struct Model {
    pub name: String,
    program: PathBuf,
    took: Duration,
    /// The numbers of the mutants whose places it runs.
    pub reaches: BTreeSet<usize>,
}

/// The models whose names have `filter`, quickest first. It fails unless all of them pass.
pub fn build(mutants: &[Mutant], filter: &str) -> Result<Vec<Model>> {
    let copy = host::target()?.join("mutants");
    write_copy(&copy, mutants)?;
    let mut test = cargo::with_loom("test")?;
    // Cargo would take the copy's build for the library's own, so each has its own target folder.
    test.args(["--no-run", "--quiet"])
        .env("CARGO_TARGET_DIR", copy.join("target"))
        .current_dir(copy);
    let build = Build::by(&mut test)?;
    let program = &build.tests().next().context("the build has no tests")?.path;
    let listed = host::output(Command::new(program).args(["loom", "--list", "--format=terse"]))?;
    let names = listed.lines().filter_map(|line| line.strip_suffix(": test"));
    let measure = |name: &str| {
        let start = Instant::now();
        let printed = host::output(Command::new(program).args([name, "--exact", "--nocapture"]))
            .with_context(|| format!("{name} fails on the unchanged library"))?;
        println!("{name} passes in {:.1?}", start.elapsed());
        let numbers =
            printed.lines().filter_map(|line| line.strip_prefix("reached ")?.parse().ok());
        let (name, program) = (name.to_owned(), program.clone());
        Ok(Model { name, program, took: start.elapsed(), reaches: numbers.collect() })
    };
    let mut models =
        names.filter(|it| it.contains(filter)).map(measure).collect::<Result<Vec<_>>>()?;
    ensure!(!models.is_empty(), "no model has {filter:?} in its name");
    models.sort_by_key(|model| model.took);
    Ok(models)
}

/// Files that have not changed are not written, so cargo builds them only once.
fn write_copy(copy: &Path, mutants: &[Mutant]) -> Result<()> {
    for part in ["Cargo.toml", "Cargo.lock", "crates", "xtask"] {
        let entries = WalkDir::new(host::root().join(part)).follow_links(true).into_iter();
        for entry in entries.filter_entry(|entry| entry.file_name() != "target") {
            let entry = entry?;
            let name = entry.path().strip_prefix(host::root())?;
            if entry.file_type().is_file() {
                let mut bytes = fs::read(entry.path())?;
                if let Ok(file) = name.strip_prefix(SOURCE) {
                    bytes = switched(file, &String::from_utf8(bytes)?, mutants).into();
                }
                let to = copy.join(name);
                if fs::read(&to).ok().as_ref() != Some(&bytes) {
                    fs::create_dir_all(to.parent().unwrap_or(copy))?;
                    fs::write(to, bytes)?;
                }
            }
        }
    }
    // A module that has become a folder, or the reverse, must not stay behind as both.
    for entry in WalkDir::new(copy.join(SOURCE)) {
        let entry = entry?;
        if entry.file_type().is_file()
            && !host::root().join(entry.path().strip_prefix(copy)?).exists()
        {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn switched(file: &Path, text: &str, mutants: &[Mutant]) -> String {
    let own = Vec::from_iter(mutants.iter().enumerate().filter(|(_, it)| it.file == file));
    let text = with_switches(text, &own);
    match file == Path::new("lib.rs") {
        // The switches add parentheses that the compiler would warn of.
        true => format!("#![allow(unused_parens)] {text}{}", include_str!("switch.rs.in")),
        false => text,
    }
}

impl Model {
    /// Whether it fails with that mutant. One that never ends is stopped, and is an error.
    pub fn kills(&self, mutant: usize) -> Result<bool> {
        const TIMED_OUT: i32 = 124;
        let limit = (self.took * 30).as_secs() + 60;
        let mut run = host::command("timeout");
        run.arg(limit.to_string()).arg(&self.program).args([&self.name, "--exact"]);
        let status =
            run.env("MUTANT", mutant.to_string()).env("RUST_BACKTRACE", "0").output()?.status;
        ensure!(status.code() != Some(TIMED_OUT), "{} did not end within {limit} s", self.name);
        Ok(!status.success())
    }
}
