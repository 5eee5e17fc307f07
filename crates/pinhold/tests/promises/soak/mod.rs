//! Pool, cache and arena together on one tight budget: 64 threads in each of several processes,
//! forks, kills, a registrar that fails at random, and real I/O whose bytes are checked.
//!
//! `SOAK_SECONDS` and `SOAK_SEED` change how long the soak runs and what it does.

mod crowd;
mod flaky;
mod worker;

use std::fs::File;
use std::os::fd::FromRawFd;
use std::time::{Duration, Instant};
use std::{env, thread};

use pinhold::arena::WhenFull;
use pinhold::{Arena, Budget};
use pinhold_loopback::RingLoopback;
use pinhold_testkit::{ForkedChild, Random, alone, open_descriptors, process_size, skip};

use worker::{Commons, start_process};

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

fn resident_bytes() -> usize {
    process_size("RssAnon")
}

/// Works in rounds, each with a domain of its own, and checks that they leave nothing behind.
fn survive(commons: &Commons, seed: u64, seconds: u64) {
    let (rounds, mut first) = (3.max(seconds / 10), None);
    for round in 0..rounds {
        let length = Duration::from_secs(seconds) / rounds as u32;
        // A round that hangs is ended by the alarm.
        // SAFETY: the call takes only a number.
        unsafe { libc::alarm(length.as_secs() as u32 + 120) };
        worker::round(commons, seed + round, length);
        // SAFETY: the call only gives free memory back.
        unsafe { libc::malloc_trim(0) };
        let now = (open_descriptors(), resident_bytes());
        // The first round has started the library's threads, and made the tables that stay.
        let (descriptors, resident) = *first.get_or_insert(now);
        assert_eq!(now.0, descriptors, "descriptors leak");
        assert!(now.1 <= resident + (16 << 20), "memory grew from {resident} to {}", now.1);
    }
}

#[test]
fn soak() {
    alone(|| {
        if let Err(error) = RingLoopback::new() {
            return skip(&format!("no io_uring: {error}"));
        }
        if Budget::default().limit() < 64 << 20 {
            return skip("killed processes' rings stay charged for a while: needs ulimit -l 65536");
        }
        let (seconds, seed) = (setting("SOAK_SECONDS", 9), setting("SOAK_SEED", 1));
        // The loopback's I/O is over when its call returns, so a dead client needs no quarantine.
        let arena = Arena::anonymous().size(24 << 20).when_full(WhenFull::Evict);
        let arena = arena.quarantine(Duration::ZERO).claim_timeout(Duration::from_millis(50));
        let arena = arena.lock_timeout(Duration::from_secs(100)).create().unwrap();
        let mut ends = [0; 2];
        // SAFETY: the call fills in two new descriptors, which nothing else owns.
        let [handles_out, handles_in] = unsafe {
            assert_eq!(libc::pipe2(ends.as_mut_ptr(), libc::O_NONBLOCK), 0);
            ends.map(|end| File::from_raw_fd(end))
        };
        let commons = &Commons { arena, handles_in, handles_out };

        let mut survivor = start_process(|| survive(commons, seed, seconds));
        let (mut random, start, mut kills) = (Random(seed), Instant::now(), 0);
        let victim =
            |seed| start_process(move || worker::round(commons, seed, Duration::from_secs(3600)));
        let mut victims = [victim(random.bits()), victim(random.bits())];
        while start.elapsed().as_secs() < seconds {
            thread::sleep(Duration::from_millis(random.below(600) as u64));
            let mut old = std::mem::replace(&mut victims[random.below(2)], victim(random.bits()));
            old.kill();
            kills += 1;
        }
        victims.iter_mut().for_each(ForkedChild::kill);
        survivor.join();

        commons.arena.check().unwrap();
        commons.arena.clear().unwrap();
        // Children of killed processes die a moment later, and exports must time out.
        let whole = |_| {
            thread::sleep(Duration::from_millis(100));
            commons.arena.alloc(commons.arena.capacity()).is_ok()
        };
        assert!((0..300).any(whole), "space was lost: {:?}", commons.arena.stats());
        println!("{kills} kills in {seconds} s");
    });
}
