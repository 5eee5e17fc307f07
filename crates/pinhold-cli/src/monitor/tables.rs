//! What the tables of `pinhold top` say.

use std::cmp::Reverse;
use std::collections::HashMap;

use pinhold::ByteSize;
use serde_json::Value;

use self::Cell::{Bytes, Count, Events, HitRate, Name, Share, Traffic};
use super::layout::Table;
use super::snapshot::{is_silent, list};
use crate::output::printable;

pub(super) const NOTHING: &str =
    "There are no arenas. To see a program's pools, run it with PINHOLD_METRICS=1.";

/// How a cell is made from fields of the JSON. Each field is a JSON pointer without its first `/`.
#[derive(Clone, Copy)]
enum Cell {
    Name(&'static str),
    Count(&'static str),
    Bytes(&'static str),
    /// The first field as a percentage of the second.
    Share(&'static str, &'static str),
    /// The sum of counters, in total or for each second.
    Events(&'static [&'static str]),
    /// The same for a counter of bytes.
    Traffic(&'static str),
    /// The hits as a percentage of these counters.
    HitRate(&'static [&'static str]),
}

type Columns = &'static [(&'static str, Cell)];

const LOOKUPS: &[&str] = &["hits", "misses"];
const REQUESTS: &[&str] = &["hits", "misses", "uncached"];

const ARENAS: Columns = &[
    ("ARENA", Name("name")),
    ("FILL", Share("used_bytes", "capacity")),
    ("SIZE", Bytes("size")),
    ("HITS", HitRate(LOOKUPS)),
    ("GETS", Events(LOOKUPS)),
    ("EVICTIONS", Events(&["evictions"])),
    ("KEYS", Count("keys")),
    ("CLIENTS", Count("alive")),
];

const DISKS: Columns = &[
    ("DISK OF", Name("name")),
    ("FILL", Share("disk/live_bytes", "disk/capacity")),
    ("SIZE", Bytes("disk/size")),
    ("READS", Events(&["disk/reads"])),
    ("WRITTEN", Traffic("disk/written_bytes")),
    ("IN MEMORY", Count("disk/keys_in_memory")),
    ("DAMAGED", Count("disk/damaged")),
];

const POOLS: Columns = &[
    ("POOL", Name("name")),
    ("PID", Count("pid")),
    ("IN USE", Bytes("used_bytes")),
    ("PINNED", Bytes("pinned_bytes")),
    ("BUFFERS", Count("used_buffers")),
    ("WAITERS", Count("waiters")),
    ("FAILURES", Events(&["failures"])),
    ("PROGRAM", Name("program")),
    ("TEMPORARY", Events(&["temporary"])),
    ("BUDGET", Bytes("budget_bytes")),
];

const CACHES: Columns = &[
    ("CACHE", Name("name")),
    ("PID", Count("pid")),
    ("HITS", HitRate(REQUESTS)),
    ("GETS", Events(REQUESTS)),
    ("PINNED", Bytes("pinned_bytes")),
    ("REGIONS", Count("regions")),
    ("EVICTIONS", Events(&["evictions"])),
    ("PROGRAM", Name("program")),
    ("UNCACHED", Events(&["uncached"])),
];

const DATASETS: Columns = &[
    ("DATASET", Name("name")),
    ("ARENA", Name("arena")),
    ("SAMPLES", Count("samples")),
    ("SIZE", Bytes("bytes")),
    ("IN MEMORY", Count("samples_in_memory")),
];

const CLIENTS: Columns = &[
    ("CLIENT OF", Name("arena")),
    ("PID", Count("pid")),
    ("STATE", Name("state")),
    ("OWNED", Bytes("owned_bytes")),
    ("BLOCKS", Count("blocks")),
    ("VIEWS", Count("views")),
];

/// By name and id, the two latest readings of each arena, pool and cache. A process's figures may be the same
/// reading in several snapshots.
#[derive(Default)]
pub(super) struct History(HashMap<String, (Value, Option<Value>)>);

impl History {
    fn key(entry: &Value) -> Option<String> {
        Some(format!("{}{}", entry["id"].as_str()?, entry["name"]))
    }

    pub(super) fn add(&mut self, snapshot: &Value) {
        let entries = ["arenas", "pools", "caches"].into_iter().flat_map(|it| list(snapshot, it));
        let readings = entries.filter(|entry| !is_silent(snapshot, entry)).filter_map(|entry| {
            let id = Self::key(entry)?;
            let readings = match self.0.remove(&id) {
                Some(known) if known.0["time_ms"] == entry["time_ms"] => known,
                known => (entry.clone(), known.map(|(latest, _)| latest)),
            };
            Some((id, readings))
        });
        self.0 = readings.collect();
    }

    fn before(&self, entry: &Value) -> Option<&Value> {
        self.0.get(&Self::key(entry)?)?.1.as_ref()
    }
}

fn number(entry: &Value, field: &str) -> Option<u64> {
    entry.pointer(&format!("/{field}"))?.as_u64()
}

/// It says 100% and 0% only where they are exact.
fn percentage(part: u64, whole: u64) -> Option<String> {
    let exact = 100.0 * part as f64 / whole as f64;
    let shown = if part == 0 || part >= whole { exact } else { exact.clamp(0.1, 99.9) };
    (whole > 0).then(|| format!("{shown:.1}%"))
}

impl Cell {
    /// With a `history`, counters are shown by how much they have grown since the reading before.
    fn text(self, entry: &Value, history: Option<&History>) -> Option<String> {
        let grown = |field: &str| match history {
            None => number(entry, field),
            Some(history) => {
                number(entry, field)?.checked_sub(number(history.before(entry)?, field)?)
            }
        };
        let sum = |fields: &[&str]| {
            fields.iter().try_fold(0, |sum: u64, field| Some(sum.saturating_add(grown(field)?)))
        };
        let rate = |count: u64| {
            Some(count as f64 * 1000.0 / grown("time_ms").filter(|&it| it > 0)? as f64)
        };
        let size = |bytes: u64| ByteSize::new(bytes as usize).to_string();
        match self {
            Name(field) => entry[field].as_str().map(printable),
            Count(field) => number(entry, field).map(|count| count.to_string()),
            Bytes(field) => number(entry, field).map(size),
            Share(part, whole) => percentage(number(entry, part)?, number(entry, whole)?),
            HitRate(all) => percentage(grown("hits")?, sum(all)?),
            Events(fields) if history.is_none() => sum(fields).map(|count| count.to_string()),
            Traffic(field) if history.is_none() => grown(field).map(size),
            // A rare event is rounded up, so that it shows.
            Events(fields) => rate(sum(fields)?).map(|rate| format!("{}/s", rate.ceil())),
            Traffic(field) => rate(grown(field)?).map(|rate| format!("{}/s", size(rate as u64))),
        }
    }
}

fn table(columns: Columns, entries: &[Value], history: Option<&History>) -> Option<Table> {
    let row = |entry| {
        columns.iter().map(|(_, cell)| cell.text(entry, history).unwrap_or("-".into())).collect()
    };
    let head = columns.iter().map(|&(head, _)| head.into()).collect();
    (!entries.is_empty()).then(|| Table {
        has_names: columns.iter().map(|(_, cell)| matches!(cell, Name(_))).collect(),
        rows: [head].into_iter().chain(entries.iter().map(row)).collect(),
    })
}

/// The tables that have rows. With a `history` they show rates, and otherwise totals.
pub(super) fn of(snapshot: &Value, history: Option<&History>) -> Vec<Table> {
    let (mut arenas, mut datasets, mut clients) =
        (list(snapshot, "arenas").to_vec(), vec![], vec![]);
    for arena in arenas.iter_mut().filter(|arena| arena["error"].is_null()) {
        let mut alive = 0;
        for mut client in list(arena, "clients").iter().cloned() {
            alive += u64::from(client["alive"] == true);
            client["state"] = if client["alive"] == true { "alive" } else { "dead" }.into();
            client["arena"] = arena["name"].clone();
            clients.push(client);
        }
        for mut dataset in list(arena, "datasets").iter().cloned() {
            if let Some(job) = dataset["job"].as_str() {
                dataset["name"] = format!("(job {job})").into();
            }
            dataset["arena"] = arena["name"].clone();
            datasets.push(dataset);
        }
        arena["alive"] = alive.into();
    }
    // A screen may have room for only the first rows.
    clients.sort_by_key(|client| Reverse(number(client, "owned_bytes")));
    let disks = Vec::from_iter(arenas.iter().filter(|arena| !arena["disk"].is_null()).cloned());
    let all: [(_, &[Value]); 6] = [
        (ARENAS, &arenas),
        (DISKS, &disks),
        (POOLS, list(snapshot, "pools")),
        (CACHES, list(snapshot, "caches")),
        (DATASETS, &datasets),
        (CLIENTS, &clients),
    ];
    all.into_iter().filter_map(|(columns, entries)| table(columns, entries, history)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rates_are_between_the_two_latest_readings() {
        let mut history = History::default();
        let mut hits_and_gets = |now: u64, written: u64, hits: u64, misses: u64| {
            let counts = json!({ "id": "a", "pid": 1, "time_ms": written, "hits": hits,
                "misses": misses, "uncached": 0 });
            let snapshot = json!({ "time_ms": now, "caches": [counts] });
            history.add(&snapshot);
            of(&snapshot, Some(&history))[0].rows[1][2..4].join(" ")
        };
        assert_eq!(hits_and_gets(1000, 1000, 0, 1000), "- -");
        assert_eq!(hits_and_gets(1600, 1500, 30, 1010), "75.0% 80/s");
        assert_eq!(hits_and_gets(1700, 1500, 30, 1010), "75.0% 80/s");
        assert_eq!(hits_and_gets(2000, 2000, 30, 1010), "- 0/s");
        assert_eq!(hits_and_gets(3000, 3000, 100_029, 1011), "99.9% 100000/s");
        // The process is stopped, and then the clock is set back.
        assert_eq!(hits_and_gets(9000, 3000, 100_029, 1011), "- -");
        assert_eq!(hits_and_gets(9500, 9500, 100_029, 1011), "- -");
        assert_eq!(hits_and_gets(500, 500, 100_030, 1011), "100.0% -");
    }
}
