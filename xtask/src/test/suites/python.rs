//! The Python package: its linters, both ways to install it, and its tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::{manual, xtask};
use crate::python::{self, Environment};
use crate::test::Run;
use crate::{conda, host, install};

const PYTEST: [&str; 3] = ["-m", "pytest", "--quiet"];
/// These run with the frameworks.
const TORCH_TESTS: [&str; 4] = [
    "crates/pinhold-py/tests/test_torch.py",
    "crates/pinhold-py/tests/test_torch_dataset.py",
    "crates/pinhold-py/tests/test_loader_jobs.py",
    "crates/pinhold-py/tests/test_loader_soak.py",
];
/// These run with the oldest torch, and with the newest.
const LOADER_TESTS: [&str; 5] = [
    "crates/pinhold-py/tests/test_loader.py",
    "crates/pinhold-py/tests/test_loader_device.py",
    "crates/pinhold-py/tests/test_loader_disk.py",
    "crates/pinhold-py/tests/test_loader_fill.py",
    "crates/pinhold-py/tests/test_loader_memory.py",
];

pub fn all(run: &mut Run) -> Result<()> {
    if let Err(lack) = python::check_machine() {
        run.skip(lack);
        return Ok(());
    }
    let tools = Environment::tools()?;
    run.step("ruff check", &mut tools.python(["-m", "ruff", "check"]));
    run.step("ruff format", &mut tools.python(["-m", "ruff", "format", "--check"]));
    run.step("mypy", &mut tools.python(["-m", "mypy"]));

    // The dev profile builds several times as fast, and checks for overflow.
    let site = python::target()?.join("site");
    install_from_git(run, &tools, &site)?;
    if run.step("pip install .", &mut tools.install(".", "dev", &site)?).is_none() {
        return Ok(());
    }
    let licences = site.join(format!("pinhold-{}.dist-info/licenses", install::VERSION));
    if !install::LICENCES.iter().all(|licence| licences.join(licence).exists()) {
        run.fail("the package lacks a licence, or its version is not the library's");
    }
    let ignored = TORCH_TESTS.into_iter().chain(LOADER_TESTS).flat_map(|file| ["--ignore", file]);
    test(run, "pytest", tools.python(PYTEST.into_iter().chain(ignored)), &site);
    if !run.can(conda::check_machine("torch").context("the tests with torch")) {
        return Ok(());
    }
    let torch = Environment::with_torch()?;
    test(run, "pytest with torch", torch.python(PYTEST.into_iter().chain(TORCH_TESTS)), &site);
    examples(run, &torch, &site)?;
    loader(run, &site)
}

fn loader(run: &mut Run, site: &Path) -> Result<()> {
    let (oldest, newest) = (Environment::with_oldest_torch()?, Environment::with_newest_torch()?);
    for (age, torch) in [("oldest", &oldest), ("newest", &newest)] {
        let pytest = torch.python(PYTEST.into_iter().chain(LOADER_TESTS));
        test(run, &format!("the loader with the {age} torch"), pytest, site);
    }
    let python = newest.python(["crates/pinhold-py/tests/small_shm.py"]);
    let mut confined = xtask(["confined", "container", "--share"]);
    confined.arg(newest.prefix()).arg(python.get_program()).args(python.get_args());
    confined.current_dir(host::root());
    test(run, "the loader in a container", confined, site);
    Ok(())
}

/// The Python blocks of each page of the manual, as one script.
fn examples(run: &mut Run, torch: &Environment, site: &Path) -> Result<()> {
    for page in manual::pages()? {
        let mut script = String::new();
        for block in page.blocks.iter().filter(|block| block.language == "python") {
            // A traceback then gives the page's own line numbers.
            script += &"\n".repeat(block.line - 1 - script.lines().count());
            script += &block.text;
        }
        if !script.is_empty() {
            let folder = manual::folder_for_arenas()?;
            let file = folder.path().join("page.py");
            fs::write(&file, script)?;
            let mut python = torch.python([]);
            python.arg(file).current_dir(&folder).env("PINHOLD_DIR", folder.path());
            test(run, &page.name, python, site);
        }
    }
    Ok(())
}

/// This builds the last commit, and so finds a file that the package needs and git lacks.
fn install_from_git(run: &mut Run, tools: &Environment, site: &Path) -> Result<()> {
    if !host::root().join(".git").exists() {
        run.skip("pip install git+file: this is no git checkout");
        return Ok(());
    }
    let source = format!("git+file://{}", host::root().display());
    if run.step("pip install git+file", &mut tools.install(&source, "dev", site)?).is_some() {
        let mut command = Command::new(site.join("bin/pinhold"));
        run.step("its command", command.arg("--version").env("PYTHONPATH", site));
    }
    Ok(())
}

/// pytest fails by itself if no test ran.
fn test(run: &mut Run, name: &str, mut python: Command, site: &Path) {
    run.step(name, python.env("PYTHONPATH", site));
}
