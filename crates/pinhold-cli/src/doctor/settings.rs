//! The `PINHOLD_*` variables.

use anyhow::Result;
use pinhold::Setting;
use serde_json::{Value, json};

use super::finding::Finding;
use crate::output;

pub(super) fn check() -> Finding {
    let settings = Setting::all();
    let wrong = || settings.iter().filter(|setting| setting.problem().is_some());
    let names = Vec::from_iter(wrong().map(|setting| setting.name().escape_debug().to_string()));
    let detail = format!("a mistake in {}", names.join(", "));
    let fix = Vec::from_iter(wrong().filter_map(Setting::problem)).join(" ");
    let finding = if wrong().any(|setting| setting.about().is_some()) {
        Finding::missing(detail + ", so no domain can be built", fix)
    } else if !names.is_empty() {
        Finding::limited(detail, fix)
    } else {
        let set = settings.iter().filter(|setting| setting.value().is_some()).count();
        Finding::ok(format!("{set} of {} set", settings.len()))
    };
    let entry = |it: &Setting| json!({ "name": it.name(), "about": it.about(), "value": it.value(), "problem": it.problem() });
    finding.with(json!({ "variables": Value::from_iter(settings.iter().map(entry)) }))
}

pub(super) fn list() -> Result<()> {
    output::print("")?;
    for setting in Setting::all() {
        if let Some(about) = setting.about() {
            let value = setting.value().map_or("unset".into(), |value| format!("{value:?}"));
            output::print(format_args!("{:<26} {value:<10} {about}", setting.name()))?;
        }
    }
    Ok(())
}
