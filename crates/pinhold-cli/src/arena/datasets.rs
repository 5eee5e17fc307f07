//! `datasets` and `drop-dataset`: the samples that Python's `CachedDataset` stores under a name.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};
use percent_encoding::percent_decode;
use pinhold::{Arena, ByteSize};
use serde_json::{Value, json};

use super::stat::table;
use super::values::escaped;
use crate::census::census;
use crate::output::{self, counted};

/// A sample's key is this, the dataset's name in percent-encoding, a `/`, and more.
pub(crate) const PREFIX: &[u8] = b"py1.dataset:";

pub(super) fn list(arena: &Arena, json: bool) -> Result<()> {
    let groups = census(arena, PREFIX, true)?;
    let datasets = groups.iter().map(|(name, group)| (percent_decode(name), group));
    if json {
        let entries = datasets.map(|(name, group)| {
            json!({ "name": name.decode_utf8_lossy(), "samples": group.keys, "bytes": group.bytes })
        });
        return output::print_json(&json!({ "datasets": entries.collect::<Value>() }));
    }
    if groups.is_empty() {
        output::tell("The arena has no named datasets.");
        return Ok(());
    }
    let rows = datasets.map(|(name, group)| {
        let name = escaped(&name.collect::<Vec<_>>());
        [name, group.keys.to_string(), ByteSize::new(group.bytes).to_string()]
    });
    output::print(table(["NAME", "SAMPLES", "SIZE"], rows))
}

pub(super) fn remove(arena: &Arena, dataset: &OsStr) -> Result<()> {
    let is_sample = |key: &[u8]| {
        let name = key.strip_prefix(PREFIX).and_then(|rest| rest.split(|&it| it == b'/').next());
        name.is_some_and(|name| percent_decode(name).eq(dataset.as_bytes().iter().copied()))
    };
    let mut removed = 0;
    for key in arena.keys() {
        let key = key?;
        removed += usize::from(is_sample(&key) && arena.remove_key(&key)?);
    }
    let (name, dataset) = (arena.name().unwrap_or_default(), escaped(dataset.as_bytes()));
    ensure!(
        removed > 0,
        "the arena {name:?} has no dataset \"{dataset}\". `pinhold arena datasets` lists them."
    );
    output::print(format_args!("Removed {} of {dataset}", counted(removed, "sample")))
}
