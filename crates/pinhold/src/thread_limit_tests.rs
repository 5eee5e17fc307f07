//! A test that needs the private thread indexes.

use crate::registrar::Mlock;
use crate::runtime::thread::{Current, MAX_THREADS, take_index};
use crate::{Cache, Domain, Pool};

#[test]
fn a_thread_beyond_the_limit_is_served_without_an_index() {
    crate::testkit::alone(|| {
        assert_eq!(std::iter::from_fn(take_index).count(), MAX_THREADS - 1);
        let domain = Domain::builder(Mlock::new()).build().unwrap();
        // On one node, or a move to another CPU could add a slab.
        let pool = Pool::builder(&domain).node(0).build().unwrap();
        let cache = Cache::builder(&domain).build().unwrap();
        for _ in 0..3 {
            cache.get(&pool.get(1).unwrap()).unwrap();
        }
        assert_eq!((Current::get().index(), cache.stats().owned_hits()), (0, 3));
        assert_eq!(pool.stats().class_for(1).peak(), 1);
    });
}
