//! A full arena that evicts, with 256 client processes, half of which are killed again and again.

use std::io::{Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use pinhold::Arena;
use pinhold::arena::WhenFull;
use pinhold_testkit::{ForkedChild, Random, alone, eventually};

use super::setting;
use super::worker::{assert_whole, stamped, start_process};

const CLIENTS: usize = 256;
/// Their values are about three times what the arena holds.
const KEYS: usize = 24_000;

/// A value that repeats a stamp, whose low half is its key.
fn value_of(key: u32, random: &mut Random) -> Vec<u8> {
    stamped(random.bits() << 32 | u64::from(key), random.size(16, 64 << 10))
}

/// Works until `end`, and for some calls at least. There is always something to evict, so no call
/// may fail.
fn work(arena: &Arena, mut random: Random, end: Instant) {
    let mut held = None;
    for _ in (0..).take_while(|&calls| calls < 20 || Instant::now() < end) {
        let number = random.below(KEYS) as u32;
        let key = number.to_le_bytes();
        match random.below(16) {
            0 => _ = arena.remove_key(key).unwrap(),
            1 => arena.alloc(random.size(8, 64 << 10)).unwrap().fill(0xff),
            2..9 => arena.put(key, value_of(number, &mut random)).unwrap(),
            _ => {
                let Some(view) = arena.get(key).unwrap() else { continue };
                // The view from the last hit has been open to eviction meanwhile.
                let earlier = held.replace((key, view));
                for (key, view) in held.iter().chain(&earlier) {
                    assert_eq!(view[..4], *key, "the value is another key's");
                    assert_whole(view);
                }
            }
        }
    }
}

#[test]
fn a_full_arena_with_256_clients() {
    alone(|| {
        let (seconds, seed) = (setting("SOAK_SECONDS", 5), setting("SOAK_SEED", 1));
        // A run that hangs is ended by the alarm.
        // SAFETY: the call takes only a number.
        unsafe { libc::alarm(seconds as u32 + 240) };
        let builder = Arena::anonymous().size(64 << 20).when_full(WhenFull::Evict);
        let arena = &builder.lock_timeout(Duration::from_secs(100)).create().unwrap();
        let mut random = Random(seed);
        while arena.counters().evictions() == 0 {
            let key = random.below(KEYS) as u32;
            arena.put(key.to_le_bytes(), value_of(key, &mut random)).unwrap();
        }

        // The clients join and then wait at a gate, or the first would slow the start of the rest.
        let (gate, mut opener) = std::io::pipe().unwrap();
        let client = |seed, seconds| {
            start_process(|| {
                arena.contains("any").unwrap();
                (&gate).read_exact(&mut [0]).unwrap();
                work(arena, Random(seed), Instant::now() + Duration::from_secs(seconds));
            })
        };
        let mut start =
            |seconds| Vec::from_iter((0..CLIENTS / 2).map(|_| client(random.bits(), seconds)));
        let (mut survivors, mut victims) = (start(seconds), start(seconds + 3600));
        eventually("all clients to join", || arena.stats().unwrap().clients().len() > CLIENTS);
        opener.write_all(&[0; CLIENTS]).unwrap();
        let (begun, before, mut kills) = (Instant::now(), arena.counters(), 0);
        let mut checker = start_process(|| {
            while begun.elapsed().as_secs() < seconds {
                arena.check().unwrap();
                assert!(arena.stats().unwrap().free_bytes() < arena.capacity() / 2);
            }
        });
        while begun.elapsed().as_secs() < seconds || kills < 20 {
            thread::sleep(Duration::from_millis(random.below(20) as u64));
            opener.write_all(&[0]).unwrap();
            let fresh = client(random.bits(), seconds + 3600);
            std::mem::replace(&mut victims[random.below(CLIENTS / 2)], fresh).kill();
            kills += 1;
        }
        victims.iter_mut().for_each(ForkedChild::kill);
        survivors.iter_mut().chain([&mut checker]).for_each(ForkedChild::join);

        arena.check().unwrap();
        let after = arena.counters();
        assert!(after.evictions() > before.evictions() && after.hits() > 0, "{after:?}");
        assert_eq!(after.keys(), arena.keys().count());
        arena.clear().unwrap();
        if let Err(error) = arena.alloc(arena.capacity()) {
            panic!("space was lost: {error}: {:?}", arena.stats());
        }
        println!("{kills} kills in {:?}, {after:?}", begun.elapsed());
    });
}
