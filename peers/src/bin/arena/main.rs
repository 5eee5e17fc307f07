//! The arena's rows: blocks against iceoryx2 and Boost.Interprocess, and keys against LMDB.

mod batches;
mod blocks;
mod boost;
mod crowds;
mod eviction;
mod hand_over;
mod iceoryx;
mod keys;
mod killed;
mod making;
mod once;
mod sizes;
mod space;
mod views;
mod watching;

use anyhow::Result;
use peers::{Rows, Side, compare, compare_in_processes, each, opaque};
use pinhold::Arena;

use blocks::{Placing, mixed, singly};
use keys::Dataset;
use sizes::Plan;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

fn arena() -> Result<Arena> {
    Ok(Arena::anonymous().size(GIB).create()?)
}

fn attaching(arena: &Arena) -> Side<'_> {
    Side::one(format!("{} MiB", arena.size() / MIB), move || {
        each(move || _ = opaque(Arena::from_fd(arena).expect("it can be opened").size()))
    })
}

fn main() {
    let rows = Rows::new("arena");
    rows.add("iceoryx2/4KiB", || {
        let arena = arena()?;
        let ours = singly(&arena, 4 * KIB, 1, Placing::Default);
        Ok(compare(ours, iceoryx::singly())?.speedup().at_least(5.0))
    });
    rows.add("iceoryx2/hand-over", || {
        Ok(compare_in_processes(hand_over::through(&arena()?)?, iceoryx::hand_over())?.speedup())
    });
    rows.add("boost/mixed", || {
        let (arena, plan) = (arena()?, Plan::new());
        let ours = mixed(&arena, &plan, 1, Placing::Default);
        Ok(compare(ours, boost::mixed(GIB, &plan)?)?.speedup().at_least(8.0))
    });

    for (case, placing) in [("own", Placing::Default), ("shared", Placing::OneSubPool)] {
        let judged = |figure: peers::Figure| match placing {
            Placing::Default => figure.at_most(1.2),
            Placing::OneSubPool => figure.at_most(2.0),
        };
        rows.add(&format!("two-processes/{case}-sub-pool/4KiB"), || {
            let arena = arena()?;
            let side = |processes| singly(&arena, 4 * KIB, processes, placing);
            Ok(judged(compare_in_processes(side(2), side(1))?.cost()))
        });
        rows.add(&format!("two-processes/{case}-sub-pool/mixed"), || {
            // One each: the blocks of the side that is waiting would otherwise be in the way.
            let (arenas, plan) = ([arena()?, arena()?], Plan::new());
            let side = |processes: usize| mixed(&arenas[processes - 1], &plan, processes, placing);
            Ok(judged(compare_in_processes(side(2), side(1))?.cost()))
        });
    }

    rows.add("fill", || Ok(space::fill(&arena()?).at_least(90.0)));
    rows.add("metadata", || Ok(space::metadata(&arena()?).at_most(2.0)));
    rows.add("attach/4GiB", || {
        let [large, small] = [4 * GIB, 16 * MIB].map(|size| Arena::anonymous().size(size).create());
        Ok(compare(attaching(&large?), attaching(&small?))?.cost())
    });

    watching::add(&rows);
    making::add(&rows);
    killed::add(&rows);

    for (case, count, len) in [("600KB", 1000, 600_000), ("100B", 1_000_000, 100)] {
        rows.add(&format!("keys/lmdb/{case}"), || {
            let dataset = Dataset::new(count, len);
            let arena = dataset.in_arena()?;
            Ok(compare(dataset.gets(&arena, 1), dataset.lmdb_gets()?)?.speedup().at_least(2.0))
        });
        rows.add(&format!("keys/two-processes/{case}"), || {
            let dataset = Dataset::new(count, len);
            let arena = dataset.in_arena()?;
            let pairs = compare_in_processes(dataset.gets(&arena, 2), dataset.gets(&arena, 1))?;
            Ok(pairs.cost().at_most(1.2))
        });
    }
    batches::add(&rows);
    once::add(&rows);
    views::add(&rows);
    crowds::add(&rows);
    eviction::add(&rows);
}
