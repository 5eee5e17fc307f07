//! `pinhold doctor`: what this machine offers. Where it can, a check tries the real thing.

mod devices;
mod finding;
mod gpus;
mod kernel;
mod memory;
mod neighbours;
mod settings;

use anyhow::Result;
use serde_json::json;

use crate::bench::trial;
use crate::output;
use finding::Finding;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

type Check = fn() -> Finding;

const CHECKS: &[(&str, Check)] = &[
    ("memlock", memory::memlock),
    ("rdma", devices::rdma),
    ("io_uring", devices::io_uring),
    ("userfaultfd", kernel::userfaultfd),
    ("numa", kernel::numa),
    ("huge_pages", memory::huge_pages),
    ("shm", memory::shared_folder),
    ("settings", settings::check),
    ("neighbours", neighbours::check),
    ("cuda", gpus::cuda),
    ("gpu_direct", gpus::gpu_direct),
];

pub(crate) fn run(options: &Options) -> Result<()> {
    let findings = CHECKS.iter().map(|(name, check)| (name, check()));
    let registrar = trial::default_registrar();
    if options.json {
        let entry = |(name, Finding { status, detail, fix, facts })| json!({ "name": name, "status": status, "detail": detail, "fix": fix, "facts": facts });
        let checks: Vec<_> = findings.map(entry).collect();
        return output::print_json(&json!({ "registrar": registrar, "checks": checks }));
    }
    for (name, Finding { status, detail, fix, .. }) in findings {
        output::print(format_args!("{name:<12} {status:<8} {}", output::printable(&detail)))?;
        if let Some(fix) = fix {
            output::print(format_args!("{:<21} Fix: {}", "", output::printable(&fix)))?;
        }
    }
    settings::list()?;
    output::print(match registrar {
        Some("io_uring") => "\n`pinhold bench` will use io_uring.".into(),
        Some(other) => format!("\n`pinhold bench` will fall back to {other}."),
        None => "\nNo registrar works here.".into(),
    })
}
