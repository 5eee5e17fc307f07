//! `ls` and `stat`.

use std::collections::BTreeMap;

use anyhow::Result;
use pinhold::arena::{ArenaStats, ClientStats, WhenFull};
use pinhold::{Arena, ByteSize, ErrorKind};
use serde_json::{Value, json};

use super::disk;
use crate::output::{self, counted};

/// Columns of text. The first is aligned left, and the others right.
pub(super) fn table<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells =
            row.iter().zip(widths).enumerate().map(|(column, (cell, width))| match column {
                0 => format!("{cell:width$}"),
                _ => format!("{cell:>width$}"),
            });
        cells.collect::<Vec<_>>().join("  ")
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn size(bytes: usize) -> String {
    ByteSize::new(bytes).to_string()
}

/// Every client except this command.
fn others(stats: &ArenaStats) -> impl Iterator<Item = &ClientStats> {
    stats.clients().iter().filter(|client| !client.is_self())
}

pub(super) fn list(open: impl Fn(&str) -> pinhold::Result<Arena>, json: bool) -> Result<()> {
    let mut arenas = Vec::new();
    for name in Arena::list()? {
        match open(&name).and_then(|arena| Ok((arena.stats()?, arena))) {
            // The arena was removed meanwhile, or was a temporary one that a crash had left.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => arenas.push((name, found)),
        }
    }
    if json {
        let entry = |(name, found): &(String, pinhold::Result<(ArenaStats, Arena)>)| match found {
            Ok((stats, arena)) => to_json(arena, stats),
            Err(error) => json!({ "name": name, "error": error.to_string() }),
        };
        return output::print_json(
            &json!({ "arenas": arenas.iter().map(entry).collect::<Value>() }),
        );
    }
    if arenas.is_empty() {
        output::tell("There are no arenas.");
        return Ok(());
    }
    let rows = arenas.iter().map(|(name, found)| {
        let [size, free, keys, clients] = match found {
            Ok((stats, arena)) => {
                let clients = others(stats).filter(|client| client.is_alive()).count();
                [
                    size(arena.size()),
                    size(stats.free_bytes()),
                    stats.keys().to_string(),
                    clients.to_string(),
                ]
            }
            Err(error) => {
                output::tell(format_args!("warning: {name}: {error}"));
                ["?"; 4].map(String::from)
            }
        };
        [name.clone(), size, free, keys, clients]
    });
    output::print(table(["name", "size", "free", "keys", "clients"], rows))
}

pub(super) fn show(arena: &Arena, json: bool) -> Result<()> {
    let stats = arena.stats()?;
    if json {
        output::print_json(&to_json(arena, &stats))
    } else {
        output::print(to_text(arena, &stats))
    }
}

/// The sub-pools of one node, added up.
#[derive(Default)]
struct Node {
    sub_pools: usize,
    size: usize,
    free: usize,
    largest_free_run: usize,
}

fn nodes(stats: &ArenaStats) -> BTreeMap<Option<u32>, Node> {
    let mut nodes = BTreeMap::<_, Node>::new();
    for sub_pool in stats.sub_pools() {
        let node = nodes.entry(sub_pool.node()).or_default();
        node.sub_pools += 1;
        node.size += sub_pool.size();
        node.free += sub_pool.free_bytes();
        node.largest_free_run = node.largest_free_run.max(sub_pool.largest_free_run());
    }
    nodes
}

fn when_full(arena: &Arena) -> &'static str {
    if arena.when_full() == WhenFull::Evict { "evict" } else { "refuse" }
}

pub(crate) fn clients(stats: &ArenaStats) -> Value {
    let clients = others(stats).map(|client| {
        json!({
            "pid": client.pid(),
            "alive": client.is_alive(),
            "blocks": client.blocks(),
            "owned_bytes": client.owned_bytes(),
            "idle_bytes": client.idle_bytes(),
            "views": client.views(),
        })
    });
    clients.collect()
}

fn to_json(arena: &Arena, stats: &ArenaStats) -> Value {
    let nodes = nodes(stats).into_iter().map(|(node, total)| {
        json!({
            "node": node,
            "sub_pools": total.sub_pools,
            "size": total.size,
            "free_bytes": total.free,
            "largest_free_run": total.largest_free_run,
        })
    });
    json!({
        "name": arena.name(),
        "id": format!("{:016x}", arena.id()),
        "size": arena.size(),
        "capacity": arena.capacity(),
        "when_full": when_full(arena),
        "interleaved": stats.is_interleaved(),
        "huge_pages": stats.has_huge_pages(),
        "temporary": stats.is_temporary(),
        "free_bytes": stats.free_bytes(),
        "largest_free_run": stats.largest_free_run(),
        "idle_bytes": stats.idle_bytes(),
        "garbage_bytes": stats.garbage_bytes(),
        "exported_bytes": stats.exported_bytes(),
        "frozen_bytes": stats.frozen_bytes(),
        "keyed_bytes": stats.keyed_bytes(),
        "keys": stats.keys(),
        "hits": stats.hits(),
        "misses": stats.misses(),
        "evictions": stats.evictions(),
        "max_clients": stats.max_clients(),
        "nodes": nodes.collect::<Value>(),
        "clients": clients(stats),
        "disk": disk::to_json(arena),
    })
}

fn to_text(arena: &Arena, stats: &ArenaStats) -> String {
    let traits =
        [(stats.has_huge_pages(), ", in huge pages"), (stats.is_temporary(), ", temporary")];
    let traits: String =
        traits.into_iter().filter_map(|(has, words)| has.then_some(words)).collect();
    let owned = stats.clients().iter().map(ClientStats::owned_bytes).sum();
    let some =
        arena.disk_stats().map(|it| format!(", of which memory has {}", it.keys_in_memory()));
    let some = some.unwrap_or_default();
    let facts = [
        ("name", format!("{} (id {:016x})", arena.name().unwrap_or_default(), arena.id())),
        (
            "size",
            format!("{}, with {} for blocks{traits}", size(arena.size()), size(arena.capacity())),
        ),
        (
            "free",
            format!(
                "{}; largest free run {}",
                size(stats.free_bytes()),
                size(stats.largest_free_run())
            ),
        ),
        ("owned", size(owned)),
        ("exported", size(stats.exported_bytes())),
        ("frozen", size(stats.frozen_bytes())),
        ("reclaimable", size(stats.idle_bytes() + stats.garbage_bytes())),
        ("keys", format!("{}{some}, in {}", stats.keys(), size(stats.keyed_bytes()))),
        ("hits", stats.hits().to_string()),
        ("misses", stats.misses().to_string()),
        ("evictions", stats.evictions().to_string()),
        ("when full", when_full(arena).into()),
    ];
    let facts = facts.into_iter().chain(disk::facts(arena));
    let facts = Vec::from_iter(facts.map(|(label, fact)| format!("{label:12} {fact}"))).join("\n");

    let unbound = if stats.is_interleaved() { "interleaved" } else { "unbound" };
    let nodes = nodes(stats).into_iter().map(|(node, total)| {
        let node = node.map_or(unbound.into(), |node| node.to_string());
        [
            node,
            total.sub_pools.to_string(),
            size(total.size),
            size(total.free),
            size(total.largest_free_run),
        ]
    });
    let nodes = table(["node", "sub-pools", "size", "free", "largest in a sub-pool"], nodes);

    let count = others(stats).count();
    let mut text =
        format!("{facts}\n\n{nodes}\n\n{} of {}", counted(count, "client"), stats.max_clients());
    if count > 0 {
        let clients = others(stats).map(|client| {
            let state = if client.is_alive() { "alive" } else { "dead" }.into();
            let (owned, idle) = (size(client.owned_bytes()), size(client.idle_bytes()));
            [
                client.pid().to_string(),
                state,
                client.blocks().to_string(),
                owned,
                idle,
                client.views().to_string(),
            ]
        });
        text = format!(
            "{text}\n{}",
            table(["pid", "state", "blocks", "owned", "idle", "views"], clients)
        );
    }
    text
}
