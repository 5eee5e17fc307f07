//! What every registrar must do.

use std::sync::Mutex;
use std::thread;

use pinhold::{Access, Registrar};
use pinhold_loopback::Loopback;

use crate::rigs::{self, Rig};
use crate::support::{Memory, Region, in_child, page, pages};

fn assert_reaches<R: Registrar>(
    devices: &mut [Box<dyn Loopback<Key = R::Key>>],
    region: &Region<R>,
) {
    for device in devices {
        region.assert_reached_by(&mut **device);
    }
}

fn moves_bytes_at_any_alignment<R: Registrar>(mut rig: Rig<R>) {
    let memory = Memory::new(3 + (200 << 10) / page());
    for bytes in [0..1, pages(0..1), page() - 1..page() + 1, 7..(200 << 10) + 3] {
        let region = memory.pin(&rig.registrar, bytes);
        assert_reaches(&mut rig.devices, &region);
        region.end();
    }
}

fn a_key_covers_its_region_and_no_more<R: Registrar>(mut rig: Rig<R>) {
    let memory = Memory::new(1);
    let region = memory.pin(&rig.registrar, 100..200);
    let bytes = region.fill();
    for device in &mut rig.devices {
        let mut read = |offset| device.read(memory.at(offset).as_ptr(), 10, &region.key);
        if let Some(checks_keys) = rig.checks_keys {
            assert_eq!([read(99).is_err(), read(191).is_err()], [checks_keys; 2]);
        }
        assert_eq!(read(190).unwrap(), bytes[90..]);
    }
    region.end();
}

fn takes_every_access<R: Registrar>(mut rig: Rig<R>) {
    let memory = Memory::new(1);
    for access in [
        Access::LOCAL_READ,
        Access::LOCAL_WRITE | Access::RELAXED_ORDERING,
        Access::REMOTE_READ,
        Access::REMOTE_WRITE,
        Access::REMOTE_ATOMIC,
    ] {
        let region = memory.register(&rig.registrar, pages(0..1), access).unwrap();
        let bytes = region.fill();
        for device in &mut rig.devices {
            assert!(region.seen_by(&mut **device) == bytes, "{access:?}");
        }
        region.end();
    }
}

fn overlapping_regions_end_apart<R: Registrar>(mut rig: Rig<R>) {
    let memory = Memory::new(3);
    let [first, twin, shifted] =
        [0..2, 0..2, 1..3].map(|range| memory.pin(&rig.registrar, pages(range)));
    first.end();
    assert_reaches(&mut rig.devices, &twin);
    twin.end();
    assert_reaches(&mut rig.devices, &shifted);
    shifted.end();
}

fn a_late_end_spares_the_next_region<R: Registrar>(mut rig: Rig<R>) {
    let memory = Memory::new(2);
    let old = memory.pin(&rig.registrar, pages(0..2));
    memory.replace(pages(0..2));
    let new = memory.pin(&rig.registrar, pages(0..2));
    old.end();
    assert_reaches(&mut rig.devices, &new);
    new.end();
}

fn ends_after_the_memory_is_gone<R: Registrar>(rig: Rig<R>) {
    let memory = Memory::new(2);
    let region = memory.pin(&rig.registrar, pages(0..2));
    memory.unmap(pages(0..2));
    region.end();
}

fn states_its_limits_and_costs<R: Registrar>(rig: Rig<R>) {
    let (registrar, limits) = (&rig.registrar, rig.registrar.limits());
    assert!(!registrar.name().is_empty());
    assert!(limits.max_region_len() >= page() && limits.max_regions() >= 1);
    assert_eq!(registrar.cost(page(), page()), page() * rig.devices.len());
    assert_eq!(registrar.cost(page() - 1, 2), 2 * page() * rig.devices.len());
}

fn serves_every_thread_that_its_limits_allow<R: Registrar>(rig: Rig<R>) {
    let (memory, registrar, devices) = (Memory::new(1), &rig.registrar, Mutex::new(rig.devices));
    // More rounds than a ring has slots, so that each slot is used again.
    let work = |part: usize| {
        for _ in 0..20 {
            let region = memory.pin(registrar, part * 100..part * 100 + 100);
            assert_reaches(&mut devices.lock().unwrap(), &region);
            region.end();
        }
    };
    thread::scope(|scope| {
        if !registrar.limits().is_single_threaded() {
            (1..4).for_each(|part| _ = scope.spawn(move || work(part)));
        }
        work(0);
    });
}

fn a_child_cannot_harm_the_parent<R: Registrar>(rig: Rig<R>) {
    let Rig { registrar, mut devices, .. } = rig;
    let memory = Memory::new(1);
    let region = memory.pin(&registrar, pages(0..1));
    in_child(|| {
        // SAFETY: the child ends without using or dropping the originals.
        let (region, registrar) = unsafe { (std::ptr::read(&region), std::ptr::read(&registrar)) };
        // Each may be refused. Whatever is not would take the slot that the parent is using.
        let _ = region.try_end();
        for _ in 0..16 {
            let _ = memory.register(&registrar, pages(0..1), Access::LOCAL_WRITE);
        }
        drop(registrar);
    });
    assert_reaches(&mut devices, &region);
    region.end();
}

/// Calls the macro `then` with the names of all the tests.
macro_rules! with_tests {
    ($then:ident!($($before:tt)*)) => {
        with_tests!(@no_overlaps $then!($($before)*
            overlapping_regions_end_apart
            a_late_end_spares_the_next_region
        ));
    };
    (@no_overlaps $then:ident!($($before:tt)*)) => {
        $then!($($before)*
            moves_bytes_at_any_alignment
            a_key_covers_its_region_and_no_more
            takes_every_access
            ends_after_the_memory_is_gone
            states_its_limits_and_costs
            serves_every_thread_that_its_limits_allow
            a_child_cannot_harm_the_parent
        );
    };
}

macro_rules! conform {
    ($($(#[$attribute:meta])? $module:ident: $rig:ident,)*) => {$(
        mod $module {
            with_tests!(conform!(@tests [$(#[$attribute])?] $rig:));
        }
    )*};
    (@tests $attributes:tt $rig:ident: $($test:ident)*) => {
        $(conform!(@test $attributes $rig $test);)*
    };
    (@test [$($attribute:tt)*] $rig:ident $test:ident) => {
        #[test]
        $($attribute)*
        fn $test() {
            if let Some(rig) = super::rigs::$rig() {
                super::$test(rig);
            }
        }
    };
}

conform! {
    mlock: mlock,
    users_own: users_own,
    one_ring: one_ring,
    single_issuer_ring: single_issuer_ring,
    two_rings: two_rings,
    list_of_rings: list_of_rings,
    own_and_ring: own_and_ring,
    two_of_three: two_of_three,
    any_own_and_ring: any_own_and_ring,
    #[ignore = "needs the guest"] guest_nic: nic,
    #[ignore = "needs the guest"] guest_list_of_nics: list_of_nics,
    #[ignore = "needs the guest"] guest_nic_and_ring: nic_and_ring,
    #[ignore = "needs the guest"] guest_single_issuer_ring: single_issuer_ring,
}

/// A library takes long to start, and needs a process of its own. So each rig is one test.
#[cfg(all(feature = "fabric", feature = "ucx"))]
mod libraries {
    use pinhold::registrar::{Fabric, Ucx};
    use pinhold_testkit::{Loop, alone_with_alarm};

    use crate::libraries::{Device, Library};

    fn conforms<R: Library>(flags: u32) {
        alone_with_alarm(|| {
            let Some(device) = Device::<R>::open(flags) else { return };
            macro_rules! each {
                ($($test:ident)*) => {$(
                    println!(stringify!($test));
                    super::$test(device.local());
                    super::$test(device.remote(flags));
                )*};
            }
            with_tests!(each!());
        });
    }

    #[test]
    fn on_fabric() {
        conforms::<Fabric>(0);
    }

    #[test]
    fn on_ucx() {
        conforms::<Ucx>(0);
    }

    #[test]
    #[ignore = "needs the guest"]
    fn guest_on_fabric() {
        conforms::<Fabric>(Loop::VERBS);
    }

    #[test]
    #[ignore = "needs the guest"]
    fn guest_on_ucx() {
        conforms::<Ucx>(Loop::VERBS);
    }
}

/// The simulated driver needs a process of its own.
#[cfg(feature = "cuda")]
mod cuda {
    use pinhold::Registrar;
    use pinhold::registrar::{Both, Cuda, Uring};
    use pinhold_testkit::{FakeCuda, alone_with_alarm};

    use super::assert_reaches;
    use crate::cuda_copies::Copies;
    use crate::rigs::{Rig, ring_loopback, verbs_loopback};
    use crate::support::{Memory, assert_says, pages};

    /// What the two tests of overlaps ask of a registrar that refuses them.
    fn overlaps_are_refused_even_after_the_pages_are_replaced<R: Registrar>(mut rig: Rig<R>) {
        let memory = Memory::new(3);
        let old = memory.pin(&rig.registrar, pages(0..2));
        for range in [0..2, 0..1, 1..3] {
            assert_says(&memory.refusal(&rig.registrar, pages(range)), "another domain");
        }
        assert_reaches(&mut rig.devices, &old);
        memory.replace(pages(0..2));
        memory.refusal(&rig.registrar, pages(0..2));
        old.end();
        let new = memory.pin(&rig.registrar, pages(0..2));
        assert_reaches(&mut rig.devices, &new);
        new.end();
    }

    fn conforms<R: Registrar>(rig: fn(Cuda, Copies) -> Rig<R>) {
        alone_with_alarm(|| {
            let Some(fake) = FakeCuda::load().and_then(FakeCuda::hold_pages) else { return };
            let rig = || rig(Cuda::open(0).unwrap(), Copies::new(fake));
            macro_rules! each {
                ($($test:ident)*) => {$(
                    println!(stringify!($test));
                    super::$test(rig());
                )*};
            }
            with_tests!(@no_overlaps each!());
            overlaps_are_refused_even_after_the_pages_are_replaced(rig());
            assert_eq!([c"REGISTERED", c"CALLS_IN_CHILDREN"].map(|it| fake.get(it)), [0, 0]);
        });
    }

    #[test]
    fn alone() {
        conforms(|cuda, copies| Rig::new(cuda).with(copies, |key| key));
    }

    #[test]
    fn beside_a_ring() {
        conforms(|cuda, copies| {
            let ring = ring_loopback().unwrap();
            let rig = Rig::new(Both::new(Uring::new(&ring, 0..16).unwrap(), cuda).unwrap());
            rig.with(ring, |key| &key.0).with(copies, |key| &key.1)
        });
    }

    #[test]
    #[ignore = "needs the guest"]
    fn guest_beside_a_nic() {
        conforms(|cuda, copies| {
            let (verbs, nic) = verbs_loopback();
            let rig = Rig::new(Both::new(verbs, cuda).unwrap());
            rig.with(nic, |key| &key.0).with(copies, |key| &key.1)
        });
    }
}
