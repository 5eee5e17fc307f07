//! An arena with many clients, living and dead.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{iter, mem, ptr, thread};

use anyhow::{Result, ensure};
use peers::{Figure, Mapping, Rows, Side, compare, each, fork, opaque};
use pinhold::Arena;

use crate::eviction::{evicting, fill};
use crate::sizes::Random;
use crate::{KIB, MIB};

pub fn add(rows: &Rows) {
    for writers in [256, 2560] {
        rows.add(&format!("crowd/puts/{writers}"), || {
            let [ours, few] = [time_per_put(writers)?, time_per_put(8)?];
            Ok(Figure::ratio(ours, "8 processes", few, "ns").at_most(2.0))
        });
    }
    for clients in [400, 4000] {
        let add = |name: &str, are_gone: bool, side: fn(&Arena) -> Result<Side<'_>>| {
            rows.add(&format!("crowd/{name}/{clients}"), || {
                let make = || Ok(Arena::anonymous().size(256 * MIB).create()?);
                let make = || if name.starts_with("evict") { evicting(256 * MIB) } else { make() };
                let (crowded, quiet) = (make()?, make()?);
                let crowds = [Crowd::idle(&crowded, clients)?, Crowd::idle(&quiet, 4)?];
                let _crowds = (!are_gone).then_some(crowds);
                crowded.reclaim()?;
                Ok(compare(side(&crowded)?, side(&quiet)?)?.cost().at_most(3.0))
            });
        };
        add("refusal", false, refusing);
        add("refusal-after", true, refusing);
        add("eviction", false, putting);
        add("eviction-after", true, putting);
        add("open", false, opening);
        rows.add(&format!("crowd/round/{clients}"), || {
            let arena = Arena::anonymous().size(256 * MIB).create()?;
            let (_crowd, start) = (Crowd::idle(&arena, clients)?, Instant::now());
            arena.reclaim()?;
            Ok(Figure::value(start.elapsed().as_secs_f64() * 1e3, "ms"))
        });
    }
    for mebibytes in [256, 2560] {
        for (name, joins) in [("newcomer", true), ("survivor", false)] {
            rows.add(&format!("crowd/refill-by-{name}/{mebibytes}MiB"), || {
                Ok(refill(mebibytes * MIB, joins)?.at_least(99.0))
            });
        }
    }
}

/// Forked processes, which are killed when this is dropped.
struct Crowd {
    processes: Vec<libc::pid_t>,
    counts: Mapping,
}

struct Counts {
    ready: AtomicU64,
    done: AtomicU64,
    failed: AtomicU64,
}

impl Crowd {
    /// Starts processes, and waits until each has counted itself as ready.
    fn start(processes: usize, work: impl Fn(usize, &Counts)) -> Result<Self> {
        let mut crowd = Self { processes: Vec::new(), counts: Mapping::shared(4 * KIB)? };
        for process in 0..processes {
            let id = fork(|| {
                work(process, crowd.counts());
                thread::sleep(Duration::MAX);
            });
            crowd.processes.push(id);
        }
        let start = Instant::now();
        while crowd.counts().ready.load(SeqCst) < processes as u64 {
            ensure!(start.elapsed() < Duration::from_secs(60), "the processes did not start");
            thread::sleep(Duration::from_millis(5));
        }
        Ok(crowd)
    }

    /// Clients that have each looked a key up. A process has at most a hundred.
    fn idle(arena: &Arena, clients: usize) -> Result<Self> {
        Self::start(clients.div_ceil(100), |_, counts| {
            for _ in 0..clients.min(100) {
                let client = Arena::from_fd(arena).expect("there is a seat");
                client.contains("key").expect("it can be read");
                mem::forget(client);
            }
            counts.ready.fetch_add(1, SeqCst);
        })
    }

    fn counts(&self) -> &Counts {
        // SAFETY: the mapping is large enough, and has only ever held these atomics.
        unsafe { &*self.counts.as_ptr().cast() }
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        // SAFETY: these are this process's children, and the status may be null.
        unsafe {
            self.processes.iter().for_each(|&id| _ = libc::kill(id, libc::SIGKILL));
            self.processes.iter().for_each(|&id| _ = libc::waitpid(id, ptr::null_mut(), 0));
        }
    }
}

/// The nanoseconds between two puts of 4 KiB into a full arena, by all writers together.
fn time_per_put(writers: usize) -> Result<f64> {
    let arena = evicting(256 * MIB)?;
    fill(&arena, &[1; 4 * KIB])?;
    let crowd = Crowd::start(writers, |writer, counts| {
        arena.contains("key").expect("there is a seat");
        counts.ready.fetch_add(1, SeqCst);
        while counts.ready.load(SeqCst) < writers as u64 {
            thread::sleep(Duration::from_millis(200));
        }
        for key in (writer + 1) << 32.. {
            let is_stored = arena.put(key.to_le_bytes(), [1; 4 * KIB]).is_ok();
            if is_stored { &counts.done } else { &counts.failed }.fetch_add(1, SeqCst);
        }
    })?;
    // A process that has not touched the arena's pages yet takes a fault for each.
    thread::sleep(Duration::from_secs(1));
    let (before, start) = (crowd.counts().done.load(SeqCst), Instant::now());
    thread::sleep(Duration::from_secs(3));
    let (puts, time) = (crowd.counts().done.load(SeqCst) - before, start.elapsed());
    ensure!(crowd.counts().failed.load(SeqCst) == 0, "some puts failed");
    Ok(time.as_nanos() as f64 / puts as f64)
}

fn refusing(arena: &Arena) -> Result<Side<'_>> {
    iter::from_fn(|| arena.alloc(MIB).ok()).for_each(mem::forget);
    Ok(Side::one("4 clients", move || each(move || assert!(arena.alloc(MIB).is_err()))))
}

fn putting(arena: &Arena) -> Result<Side<'_>> {
    let mut key = fill(arena, &[1; 4 * KIB])?;
    Ok(Side::one("4 clients", move || {
        each(move || {
            key += 1;
            arena.put(key.to_le_bytes(), [1; 4 * KIB]).expect("it can evict");
        })
    }))
}

fn opening(arena: &Arena) -> Result<Side<'_>> {
    let open = move || _ = opaque(Arena::from_fd(arena).expect("there is a seat").size());
    Ok(Side::one("4 clients", move || each(open)))
}

/// What blocks of 1 MiB can take after 64 busy clients were killed, as a share of a new arena's.
/// They are taken by a client that `joins` afterwards, or by one that was there before.
fn refill(size: usize, joins: bool) -> Result<Figure> {
    let arena = Arena::anonymous().size(size).create()?;
    let count = |arena: &Arena| Vec::from_iter(iter::from_fn(|| arena.alloc(MIB).ok())).len();
    let new = count(&arena);
    drop(Crowd::start(64, |process, counts| {
        let (mut random, mut blocks) = (Random::new(), Vec::new());
        for _ in 0..200 + process {
            blocks.push(arena.alloc(random.size()).expect("there is room"));
            if blocks.len() > 8 {
                blocks.swap_remove(random.below(8));
            }
        }
        mem::forget(blocks);
        counts.ready.fetch_add(1, SeqCst);
    })?);
    let again = if joins { count(&Arena::from_fd(&arena)?) } else { count(&arena) };
    Ok(Figure::value(100.0 * again as f64 / new as f64, "%"))
}
