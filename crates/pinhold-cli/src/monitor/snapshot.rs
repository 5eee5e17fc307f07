//! Reading the machine's arenas, pools and caches. Nothing stays open between two snapshots, so an
//! arena that is removed gives its memory back.

use std::collections::HashMap;
use std::time::{Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use pinhold::arena::ArenaBuilder;
use pinhold::metrics::{ProcessMetrics, SubjectMetrics};
use pinhold::{Arena, ErrorKind};
use serde_json::{Map, Value, json};

use super::contents;
use crate::arena::disk;

/// Walking an arena's contents takes at most about this share of the time.
const SHARE_OF_TIME: u32 = 10;
/// A process writes twice a second, so one that is this late does not run.
const SILENT_MS: u64 = 3000;

pub(super) struct Sampler {
    owner: Option<u32>,
    /// By an arena's name and id, which a copy of its file shares: the contents that were last walked,
    /// and when the next walk is due.
    walks: HashMap<(String, u64), (Map<String, Value>, Instant)>,
}

fn now_ms() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}

impl Sampler {
    pub(super) fn new(owner: Option<u32>) -> Self {
        Self { owner, walks: HashMap::new() }
    }

    pub(super) fn sample(&mut self) -> Result<Value> {
        let mut earlier = Self { walks: std::mem::take(&mut self.walks), ..*self };
        let mut arenas = Vec::new();
        for name in Arena::list()? {
            match self.arena(&name, &mut earlier) {
                Ok(arena) => arenas.push(arena),
                // The arena was removed meanwhile.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => arenas.push(json!({ "name": name, "error": error.to_string() })),
            }
        }
        let (mut processes, mut errors) = (Vec::new(), Vec::new());
        for found in pinhold::metrics::read_all().context("cannot list the files of metrics")? {
            found.map_or_else(|error| errors.push(error), |process| processes.push(process));
        }
        processes.sort_by_key(|process| (process.pid, process.subjects.first().map(|it| it.id)));
        let all = |kind| {
            let of_kind = |process: &ProcessMetrics| {
                let subjects = process.subjects.iter().filter(|it| it.kind == kind);
                Vec::from_iter(subjects.map(|it| subject(process, it)))
            };
            Value::from_iter(processes.iter().flat_map(of_kind))
        };
        Ok(json!({
            "time_ms": now_ms(),
            "arenas": arenas,
            "pools": all("pool"),
            "caches": all("cache"),
            "errors": errors,
        }))
    }

    fn arena(&mut self, name: &str, earlier: &mut Self) -> pinhold::Result<Value> {
        let builder = self.owner.into_iter().fold(Arena::builder(name), ArenaBuilder::owner);
        let (start, observer) = (Instant::now(), builder.observe()?);
        let (id, counters) = (observer.id(), observer.counters()?);
        let mut arena = json!({
            "name": name,
            "id": format!("{id:016x}"),
            "time_ms": now_ms(),
            "size": observer.size(),
            "capacity": observer.capacity(),
            "keys": counters.keys(),
            "hits": counters.hits(),
            "misses": counters.misses(),
            "evictions": counters.evictions(),
            "disk": observer.disk_stats()?.as_ref().map(disk::counts),
        });
        let key = (name.to_owned(), id);
        let (contents, due) = match earlier.walks.remove(&key).filter(|(_, due)| start < *due) {
            Some(recent) => recent,
            None => {
                let contents = contents::of(&observer)?;
                // Unmapping the pages that the walk has touched is a part of its cost.
                drop(observer);
                (contents, start + start.elapsed() * SHARE_OF_TIME)
            }
        };
        contents.iter().for_each(|(field, value)| arena[field] = value.clone());
        self.walks.insert(key, (contents, due));
        Ok(arena)
    }
}

fn subject(process: &ProcessMetrics, subject: &SubjectMetrics) -> Value {
    let mut entry = json!({
        "name": Some(&subject.name).filter(|name| !name.is_empty()),
        "id": format!("{:016x}", subject.id),
        "pid": process.pid,
        "program": process.program,
        "time_ms": process.time_ms,
    });
    subject.figures.iter().for_each(|(name, value)| entry[name] = (*value).into());
    entry
}

/// The elements of a list in an object. A missing list has none.
pub(super) fn list<'a>(object: &'a Value, field: &str) -> &'a [Value] {
    object[field].as_array().map_or(&[], Vec::as_slice)
}

/// For how many milliseconds the process of a pool or a cache has written nothing.
pub(super) fn age_ms(snapshot: &Value, entry: &Value) -> Option<u64> {
    Some(snapshot["time_ms"].as_u64()?.saturating_sub(entry["time_ms"].as_u64()?))
}

pub(super) fn is_silent(snapshot: &Value, entry: &Value) -> bool {
    entry["pid"].is_u64() && age_ms(snapshot, entry) > Some(SILENT_MS)
}

/// What could not be read, and which figures are old.
pub(super) fn warnings(snapshot: &Value) -> Vec<String> {
    let errors = list(snapshot, "arenas").iter().map(|arena| &arena["error"]);
    let errors = errors.chain(list(snapshot, "errors")).filter_map(Value::as_str);
    let subjects = list(snapshot, "pools").iter().chain(list(snapshot, "caches"));
    let mut silent = Vec::from_iter(subjects.filter(|it| is_silent(snapshot, it)).map(|it| {
        let (pid, seconds) = (&it["pid"], age_ms(snapshot, it).unwrap_or(0) / 1000);
        format!("the figures of process {pid} are {seconds} s old. It may be stopped.")
    }));
    silent.sort();
    silent.dedup();
    errors.map(String::from).chain(silent).collect()
}
