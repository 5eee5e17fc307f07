//! The pool's rows: `get` and drop, against other ways to get a buffer.

mod bookkeeping;
mod dpdk;
mod forks;
mod hpx;
mod patterns;
mod sources;

use anyhow::Result;
use mimalloc::MiMalloc;
use peers::{Idle, Rows, compare, floor};
use pinhold::{Domain, Pool};

use patterns::{across_threads, bursts, singly, stashed_bursts, stashed_singly};

const BUDGET: usize = 256 << 20;
const KIB: usize = 1 << 10;
/// The size of the smallest default class.
const SMALLEST: usize = 512;

fn pool() -> Result<Pool<Idle>> {
    let domain = Domain::builder(Idle::default()).budget(BUDGET).build()?;
    Ok(Pool::builder(&domain).build()?)
}

fn main() {
    let rows = Rows::new("pool");
    for (case, threads, target) in [("one-thread", 1, 3.0), ("two-threads", 2, 50.0)] {
        rows.add(&format!("hpx/{case}"), || {
            let pairs = compare(singly(&pool()?, KIB, threads), hpx::singly(KIB, threads)?)?;
            Ok(pairs.speedup().at_least(target))
        });
    }

    for (case, threads) in [("one-thread", 1), ("two-threads", 2)] {
        rows.add(&format!("dpdk/{case}/singly"), || {
            let pairs =
                compare(singly(&pool()?, KIB, threads), dpdk::side("singly", KIB, threads)?)?;
            Ok(pairs.speedup().at_least(1.2))
        });
        rows.add(&format!("dpdk/{case}/bursts"), || {
            let pairs =
                compare(bursts(&pool()?, KIB, threads), dpdk::side("bursts", KIB, threads)?)?;
            Ok(pairs.speedup().at_least(1.0))
        });
        rows.add(&format!("dpdk/{case}/stash/singly"), || {
            let (pool, theirs) = (pool()?, dpdk::side("singly", KIB, threads)?);
            Ok(compare(stashed_singly(&pool, KIB, threads), theirs)?.speedup().at_least(1.2))
        });
        rows.add(&format!("dpdk/{case}/stash/bursts"), || {
            let (pool, theirs) = (pool()?, dpdk::side("bursts", KIB, threads)?);
            Ok(compare(stashed_bursts(&pool, KIB, threads), theirs)?.speedup().at_least(1.2))
        });
    }
    rows.add("dpdk/one-thread/bulk", || {
        Ok(compare(bursts(&pool()?, KIB, 1), dpdk::side("bulk", KIB, 1)?)?.speedup())
    });

    for (kib, [alone, in_bursts, across]) in [(1, [1.5, 1.3, 1.0]), (64, [3.0, 4.0, 2.0])] {
        let size = kib * KIB;
        rows.add(&format!("mimalloc/{kib}KiB/singly"), || {
            let pairs = compare(singly(&pool()?, size, 1), singly(&MiMalloc, size, 1))?;
            Ok(pairs.speedup().at_least(alone))
        });
        rows.add(&format!("mimalloc/{kib}KiB/bursts"), || {
            let pairs = compare(bursts(&pool()?, size, 1), bursts(&MiMalloc, size, 1))?;
            Ok(pairs.speedup().at_least(in_bursts))
        });
        rows.add(&format!("mimalloc/{kib}KiB/across-threads"), || {
            let pairs = compare(across_threads(&pool()?, size), across_threads(&MiMalloc, size))?;
            Ok(pairs.speedup().at_least(across))
        });
    }

    rows.add("two-threads/singly", || {
        let pool = pool()?;
        Ok(compare(singly(&pool, KIB, 2), singly(&pool, KIB, 1))?.cost().at_most(1.15))
    });
    rows.add("two-threads/bursts", || {
        let pool = pool()?;
        Ok(compare(bursts(&pool, KIB, 2), bursts(&pool, KIB, 1))?.cost().at_most(1.15))
    });

    rows.add("floor", || Ok(compare(singly(&pool()?, KIB, 1), floor(1))?.cost()));

    rows.add("fork", forks::wiped_against_copied);

    for (class, size) in [("512B", SMALLEST), ("16KiB", 16 * KIB)] {
        rows.add(&format!("bookkeeping/{class}"), || {
            Ok(bookkeeping::share_of_pinned_bytes(size)?.at_most(2.0))
        });
    }
}
