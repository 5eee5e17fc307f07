//! The devices that memory can be registered with.

use pinhold::registrar::{Verbs, VerbsDevice};
use serde_json::json;

use super::finding::Finding;
use crate::bench::trial;

pub(super) fn rdma() -> Finding {
    const FIX: &str = "Check the driver, `rdma link` and the memlock limit.";
    let devices = Verbs::devices().unwrap_or_default();
    let trials: Vec<_> = devices.iter().map(|device| trial::verbs(Some(device.name()))).collect();
    let in_words = |(device, trial): (&VerbsDevice, &anyhow::Result<()>)| {
        let node = device.numa_node().map_or("no NUMA node".into(), |n| format!("NUMA node {n}"));
        let state =
            trial.as_ref().map_or_else(|e| Finding::refused(e, FIX).detail, |()| "works".into());
        format!("{} ({node}): {state}", device.name().escape_debug())
    };
    let detail = devices.iter().zip(&trials).map(in_words).collect::<Vec<_>>().join("; ");
    let fix = trials.iter().find_map(|trial| Finding::refused(trial.as_ref().err()?, FIX).fix);
    let finding = match fix {
        // The library's error says whether it is the library that is missing, or a device.
        None if devices.is_empty() => match Verbs::open_first() {
            Err(error) => Finding::refused(&error, FIX),
            Ok(_) => Finding::missing("the list of devices changed meanwhile", "Run this again."),
        },
        None => Finding::ok(detail),
        Some(fix) if trials.iter().any(Result::is_ok) => Finding::limited(detail, fix),
        Some(fix) => Finding::missing(detail, fix),
    };
    let facts = devices.iter().zip(&trials).map(|(device, trial)| {
        json!({ "name": device.name(), "numa_node": device.numa_node(), "works": trial.is_ok() })
    });
    finding.with(json!({ "devices": facts.collect::<Vec<_>>() }))
}

pub(super) fn io_uring() -> Finding {
    match trial::io_uring() {
        Ok(()) => Finding::ok("fixed buffers work"),
        Err(error) => {
            Finding::refused(&error, "Use Linux 5.13 or later, and raise the memlock limit.")
        }
    }
}
