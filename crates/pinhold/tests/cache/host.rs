//! A cache must not use up the program's mappings or its lockable memory.

use std::{fs, io};

use pinhold::registrar::Mlock;
use pinhold::{Cache, Domain};
use pinhold_testkit::{Call, Mappings, alone, process_size};

use crate::support::*;

fn mappings() -> usize {
    Mappings::brief().iter().count()
}

/// Uses a quarter of `vm.max_map_count`, with pages whose rights alternate so that they cannot
/// merge. Returns the limit and the pages.
fn use_a_quarter_of_the_mappings() -> (usize, Pages) {
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap();
    let pages = Pages::untracked(limit / 4);
    for number in (0..limit / 4).step_by(2) {
        set_rights(pages.page(number).as_ptr().addr(), libc::PROT_READ).unwrap();
    }
    (limit, pages)
}

fn set_rights(address: usize, rights: libc::c_int) -> io::Result<()> {
    // SAFETY: the page is the test's own, and is only read.
    let status = unsafe { libc::mprotect(address as _, page(), rights) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Only root may lock this much, so the registrar splits mappings with `mprotect` instead.
#[test]
fn default_caches_together_leave_half_of_the_mappings() {
    alone(|| {
        let (limit, _quarter) = use_a_quarter_of_the_mappings();
        let (pages, caches) = (Pages::tracked(limit), [fake_cache(), fake_cache(), fake_cache()]);
        for (fake, _) in &caches {
            fake.on_call(|call| match call {
                Call::Register(range) => set_rights(range.start, libc::PROT_READ),
                Call::Deregister(range) => {
                    set_rights(range.start, libc::PROT_READ | libc::PROT_WRITE)
                }
            });
        }
        let mut most = [0; 3];
        for number in (0..limit - 1).step_by(2) {
            let turn = number * caches.len() / limit;
            let (_, cache) = &caches[turn];
            assert_eq!(key_id(cache, pages.page(number)), key_id(cache, pages.page(number)));
            // A cache that has stopped growing keeps its size, to within one batch of evictions.
            let regions = cache.stats().regions();
            most[turn] = regions.max(most[turn]);
            assert!(regions + 32 >= most[turn], "{regions} of {most:?}");
        }
        assert!((limit / 3..limit / 2).contains(&mappings()), "{}", mappings());
    });
}

#[test]
fn watching_leaves_half_of_the_mappings() {
    alone(|| {
        if !can_watch() {
            return;
        }
        let ((limit, _quarter), (_, cache)) = (use_a_quarter_of_the_mappings(), fake_cache());
        let mut kept = Vec::new();
        for _ in 0..limit / 3 {
            let mut pages = Pages::untracked(1);
            pages[0] = 1;
            key_id(&cache, &pages);
            kept.push(pages);
        }
        assert!(mappings() < limit / 2, "{}", mappings());
        assert!(cache.stats().advice().unwrap().contains("vm.max_map_count"));
    });
}

#[test]
fn a_block_that_grows_takes_no_lock_along() {
    alone(|| {
        let cache =
            Cache::builder(&Domain::builder(Mlock::new()).build().unwrap()).build().unwrap();
        // SAFETY: the call takes only numbers.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
        for _ in 0..20 {
            let mut block = vec![1u8; 256 << 10];
            cache.get(&block).unwrap();
            for len in [512 << 10, 1 << 20, 2 << 20] {
                block.resize(len, 2);
            }
            cache.flush().unwrap();
            assert_eq!(process_size("VmLck"), 0);
        }
    });
}
