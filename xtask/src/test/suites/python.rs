//! The Python package: its linters, both ways to install it, and its tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::manual;
use crate::python::{self, Environment};
use crate::test::Run;
use crate::{conda, host, install};

const TORCH_TESTS: &str = "crates/pinhold-py/tests/test_torch.py";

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
    let pytest = tools.python(["-m", "pytest", "--quiet", "--ignore", TORCH_TESTS]);
    test(run, "pytest", pytest, &site);
    if !run.can(conda::check_machine("torch").context(TORCH_TESTS)) {
        return Ok(());
    }
    let torch = Environment::with_torch()?;
    test(run, "pytest with torch", torch.python(["-m", "pytest", "--quiet", TORCH_TESTS]), &site);
    examples(run, &torch, &site)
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
