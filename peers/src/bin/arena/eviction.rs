//! A full arena that evicts: what a put loses, and how long it takes. Each row comes at two sizes.

use std::time::Duration;

use anyhow::{Result, ensure};
use peers::{Figure, Rows};
use pinhold::Arena;
use pinhold::arena::WhenFull;

use crate::sizes::Random;
use crate::{KIB, MIB};

pub fn add(rows: &Rows) {
    for times in [1, 10] {
        let add = |name: &str, mebibytes: usize, measure: &dyn Fn(&Arena) -> Result<Figure>| {
            let name = format!("full/{name}/{}MiB", times * mebibytes);
            rows.add(&name, || measure(&evicting(times * mebibytes * MIB)?));
        };
        add("all-held", 512, &|arena| Ok(all_held(arena)?.at_most(100.0)));
        add("failed-put", 256, &|arena| Ok(failed_put(arena)?.at_most(0.0)));
        add("sizes-shift", 128, &|arena| Ok(sizes_shift(arena)?.at_least(90.0)));
        add("evicted", 640, &|arena| Ok(evicted_for_need(arena)?.at_most(1.5)));
        add("stall", 640, &|arena| {
            let [ours, small] = [stall(arena)?, stall(&evicting(64 * MIB)?)?];
            Ok(Figure::ratio(ours, "64 MiB", small, "ns").at_most(3.0))
        });
        rows.add(&format!("full/refused-after-removal/{}MiB", times * 16), || {
            let arena = Arena::anonymous().size(times * 16 * MIB).create()?;
            Ok(refused_after_removal(&arena)?.at_most(0.0))
        });
    }
}

pub fn evicting(size: usize) -> Result<Arena> {
    Ok(Arena::anonymous().size(size).when_full(WhenFull::Evict).create()?)
}

/// Stores values until the first is evicted, and returns how many it stored.
pub fn fill(arena: &Arena, value: &[u8]) -> Result<usize> {
    let mut count = 0usize;
    while arena.key_count()? == count {
        arena.put(count.to_le_bytes(), value)?;
        count += 1;
    }
    Ok(count)
}

/// The CPU time of `work`, which leaves out the time that other programs take.
fn cpu_time(work: impl FnOnce()) -> Duration {
    let now = || {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `now` is valid for writing.
        unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut now) };
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    };
    let start = now();
    work();
    now() - start
}

/// The time of a put that fails because every value has a view.
fn all_held(arena: &Arena) -> Result<Figure> {
    let mut views = Vec::new();
    loop {
        let (key, mut is_stored) = (views.len().to_le_bytes(), false);
        let time = cpu_time(|| is_stored = arena.put(key, [1; 4 * KIB]).is_ok());
        if !is_stored {
            return Ok(Figure::value(time.as_secs_f64() * 1e3, "ms"));
        }
        views.push(arena.get(key)?);
    }
}

/// The values lost to puts that fail because scattered views leave no run of 16 MiB.
fn failed_put(arena: &Arena) -> Result<Figure> {
    let count = fill(arena, &[1; 60_000])?;
    let view = |key: usize| arena.get(key.to_le_bytes());
    let _views = (0..count).step_by(50).map(view).collect::<Result<Vec<_>, _>>()?;
    let (before, large) = (arena.key_count()?, vec![1; 16 * MIB - 64 * KIB]);
    ensure!((0..6).all(|_| arena.put("large", &large).is_err()), "the put should have failed");
    Ok(Figure::value((before - arena.key_count()?) as f64, "values"))
}

/// The arena is full of values of 100 bytes, of which 2% stay in use. Then come values of 100 KB
/// that add up to 30% of it. This is their hit rate in the sixth round of five gets of each.
fn sizes_shift(arena: &Arena) -> Result<Figure> {
    let (value, mut random) = (vec![1; 100_000], Random::new());
    let hit = |key: usize, len: usize| -> Result<bool> {
        let key = key.to_le_bytes();
        Ok(arena.get(key)?.is_some() || arena.put(key, &value[..len]).map(|()| false)?)
    };
    let used: Vec<_> = (0..fill(arena, &value[..100])?).filter(|_| random.below(50) == 0).collect();
    let (large, mut hits) = (arena.size() / 128 / MIB * 400, 0);
    for step in 0..600 {
        used.iter().try_for_each(|&key| hit(key, 100).map(drop))?;
        for _ in 0..large / 20 {
            hits += usize::from(hit(1 << 40 | random.below(large), 100_000)? && step >= 500);
        }
    }
    Ok(Figure::value(100.0 * hits as f64 / (5 * large) as f64, "%"))
}

/// The bytes that a put of 4 KiB to 1 MiB evicts, as a multiple of its own. The arena has values of
/// 4 KiB that were stored and read at random, so old ones lie scattered among new ones.
fn evicted_for_need(arena: &Arena) -> Result<Figure> {
    let (value, mut random) = (vec![1; MIB], Random::new());
    let count = fill(arena, &value[..4 * KIB])?;
    for key in count..2 * count {
        arena.put(key.to_le_bytes(), &value[..4 * KIB])?;
        arena.get((key - random.below(count)).to_le_bytes())?;
    }
    let mut sum = 0.0;
    for key in 2 * count..2 * count + 200 {
        let (before, len) = (arena.key_count()?, (4 * KIB) << random.below(9));
        arena.put(key.to_le_bytes(), &value[..len])?;
        sum += ((before + 1 - arena.key_count()?) * 4 * KIB) as f64 / len as f64;
    }
    Ok(Figure::value(sum / 200.0, "×"))
}

/// The slowest of 10,000 puts that come after every value was read, in nanoseconds. It is the least
/// of five tries, since an interrupt can slow any one put.
fn stall(arena: &Arena) -> Result<f64> {
    let (mut next, mut least) = (fill(arena, &[1; 1000])?, Duration::MAX);
    for _ in 0..5 {
        (0..next).try_for_each(|key| arena.get(key.to_le_bytes()).map(drop))?;
        let put = |key: usize| arena.put(key.to_le_bytes(), [1; 1000]).expect("it can evict");
        let times = (next..next + 10_000).map(|key| cpu_time(|| put(key)));
        least = least.min(times.max().expect("there were puts"));
        next += 10_000;
    }
    Ok(least.as_nanos() as f64)
}

/// How many of a million puts fail in a full arena that refuses, each after one key was removed.
fn refused_after_removal(arena: &Arena) -> Result<Figure> {
    let put = |key: usize| arena.put(key.to_le_bytes(), [1; 20]).is_ok();
    let (mut keys, mut random) = (Vec::from_iter((0..).take_while(|&key| put(key))), Random::new());
    let full = keys.len();
    for key in full..full + 1_000_000 {
        arena.remove_key(keys.swap_remove(random.below(keys.len())).to_le_bytes())?;
        keys.extend(put(key).then_some(key));
    }
    Ok(Figure::value((full - keys.len()) as f64, "puts"))
}
