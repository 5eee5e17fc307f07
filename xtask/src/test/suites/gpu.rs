//! CUDA without a GPU: the loader against NVIDIA's header and stub, and the bundle's programs
//! on the simulated driver. The Rust and Python tests on it are in their own suites.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::gpu::{self, Toolkit};
use crate::host;
use crate::test::Run;

pub fn all(run: &mut Run) -> Result<()> {
    if !run.can(Toolkit::check_machine()) {
        return Ok(());
    }
    let (toolkit, build) = (Toolkit::install()?, run.build()?);
    let is_the_librarys = |it: &&crate::cargo::Executable| it.package.ends_with("crates/pinhold");
    let tests = build.tests().filter(is_the_librarys).find(|test| test.name == "pinhold");
    let mut loader = Command::new(&tests.context("the library has no unit tests")?.path);
    loader.args(["--ignored", "registrar::cuda::"]);
    loader.env("CPATH", toolkit.headers()).env("CUDA_STUB", toolkit.stub());
    run.tests("the loader, against NVIDIA's header and stub", &mut loader);

    let folder = tempfile::tempdir()?;
    let fakes = folder.path().join("fakes");
    gpu::build_fakes(&fakes)?;
    toolkit.bundle_without_wheels(folder.path())?;
    let script = || {
        let mut script = Command::new("sh");
        script.arg(folder.path().join("run.sh")).arg("--driver-only");
        script.env("LD_LIBRARY_PATH", &fakes).env_remove("CUDA_VISIBLE_DEVICES");
        script
    };
    run.tests("the bundle, on the simulated driver", &mut script());
    run.check(|| {
        let output = host::finish(script().env("CUDA_VISIBLE_DEVICES", ""))?;
        let said = String::from_utf8_lossy(&output.stderr);
        let is_clear = said.starts_with("Nothing was tested: CUDA finds no GPU");
        ensure!(is_clear && !output.status.success(), "without a GPU, the bundle says: {said}");
        Ok(())
    });
    Ok(())
}
