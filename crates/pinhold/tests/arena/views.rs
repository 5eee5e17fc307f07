//! Arenas whose views are all taken. Each test runs alone, since a fork would inherit the views.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use pinhold::{Arena, View};
use pinhold_testkit::{alone, eventually};

use crate::support::*;

/// Where the header has the hints by which free hazards are found.
const HINTS: std::ops::Range<usize> = 1920..4096;

fn with_key(max_views: usize) -> (Arena, File) {
    let arena = Arena::anonymous().size(4 * MIB).max_views(max_views).create().unwrap();
    arena.put("key", "value").unwrap();
    let file = arena.as_fd().try_clone_to_owned().unwrap().into();
    (arena, file)
}

fn all_views(arena: &Arena) -> Vec<View> {
    Vec::from_iter(std::iter::from_fn(|| arena.get("key").ok()?))
}

#[test]
fn each_view_that_any_client_drops_can_be_taken_again_at_once() {
    alone(|| {
        for max_views in [1, 33, 5000, 70_001] {
            let (arena, mut random) = (with_key(max_views).0, Random(max_views as u64));
            let clients = [Arena::from_fd(&arena).unwrap(), arena];
            let mut views = Vec::from_iter(clients.iter().flat_map(all_views));
            assert_eq!(views.len(), max_views + 32);
            for round in 0..60 {
                let most = if round % 20 == 19 { views.len() } else { views.len().min(600) };
                (0..random.size(1, most))
                    .for_each(|_| drop(views.swap_remove(random.below(views.len()))));
                if round % 3 == 0 {
                    clients[0].put("key", "value").and(clients[0].reclaim()).unwrap();
                }
                views.extend(
                    [round, round + 1].iter().flat_map(|turn| all_views(&clients[turn % 2])),
                );
                assert_eq!(views.len(), max_views + 32, "in round {round}");
            }
            clients[0].check().unwrap();
        }
    });
}

#[test]
fn wrong_hints_cost_no_view() {
    alone(|| {
        for seed in 0..4 {
            let (arena, file) = with_key(5000);
            let hints =
                if seed == 0 { vec![0xff; HINTS.len()] } else { pattern(seed, HINTS.len()) };
            file.write_all_at(&hints, HINTS.start as u64).unwrap();
            assert_eq!(all_views(&arena).len(), 5016);
            assert_all_free(&arena);
        }
    });
}

#[test]
fn a_view_that_was_dropped_with_no_hint_is_found() {
    alone(|| {
        let (arena, file) = with_key(100_000);
        let (mut views, other) = (all_views(&arena), Arena::from_fd(&arena).unwrap());
        let _others = all_views(&other);
        // A client of the first release leaves the hints as they were.
        let mut hints = vec![0; HINTS.len()];
        file.read_exact_at(&mut hints, HINTS.start as u64).unwrap();
        views.swap_remove(50_000);
        file.write_all_at(&hints, HINTS.start as u64).unwrap();
        eventually("a view is given", || other.get("key").is_ok());
    });
}
