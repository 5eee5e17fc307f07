//! `get_or_put` against what a program does without it: a `get`, and after a miss a put and a `get`.

use std::io::{self, Read};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use peers::{Figure, Mapping, Rows, Side, compare, each, fork, median, opaque};
use pinhold::arena::WhenFull;
use pinhold::{Arena, Error, View};

use crate::{KIB, MIB};

const KEYS: usize = 100;
const TURNS: usize = 3;
/// Making a value in a crowd takes this many dependent multiplications, which is some milliseconds.
const STEPS: usize = 4_000_000;
const AGAINST: &str = "get, put_if_absent and get";
const VALUE: Value = &[7; 4 * KIB];

type Value = &'static [u8];
type Way = fn(&Arena, [u8; 8], &dyn Fn() -> Value) -> View;

pub fn add(rows: &Rows) {
    for (name, stride) in [("hit", 0), ("miss", 1)] {
        rows.add(&format!("get-or-put/{name}"), || {
            let side = |way: Way| {
                let arena =
                    Arena::anonymous().size(16 * MIB).when_full(WhenFull::Evict).create()?;
                anyhow::Ok(alone(arena, way, stride))
            };
            Ok(compare(side(once)?, side(by_hand)?)?.cost())
        });
    }
    for processes in [8, 80] {
        rows.add(&format!("get-or-put/crowd/makes/{processes}"), || {
            let [ours, theirs] = turns(processes, |crowd| crowd.makes_per_key)?;
            Ok(Figure::speedup(ours, AGAINST, theirs, "makes"))
        });
        rows.add(&format!("get-or-put/crowd/time/{processes}"), || {
            let [ours, theirs] = turns(processes, |crowd| crowd.milliseconds)?;
            Ok(Figure::speedup(ours, AGAINST, theirs, "ms").at_least(1.0))
        });
    }
}

fn once(arena: &Arena, key: [u8; 8], make: &dyn Fn() -> Value) -> View {
    arena.get_or_put(key, || Ok::<_, Error>(make())).expect("there is room")
}

fn by_hand(arena: &Arena, key: [u8; 8], make: &dyn Fn() -> Value) -> View {
    let get = || arena.get(key).expect("it can be read");
    get().unwrap_or_else(|| {
        arena.put_if_absent(key, make()).expect("there is room");
        get().expect("the newest value is not evicted")
    })
}

/// One thread, whose values cost nothing to make. It goes on by `stride` keys each time.
fn alone(arena: Arena, way: Way, stride: usize) -> Side<'static> {
    Side::one(AGAINST, move || {
        let mut key = 0;
        each(move || {
            key += stride;
            opaque(way(&arena, key.to_le_bytes(), &|| VALUE).len());
        })
    })
}

struct Crowd {
    makes_per_key: f64,
    milliseconds: f64,
}

/// The medians of both ways, which take turns.
fn turns(processes: usize, figure: fn(Crowd) -> f64) -> Result<[f64; 2]> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..TURNS {
        ours.push(figure(crowd(processes, once)?));
        theirs.push(figure(crowd(processes, by_hand)?));
    }
    Ok([ours, theirs].map(median))
}

/// Processes that start together, and ask for the same keys in the same order.
fn crowd(processes: usize, way: Way) -> Result<Crowd> {
    let (arena, shared) = (Arena::anonymous().size(16 * MIB).create()?, Mapping::shared(4 * KIB)?);
    // SAFETY: the mapping is zeroed and aligned, and holds nothing else.
    let makes = unsafe { AtomicUsize::from_ptr(shared.as_ptr().cast()) };
    let make = || {
        // Relaxed: the count is read after the processes have ended.
        makes.fetch_add(1, Relaxed);
        (0..STEPS).fold(3, |number: usize, _| opaque(number.wrapping_mul(number)));
        VALUE
    };
    let (mut gate, opener) = io::pipe()?;
    let mut opener = Some(opener);
    let mut work = || {
        opener = None;
        gate.read_to_end(&mut Vec::new()).expect("a pipe can be read");
        (0..KEYS).for_each(|key| drop(way(&arena, key.to_le_bytes(), &make)));
    };
    let children = Vec::from_iter((0..processes).map(|_| fork(&mut work)));
    let start = Instant::now();
    drop(opener);
    for child in children {
        let mut status = -1;
        // SAFETY: `status` is valid for writing.
        unsafe { libc::waitpid(child, &mut status, 0) };
        ensure!(status == 0, "a process has failed");
    }
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    Ok(Crowd { makes_per_key: makes.load(Relaxed) as f64 / KEYS as f64, milliseconds })
}
