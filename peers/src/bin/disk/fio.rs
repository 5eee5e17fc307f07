//! What the device gives to fio, which has no keys, no checksums and no copy.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Microseconds for each read of `len` bytes, with as many in flight as pinhold has at most.
pub fn random_reads(file: &Path, len: usize, seconds: f64) -> Result<f64> {
    let mut fio = Command::new("fio");
    fio.args([
        "--name=reads",
        "--rw=randread",
        "--direct=1",
        "--ioengine=io_uring",
        "--iodepth=64",
    ]);
    fio.args(["--fixedbufs", "--registerfiles", "--gtod_reduce=1", "--output-format=json"]);
    fio.args(["--iodepth_batch_submit=64", "--iodepth_batch_complete_max=64"]);
    fio.args([format!("--bs={len}"), format!("--runtime={}ms", seconds * 1000.0)]);
    let output =
        fio.arg("--filename").arg(file).output().context("cannot run fio (apt-get install fio)")?;
    ensure!(output.status.success(), "fio failed: {}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout)?;
    Ok(1e6 / report["jobs"][0]["read"]["iops"].as_f64().context("fio gave no rate")?)
}
