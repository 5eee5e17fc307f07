//! The fields of the JSON, with their types, and the metrics. Scripts rely on them, so these lists may only gain.

use std::collections::BTreeSet;
use std::fs;

use pinhold::{Arena, Cache};
use pinhold_testkit::Fake;
use serde_json::Value;

use crate::processes::{in_own_folder, shown_pool};
use crate::support::{check, json, pinhold, text};

/// Asserts that `object` has exactly these fields, written `name:type`. A `?` allows null too.
#[track_caller]
fn assert_fields(object: &Value, fields: &str) {
    let promised = fields.split_whitespace().map(|field| field.split_once(':').unwrap());
    let found = object.as_object().unwrap();
    assert!(found.keys().eq(promised.clone().map(|(name, _)| name)), "{object:#}");
    for (name, kind) in promised {
        let is_right = match (&found[name], kind.trim_end_matches('?')) {
            (Value::Null, _) => kind.ends_with('?'),
            (Value::Number(number), "int") => number.is_u64(),
            (Value::Bool(_), "bool") | (Value::String(_), "text") => true,
            (Value::Array(_), "list") | (Value::Object(_), "object") => true,
            _ => false,
        };
        assert!(is_right, "{name} is no {kind} in {object:#}");
    }
}

#[test]
fn doctor() {
    let report = json(&mut pinhold("doctor"));
    assert_fields(&report, "registrar:text? checks:list");
    let checks = [
        ("memlock", "limit_bytes:int? budget_bytes:int"),
        ("rdma", "devices:list"),
        ("neighbours", "conflicts:list hooks_work:bool?"),
        ("io_uring", ""),
        ("userfaultfd", ""),
        ("numa", "nodes:list mbind:bool"),
        ("huge_pages", "transparent:text free_pages:int page_bytes:int?"),
        ("shm", "path:text free_bytes:int? total_bytes:int?"),
        ("settings", "variables:list"),
        ("cuda", "driver:text? devices:list"),
        ("gpu_direct", "dma_buf:bool peermem:bool"),
    ];
    assert_eq!(report["checks"].as_array().unwrap().len(), checks.len());
    for (name, facts) in checks {
        let check = check(&report, name);
        assert_fields(check, "name:text status:text detail:text fix:text? facts:object");
        assert_fields(&check["facts"], facts);
    }
    let variable = &check(&report, "settings")["facts"]["variables"][0];
    assert_fields(variable, "name:text about:text? value:text? problem:text?");
}

#[test]
fn bench() {
    let report =
        json(pinhold("bench --sizes 4K --time-limit 0.01").arg(env!("CARGO_BIN_EXE_pinhold")));
    assert_fields(
        &report,
        "registrar:text threads:int file:object rows:list zero_copy_from:object notes:list",
    );
    assert_fields(&report["file"], "path:text bytes:int whole:bool");
    assert_fields(
        &report["rows"][0],
        "strategy:text size:int bytes_per_second:int verified:bool bytes:int",
    );
    assert_fields(&report["zero_copy_from"], "cache:int? register-each:int?");
}

#[test]
fn arena() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let _client = Arena::builder("a").folder(folder.path()).size(1 << 20).create().unwrap();
    fs::write(folder.path().join("pinhold.b"), "no arena").unwrap();
    let [list, stat] = ["arena ls", "arena stat a"]
        .map(|arguments| json(pinhold(arguments).env("PINHOLD_DIR", folder.path())));
    assert_fields(&list, "arenas:list");
    assert_fields(&list["arenas"][1], "name:text error:text");
    for arena in [&list["arenas"][0], &stat] {
        assert_fields(
            arena,
            "name:text id:text size:int capacity:int when_full:text interleaved:bool \
             huge_pages:bool temporary:bool free_bytes:int largest_free_run:int idle_bytes:int \
             garbage_bytes:int exported_bytes:int frozen_bytes:int keyed_bytes:int keys:int \
             hits:int misses:int evictions:int max_clients:int nodes:list clients:list \
             disk:object?",
        );
        assert_fields(
            &arena["nodes"][0],
            "node:int? sub_pools:int size:int free_bytes:int largest_free_run:int",
        );
        assert_fields(
            &arena["clients"][0],
            "pid:int alive:bool blocks:int owned_bytes:int idle_bytes:int views:int",
        );
    }
}

#[test]
fn top_and_metrics() {
    in_own_folder("1", |folder| {
        let disk = tempfile::tempdir().unwrap();
        let arena = folder.builder("a").disk(disk.path().join("disk"), 1 << 20).create().unwrap();
        arena.put("py1.dataset:d/1/0", "sample").unwrap();
        let _shown = (shown_pool("p"), Cache::builder(&Fake::default().domain(1 << 20)).build());
        pinhold_testkit::eventually("the cache is shown", || folder.top()["caches"][0].is_object());
        let top = folder.top();
        assert_fields(&top, "time_ms:int arenas:list pools:list caches:list errors:list");
        let arena = &top["arenas"][0];
        assert_fields(
            arena,
            "name:text id:text time_ms:int size:int capacity:int keys:int hits:int misses:int \
             evictions:int disk:object? used_bytes:int keyed_bytes:int largest_free_run:int \
             max_clients:int clients:list datasets:list",
        );
        assert_fields(
            &arena["disk"],
            "size:int capacity:int used_bytes:int live_bytes:int max_keys:int catalog_bytes:int \
             keys_in_memory:int reads:int written_bytes:int damaged:int",
        );
        let dataset = "name:text? job:text? samples:int? bytes:int? samples_in_memory:int";
        assert_fields(&arena["datasets"][0], dataset);
        let own = "name:text? id:text pid:int program:text time_ms:int";
        let pool = "used_buffers:int used_bytes:int free_buffers:int pinned_bytes:int \
                    budget_bytes:int slabs:int waiters:int temporary:int failures:int";
        assert_fields(&top["pools"][0], &format!("{own} {pool}"));
        let cache = "hits:int watched_hits:int misses:int uncached:int evictions:int \
                     invalidations:int regions:int pinned_bytes:int";
        assert_fields(&top["caches"][0], &format!("{own} {cache}"));

        // The manual's table is the promised list of metrics.
        let metrics = text(&mut folder.pinhold("metrics"));
        let names = metrics.lines().filter_map(|it| it.strip_prefix("# TYPE ")?.split(' ').next());
        let manual = include_str!("../../../../docs/monitoring.md").lines();
        let rows = manual.filter(|line| line.starts_with("| `pinhold_")).flat_map(|row| {
            let cells = Vec::from_iter(row.split('|'));
            let prefix = cells[1].trim_matches([' ', '`']);
            cells[3].split('`').skip(1).step_by(2).map(move |name| format!("{prefix}{name}"))
        });
        assert_eq!(BTreeSet::from_iter(names.map(String::from)), rows.collect());
    });
}
