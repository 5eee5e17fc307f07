//! What a pool's and an arena's memory does to the program's forks and core dumps.

use std::env;

use pinhold::{Arena, HugePages, Pool};
use pinhold_testkit::{Mappings, alone, in_child};

use crate::support::*;

/// Whether the kernel would write the page at `start` to a core dump.
fn is_dumped(start: *const u8) -> bool {
    !Mappings::detailed().containing(start).has_flag("dd")
}

fn assert_dumped(expected: bool) {
    let (pool, arena) = (Rig::new(64 * MIB).pool(), Arena::anonymous().size(MIB).create().unwrap());
    let (slab, temporary) = (pool.get(1).unwrap(), pool.get(5 * MIB).unwrap());
    let (block, view) = (arena.alloc(1).unwrap(), arena.alloc(1).unwrap().freeze().unwrap());
    let starts = [slab.as_ptr(), temporary.as_ptr(), block.as_ptr(), view.as_ptr()];
    assert_eq!(starts.map(is_dumped), [expected; 4]);
}

#[test]
fn slabs_and_arenas_stay_out_of_core_dumps() {
    alone(|| assert_dumped(false));
}

#[test]
fn a_setting_puts_them_in() {
    alone(|| {
        // SAFETY: no other thread of this process reads the environment.
        unsafe { env::set_var("PINHOLD_CORE_DUMP", "1") };
        assert_dumped(true);
    });
}

#[test]
fn a_child_gets_zeroes_of_a_pool_that_is_wiped_and_the_parent_keeps_its_pages() {
    for (wipe, huge_pages) in
        [(false, HugePages::Never), (true, HugePages::Never), (true, HugePages::Always)]
    {
        let Some((mut ring, domain)) = ring_domain(8, 64 * MIB) else { return };
        let pool =
            Pool::builder(&domain).wipe_on_fork(wipe).huge_pages(huge_pages).build().unwrap();
        let mut buffer = pool.get(4 * KIB).unwrap();
        buffer.fill(7);
        in_child(|| assert_eq!(*buffer, [if wipe { 0 } else { 7 }; 4 * KIB]));
        assert_eq!(*buffer, [7; 4 * KIB]);
        assert_reaches_buffer(&mut ring, &domain, &mut buffer);
    }
}
