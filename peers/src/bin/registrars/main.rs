//! The registrars' rows: `Several`, against the same members in turn.

use std::ptr::NonNull;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use io_uring::IoUring;
use peers::{Figure, Idle, Rows, median};
use pinhold::registrar::{Several, Uring};
use pinhold::{Access, Registrar};

const CARDS: usize = 8;

/// A card whose firmware takes 10 ms for each registration.
#[derive(Clone, Copy)]
struct SlowCard;

impl Registrar for SlowCard {
    type Key = ();

    unsafe fn register(&self, _: NonNull<u8>, _: usize, _: Access) -> io::Result<()> {
        thread::sleep(Duration::from_millis(10));
        Ok(())
    }

    unsafe fn deregister(&self, _: NonNull<u8>, _: usize, (): ()) -> io::Result<()> {
        Ok(())
    }
}

fn main() {
    let rows = Rows::new("registrars");
    // Each list is new, so it has learnt nothing about its members.
    rows.add("several/slow-cards", || {
        let first = |_| nanoseconds(&Several::new([SlowCard; CARDS])?, &mut [0; 4096], 1);
        let times = (0..21).map(first).collect::<Result<_>>()?;
        Ok(Figure::value(median(times) / 1e6, "ms").at_most(20.0))
    });
    rows.add("several/quick-members", || against_in_turn(|| Ok(Idle::default()), 4096, 10_000));
    for (name, len, count) in [("4KiB", 4096, 200), ("16MiB", 16 << 20, 3)] {
        rows.add(&format!("several/rings-{name}"), || {
            against_in_turn(|| Ok(Uring::new(IoUring::new(2)?, 0..1)?), len, count)
        });
    }
}

/// The time to register `memory` and to deregister it, as the mean of `count` tries.
fn nanoseconds(registrar: &impl Registrar, memory: &mut [u8], count: usize) -> Result<f64> {
    let (len, start, began) = (memory.len(), NonNull::from(memory).cast(), Instant::now());
    for _ in 0..count {
        // SAFETY: the memory is borrowed, and the key goes straight back.
        unsafe {
            let key = registrar.register(start, len, Access::LOCAL_WRITE)?;
            registrar.deregister(start, len, key)?;
        }
    }
    Ok(began.elapsed().as_nanos() as f64 / count as f64)
}

/// The harness's workers keep to one CPU, which helpers would inherit. So this takes turns itself.
fn against_in_turn<R: Registrar>(
    member: impl Fn() -> Result<R>,
    len: usize,
    count: usize,
) -> Result<Figure> {
    let list =
        || anyhow::Ok(Several::new((0..CARDS).map(|_| member()).collect::<Result<Vec<_>>>()?)?);
    let (ours, theirs, mut memory) = (list()?, list()?.in_turn(), vec![1; len]);
    let (mut our_times, mut their_times) = (Vec::new(), Vec::new());
    for _ in 0..41 {
        our_times.push(nanoseconds(&ours, &mut memory, count)?);
        their_times.push(nanoseconds(&theirs, &mut memory, count)?);
    }
    Ok(Figure::speedup(median(our_times), "in turn", median(their_times), "ns"))
}
