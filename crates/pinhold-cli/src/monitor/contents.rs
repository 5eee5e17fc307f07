//! The figures of an arena that take a walk over its blocks and keys: its fill, clients and datasets.

use std::collections::BTreeMap;

use percent_encoding::percent_decode;
use pinhold::arena::Observer;
use serde_json::{Map, Value, json};

use crate::arena::{datasets, stat};

/// A sample of a dataset without a name has this, its job's token, a `/`, and more.
const JOB_PREFIX: &[u8] = b"py1.job:";
/// The end of a job's token is random, and this long.
const JOB_ID_LEN: usize = 16;

#[derive(Clone, Copy, Default)]
struct Samples {
    count: usize,
    bytes: usize,
}

/// By the start of their keys.
#[derive(Default)]
struct Datasets(BTreeMap<Vec<u8>, Samples>);

impl Datasets {
    fn add(&mut self, key: &[u8], value_len: usize) {
        if !key.starts_with(datasets::PREFIX) && !key.starts_with(JOB_PREFIX) {
            return;
        }
        let start = key.split(|&byte| byte == b'/').next().unwrap_or(key);
        let samples = match self.0.get_mut(start) {
            Some(samples) => samples,
            None => self.0.entry(start.to_vec()).or_default(),
        };
        samples.count += 1;
        samples.bytes = samples.bytes.saturating_add(value_len);
    }
}

fn datasets_of(observer: &Observer) -> pinhold::Result<Value> {
    let (mut in_memory, mut on_disk) = (Datasets::default(), Datasets::default());
    observer.keys_in_memory(|key, len| in_memory.add(key, len));
    let is_listed = observer.keys_on_disk(|key, len| on_disk.add(key, len))?;
    // The folder of a disk may be out of sight, as it is from another container.
    let is_whole = is_listed || observer.disk_stats()?.is_none();
    let entry = |(start, samples): (&Vec<u8>, &Samples)| {
        let name = start.strip_prefix(datasets::PREFIX);
        let token = start.strip_prefix(JOB_PREFIX);
        json!({
            "name": name.map(|name| percent_decode(name).decode_utf8_lossy()),
            "job": token.map(|it| String::from_utf8_lossy(&it[it.len().saturating_sub(JOB_ID_LEN)..])),
            "samples": is_whole.then_some(samples.count),
            "bytes": is_whole.then_some(samples.bytes),
            "samples_in_memory": in_memory.0.get(start).map_or(0, |it| it.count),
        })
    };
    Ok(if is_listed { &on_disk } else { &in_memory }.0.iter().map(entry).collect())
}

pub(super) fn of(observer: &Observer) -> pinhold::Result<Map<String, Value>> {
    let stats = observer.stats()?;
    let fields = [
        ("used_bytes", observer.capacity().saturating_sub(stats.free_bytes()).into()),
        ("keyed_bytes", stats.keyed_bytes().into()),
        ("largest_free_run", stats.largest_free_run().into()),
        ("max_clients", stats.max_clients().into()),
        ("clients", stat::clients(&stats)),
        ("datasets", datasets_of(observer)?),
    ];
    Ok(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
}
