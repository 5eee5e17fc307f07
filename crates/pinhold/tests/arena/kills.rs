//! Workers of one or two threads that do everything at once, and are killed at random.
//!
//! `ARENA_KILLS` sets how many kills there are, and `ARENA_SEED` the seed.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;
use std::{env, process, thread};

use pinhold::arena::WhenFull;
use pinhold::{Arena, Block, ErrorKind, Handle, Result, View};
use pinhold_testkit::alone;

use crate::support::*;

const WORKERS: usize = 3;

/// Fills bytes with a pattern that carries its own seed, so that any process can check them.
fn stamp(bytes: &mut [u8], seed: u64) {
    let len = bytes.len() as u64;
    bytes[..8].copy_from_slice(&seed.to_le_bytes());
    fill(&mut bytes[8..], seed ^ len);
}

#[track_caller]
fn verify(bytes: &[u8]) -> u64 {
    let seed = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    assert_filled(&bytes[8..], seed ^ bytes.len() as u64);
    seed
}

struct Worker<'a> {
    arena: &'a Arena,
    random: Random,
    blocks: Vec<(Block, u64)>,
    views: Vec<(View, u64)>,
}

impl<'a> Worker<'a> {
    fn new(arena: &'a Arena, seed: u64) -> Self {
        Self { arena, random: Random(seed), blocks: Vec::new(), views: Vec::new() }
    }

    /// A block whose seed ends in `key`.
    fn block(&mut self, key: u16) -> Result<(Block, u64)> {
        let most = [300, 300, 20 * KIB, 200 * KIB][self.random.below(4)];
        let len = if self.random.below(500) == 0 { 3 * MIB } else { self.random.size(16, most) };
        let (mut block, seed) = (self.arena.alloc(len)?, self.random.bits() << 16 | u64::from(key));
        stamp(&mut block, seed);
        Ok((block, seed))
    }

    fn keep(&mut self, view: View) -> u64 {
        let seed = verify(&view);
        self.views.push((view, seed));
        seed
    }

    fn try_step(&mut self) -> Result<()> {
        let (arena, key) = (self.arena, self.random.below(1500) as u16);
        // Handles go from worker to worker under a few keys of their own.
        let letterbox = [key as u8 % 4];
        match self.random.below(16) {
            0..3 => {
                let block = self.block(0)?;
                self.blocks.push(block);
            }
            3 => arena.put(letterbox, self.block(0)?.0.export().to_bytes())?,
            4 => {
                let view = self.block(0)?.0.freeze()?;
                arena.put(letterbox, view.handle().unwrap().to_bytes())?;
                self.keep(view);
            }
            5 | 6 => {
                let Some(letter) = arena.get(letterbox)? else { return Ok(()) };
                let handle = Handle::from_bytes(letter[..].try_into().unwrap());
                if let Ok(block) = arena.claim(handle) {
                    let seed = verify(&block);
                    self.blocks.push((block, seed));
                } else if let Ok(view) = arena.view(handle) {
                    self.keep(view);
                }
            }
            7 | 8 => arena.publish(key.to_le_bytes(), self.block(key)?.0)?,
            9 | 10 => {
                let mut value = vec![0; self.random.size(16, 2000)];
                stamp(&mut value, key.into());
                arena.put(key.to_le_bytes(), value)?;
            }
            11..14 => {
                if let Some(view) = arena.get(key.to_le_bytes())? {
                    assert_eq!(self.keep(view) as u16, key);
                }
            }
            14 => _ = arena.remove_key(key.to_le_bytes())?,
            _ => match self.random.below(200) {
                0 => arena.clear()?,
                1..10 => arena.reclaim()?,
                10..20 => _ = Arena::from_fd(arena)?.alloc(64)?,
                _ => {}
            },
        }
        Ok(())
    }

    fn step(&mut self) {
        if let Err(error) = self.try_step() {
            assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        }
        if self.blocks.len() > 24 {
            let (block, seed) = self.blocks.swap_remove(self.random.below(24));
            assert_eq!(verify(&block), seed);
        }
        if self.views.len() > 24 {
            let (view, seed) = self.views.swap_remove(self.random.below(24));
            assert_eq!(verify(&view), seed);
        }
    }

    fn verify_all(&self) {
        self.blocks.iter().for_each(|(block, seed)| assert_eq!(verify(block), *seed));
        self.views.iter().for_each(|(view, seed)| assert_eq!(verify(view), *seed));
    }
}

fn soak(when_full: WhenFull, kills: u64, seed: u64) {
    let builder =
        Arena::anonymous().size(8 * MIB).nodes([0]).sub_pools_per_node(3).when_full(when_full);
    let builder =
        builder.claim_timeout(Duration::from_millis(5)).lock_timeout(Duration::from_secs(120));
    let (arena, mut random) = (builder.create().unwrap(), Random(seed));
    let start = |seed: u64| {
        Child::ready(|line| {
            line.signal();
            let work = |seed| {
                let mut worker = Worker::new(&arena, seed);
                let _ = panic::catch_unwind(AssertUnwindSafe(|| {
                    loop {
                        worker.step();
                    }
                }));
                // A panic would end only this thread, but an abort shows in the exit status.
                process::abort()
            };
            thread::scope(|scope| {
                if seed.is_multiple_of(2) {
                    scope.spawn(|| work(!seed));
                }
                work(seed)
            })
        })
    };
    let mut workers: Vec<_> = (0..WORKERS).map(|_| start(random.bits())).collect();
    let mut survivor = Worker::new(&arena, random.bits());
    for _ in 0..kills {
        thread::sleep(Duration::from_micros(random.below(3000) as u64));
        workers.swap_remove(random.below(WORKERS)).kill();
        (0..10).for_each(|_| survivor.step());
        arena.check().unwrap();
        survivor.verify_all();
        workers.push(start(random.bits()));
    }
    workers.iter_mut().for_each(|worker| worker.kill());
    drop(survivor);
    // Wait until the last exports have timed out.
    age_exports(Duration::from_millis(50));
    assert_all_free(&arena);
}

#[test]
fn random_kills_lose_nothing_and_leak_nothing() {
    alone(|| {
        let setting = |name, default| env::var(name).map_or(default, |set| set.parse().unwrap());
        let (kills, seed) = (setting("ARENA_KILLS", 400), setting("ARENA_SEED", 1));
        soak(WhenFull::Refuse, kills / 2, seed);
        soak(WhenFull::Evict, kills - kills / 2, seed);
    });
}
