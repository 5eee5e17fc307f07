//! What a monitor costs: the time of `counters`, and how long `stats` and `check` stall a writer.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use peers::{Figure, Rows, Side, compare, each, median, opaque};
use pinhold::Arena;

use crate::MIB;
use crate::sizes::Random;

const TURNS: usize = 5;
/// No turn begins after this time. A `check` of the largest arena takes many seconds.
const LIMIT: Duration = Duration::from_secs(20);

type Call = fn(&Arena) -> pinhold::Result<()>;

pub fn add(rows: &Rows) {
    for millions in [2, 20] {
        let keys = millions * 1_000_000;
        rows.add(&format!("watching/counters/{millions}M-keys"), || {
            let (many, few) = (with_keys(keys)?, with_keys(10)?);
            Ok(compare(counters(&many), counters(&few))?.cost().at_most(1.2))
        });
        let calls: [(_, Call); 2] = [("stats", |it| it.stats().map(drop)), ("check", Arena::check)];
        for (name, call) in calls {
            rows.add(&format!("watching/stall/{name}/{millions}M-keys"), || {
                Ok(stall(keys, call)?.at_most(10.0))
            });
        }
    }
}

fn with_keys(keys: usize) -> Result<Arena> {
    let arena = Arena::anonymous().size(16 * MIB + 112 * keys).create()?;
    (0..keys).try_for_each(|key| arena.put(key.to_le_bytes(), "a small value"))?;
    Ok(arena)
}

fn counters(arena: &Arena) -> Side<'_> {
    Side::one("10 keys", move || each(move || _ = opaque(arena.counters().hits() as usize)))
}

/// The longest put, in milliseconds, of a thread that replaces random values while `work` runs.
fn longest_put(arena: &Arena, keys: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    // Relaxed: the flag publishes nothing.
    let is_over = AtomicBool::new(false);
    let write = || {
        let (mut random, mut longest) = (Random::new(), Duration::ZERO);
        while !is_over.load(Relaxed) {
            let start = Instant::now();
            arena.put(random.below(keys).to_le_bytes(), "another value")?;
            longest = longest.max(start.elapsed());
        }
        anyhow::Ok(longest.as_secs_f64() * 1e3)
    };
    thread::scope(|scope| {
        let (writer, worked) = (scope.spawn(write), work());
        is_over.store(true, Relaxed);
        worked.and(writer.join().expect("the writer does not panic"))
    })
}

/// A writer's longest put during one call, against its longest in as much time alone.
fn stall(keys: usize, call: Call) -> Result<Figure> {
    let arena = with_keys(keys)?;
    let (mut beside, mut alone, begun) = (Vec::new(), Vec::new(), Instant::now());
    while beside.len() < TURNS && begun.elapsed() < LIMIT {
        // A new client, as a monitor's command is, takes its page faults inside the locks.
        let (monitor, start) = (Arena::from_fd(&arena)?, Instant::now());
        beside.push(longest_put(&arena, keys, || Ok(call(&monitor)?))?);
        let time = start.elapsed();
        let wait = || {
            thread::sleep(time);
            Ok(())
        };
        alone.push(longest_put(&arena, keys, wait)?);
    }
    Ok(Figure::excess(median(beside), "the writer alone", median(alone), "ms"))
}
