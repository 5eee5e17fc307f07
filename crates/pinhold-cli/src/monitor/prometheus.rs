//! A snapshot in Prometheus's text format, version 0.0.4. Dashboards rely on the names, so the lists
//! here may only gain.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::snapshot::{age_ms, list};
use crate::output::printable;

/// A field of the JSON, the metric's name after its prefix, and its help. A counter ends in `_total`.
type Metric = (&'static str, &'static str, &'static str);

const ARENA_UP: &[Metric] = &[("up", "up", "Whether the arena could be read.")];

const ARENA: &[Metric] = &[
    ("size", "size_bytes", "The arena's whole size."),
    ("capacity", "capacity_bytes", "Its size without the metadata."),
    ("used_bytes", "used_bytes", "The part of the capacity that is not in free pages."),
    ("keyed_bytes", "keyed_bytes", "The memory of keys, values and their index."),
    ("largest_free_run", "largest_free_run_bytes", "The longest run of free pages."),
    ("keys", "keys", "Keys that have a value, in memory or on the disk."),
    ("hits", "hits_total", "Lookups that found a value."),
    ("misses", "misses_total", "Lookups that found none."),
    ("evictions", "evictions_total", "Values that were evicted, from the disk if there is one."),
    ("max_clients", "max_clients", "How many clients the arena takes at once."),
];

const CLIENT_COUNTS: &[Metric] = &[
    ("alive", "clients", "Clients that are alive."),
    ("dead", "dead_clients", "Dead clients whose blocks have not been taken back yet."),
];

const CLIENT: &[Metric] = &[
    ("blocks", "blocks", "Blocks that a process's clients have in use."),
    ("owned_bytes", "owned_bytes", "The size of those blocks."),
    ("idle_bytes", "idle_bytes", "The size of the blocks that are idle in their caches."),
    ("views", "views", "Their views."),
];

const DISK: &[Metric] = &[
    ("size", "size_bytes", "The most that the disk's files may take."),
    ("capacity", "capacity_bytes", "The most that live records may take."),
    ("used_bytes", "used_bytes", "The size of the files."),
    ("live_bytes", "live_bytes", "The size of the live records."),
    ("max_keys", "max_keys", "How many keys the disk is sure to take."),
    ("catalog_bytes", "catalog_bytes", "The arena's memory that lists the keys."),
    ("keys_in_memory", "keys_in_memory", "Values that are in memory too."),
    ("reads", "reads_total", "Hits that were read from the disk."),
    ("written_bytes", "written_bytes_total", "Records that were written, by compaction too."),
    ("damaged", "damaged_records_total", "Damaged records that were found."),
];

const DATASET: &[Metric] = &[
    ("samples", "samples", "The dataset's samples, in memory or on the disk."),
    ("bytes", "size_bytes", "The size of their values."),
    ("samples_in_memory", "samples_in_memory", "The samples that are in memory."),
];

const POOL: &[Metric] = &[
    ("used_buffers", "used_buffers", "Buffers that are out, temporary ones included."),
    ("used_bytes", "used_bytes", "The capacity of those buffers."),
    ("free_buffers", "free_buffers", "Buffers that are registered and free."),
    ("pinned_bytes", "pinned_bytes", "What the pool costs against its budget."),
    ("budget_bytes", "budget_bytes", "The limit of that budget, which others may share."),
    ("slabs", "slabs", "The pool's slabs."),
    ("waiters", "waiters", "Requests that are waiting for a buffer."),
    ("temporary", "temporary_buffers_total", "Requests that got a registration of their own."),
    ("failures", "failures_total", "Requests that ended without a buffer."),
];

const CACHE: &[Metric] = &[
    ("hits", "hits_total", "Requests that found a registration."),
    ("watched_hits", "watched_hits_total", "Those of the hits that cost a system call."),
    ("misses", "misses_total", "Requests that made a new entry."),
    ("uncached", "uncached_total", "Requests that were registered for one use."),
    ("evictions", "evictions_total", "Entries that left to make room, or in a flush."),
    ("invalidations", "invalidations_total", "Entries that left because their memory ended."),
    ("regions", "regions", "The cache's entries."),
    ("pinned_bytes", "pinned_bytes", "What they cost against the budget."),
];

const AGE: &[Metric] = &[("age", "age_seconds", "The time since the process wrote its figures.")];

/// A label's value. The format has an escape for line breaks, and none for other control characters.
fn quoted(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    let line = |line| printable(line).replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{}\"", Vec::from_iter(text.split('\n').map(line)).join(r"\n"))
}

fn labels(pairs: &[(&str, &Value)]) -> String {
    let given = pairs.iter().filter(|(_, value)| !value.is_null());
    Vec::from_iter(given.map(|(name, value)| format!("{name}={}", quoted(value)))).join(",")
}

/// By name, each metric's help and its values by their labels.
#[derive(Default)]
struct Families(BTreeMap<String, (&'static str, BTreeMap<String, f64>)>);

impl Families {
    /// Values with the same labels are added up, because Prometheus refuses a series that comes twice.
    fn add(&mut self, prefix: &str, metrics: &[Metric], labels: &str, object: &Value) {
        for &(field, name, help) in metrics {
            let Some(value) = object[field].as_f64() else { continue };
            let family = self.0.entry(format!("pinhold_{prefix}_{name}"));
            *family.or_insert((help, BTreeMap::new())).1.entry(labels.into()).or_default() += value;
        }
    }

    fn add_arena(&mut self, arena: &Value) {
        let name = ("arena", &arena["name"]);
        let (own, is_up) = (labels(&[name]), arena["error"].is_null());
        self.add("arena", ARENA_UP, &own, &json!({ "up": u8::from(is_up) }));
        if !is_up {
            return;
        }
        self.add("arena", ARENA, &own, arena);
        self.add("disk", DISK, &own, &arena["disk"]);
        let clients = list(arena, "clients");
        let alive = clients.iter().filter(|client| client["alive"] == true).count();
        let counts = json!({ "alive": alive, "dead": clients.len() - alive });
        self.add("arena", CLIENT_COUNTS, &own, &counts);
        for client in clients {
            self.add("client", CLIENT, &labels(&[name, ("pid", &client["pid"])]), client);
        }
        for it in list(arena, "datasets") {
            // Prometheus gives the label `job` a meaning of its own.
            let own = labels(&[name, ("dataset", &it["name"]), ("token", &it["job"])]);
            self.add("dataset", DATASET, &own, it);
        }
    }
}

pub(super) fn text(snapshot: &Value) -> String {
    let mut families = Families::default();
    list(snapshot, "arenas").iter().for_each(|arena| families.add_arena(arena));
    for (kind, field, metrics) in [("pool", "pools", POOL), ("cache", "caches", CACHE)] {
        for it in list(snapshot, field) {
            let [program, pid, id] = ["program", "pid", "id"].map(|label| (label, &it[label]));
            let own = labels(&[(kind, &it["name"]), program, pid, id]);
            families.add(kind, metrics, &own, it);
            let age = age_ms(snapshot, it).map(|age| age as f64 / 1000.0);
            families.add(kind, AGE, &own, &json!({ "age": age }));
        }
    }
    let mut text = String::new();
    for (name, (help, series)) in families.0 {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        text.extend(series.iter().map(|(labels, value)| format!("{name}{{{labels}}} {value}\n")));
    }
    text
}
