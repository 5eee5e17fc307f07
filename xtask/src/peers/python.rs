//! The Python package's rows.

use anyhow::Result;

use super::{Bench, cgroup};
use crate::python::{self, Environment};
use crate::{conda, host};

pub fn measure(bench: &mut Bench) -> Result<()> {
    let (tools, site) = (Environment::tools()?, python::target()?.join("release-site"));
    eprintln!("Building the Python package");
    host::output(&mut tools.install(".", "release", &site)?)?;
    bench.rows(tools.python(["peers/python/rows.py"]).env("PYTHONPATH", &site))?;
    conda::check_machine("torch")?;
    let torch = Environment::with_torch()?;
    bench.rows(torch.python(["peers/python/loader.py"]).env("PYTHONPATH", &site))?;
    let mut disk = torch.python(["peers/python/disk.py"]);
    cgroup::with_own_memory(disk.env("PYTHONPATH", site), |disk| bench.rows(disk))
}
