//! The steps that a request takes, which the public API does not show.

use std::io;
use std::ptr::NonNull;

use super::front::Cache;
use crate::{Access, Domain, Registrar, TrackedRange};

struct Nothing;

impl Registrar for Nothing {
    type Key = ();

    unsafe fn register(&self, _: NonNull<u8>, _: usize, _: Access) -> io::Result<()> {
        Ok(())
    }

    unsafe fn deregister(&self, _: NonNull<u8>, _: usize, (): ()) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn remote_entries_on_one_page_lengthen_no_chain() {
    let (domain, mut buffer) = (Domain::builder(Nothing).budget(1 << 40).build(), vec![0; 1 << 16]);
    let domain = domain.unwrap();
    let cache = Cache::builder(&domain).max_regions(1 << 20).build().unwrap();
    let start = NonNull::from(&mut buffer[..]).cast();
    // SAFETY: the buffer outlives the range and the holds, and the registrar has no peers.
    unsafe {
        let _tracked = TrackedRange::new(start, 1 << 16).unwrap();
        for (offset, len) in (1..=2000).flat_map(|step| [(0, 8 * step), (step, 4096)]) {
            cache.get_raw(start.add(offset).as_ptr(), len, Access::REMOTE_READ).unwrap();
        }
        assert_eq!(cache.stats().regions(), 4000);
        assert!(domain.core.table.lock().overlapping(&(0..usize::MAX)).is_empty());
        // Half full, a table of random chains has one this long less than once in 10^14 runs.
        assert!(domain.core.exact.longest_chain() < 16);
    }
}

#[test]
fn an_outdated_link_never_leads_to_another_domains_region() {
    let [one, other] = [(); 2].map(|()| Domain::builder(Nothing).build().unwrap());
    let record_in = |domain: &Domain<Nothing>| {
        let registered = domain.register(vec![0; 100]).unwrap();
        let range = registered.as_ptr_range();
        let region = domain.core.table.first_covering(&(range.start.addr()..range.end.addr()));
        std::ptr::from_ref(region.unwrap())
    };
    let first = record_in(&one);
    assert_ne!(record_in(&other), first);
    assert_eq!(record_in(&one), first);
}
