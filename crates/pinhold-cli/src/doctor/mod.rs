//! `pinhold doctor`: what this machine offers. Where it can, a check tries the real thing.

mod devices;
mod kernel;
pub(crate) mod memory;
mod neighbours;
mod settings;

use anyhow::Result;
use serde_json::{Value, json};

use crate::output;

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
];

struct Finding {
    status: &'static str,
    detail: String,
    fix: Option<String>,
    /// The figures in `detail`, for programs.
    facts: Value,
}

impl Finding {
    fn ok(detail: impl Into<String>) -> Self {
        Self { status: "ok", detail: detail.into(), fix: None, facts: json!({}) }
    }

    /// It works, but will hold a large job back.
    fn limited(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: "limited", fix: Some(fix.into()), ..Self::ok(detail) }
    }

    fn missing(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: "missing", ..Self::limited(detail, fix) }
    }

    /// From one of pinhold's errors, whose first sentence is the cause and whose rest is the fix.
    fn refused(error: &dyn std::fmt::Display, general_fix: &str) -> Self {
        let message = format!("{error:#}");
        let (cause, fix) = message.split_once(". ").unwrap_or((&message, general_fix));
        Self::missing(cause, fix)
    }

    fn with(self, facts: Value) -> Self {
        Self { facts, ..self }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let findings = CHECKS.iter().map(|(name, check)| (name, check()));
    let registrar = crate::bench::default_registrar();
    if options.json {
        let entry = |(name, Finding { status, detail, fix, facts })| json!({ "name": name, "status": status, "detail": detail, "fix": fix, "facts": facts });
        let checks: Vec<_> = findings.map(entry).collect();
        return output::print_json(&json!({ "registrar": registrar, "checks": checks }));
    }
    for (name, Finding { status, detail, fix, .. }) in findings {
        output::print(format_args!("{name:<12} {status:<8} {detail}"))?;
        if let Some(fix) = fix {
            output::print(format_args!("{:<21} Fix: {fix}", ""))?;
        }
    }
    settings::list()?;
    output::print(match registrar {
        Some("io_uring") => "\n`pinhold bench` will use io_uring.".into(),
        Some(other) => format!("\n`pinhold bench` will fall back to {other}."),
        None => "\nNo registrar works here.".into(),
    })
}
