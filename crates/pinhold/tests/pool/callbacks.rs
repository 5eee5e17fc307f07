//! Loggers, keys, errors and registrars that panic, or that call back into the library.

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::{fmt, io, panic};

use pinhold::{Access, Arena, Domain, ErrorKind, Pool, Registrar};
use pinhold_testkit::{Call, Fake, alone_with_alarm, on_log, refuse_system_calls};

use crate::support::*;

/// Takes every path that logs, under each of the pool's and the budget's locks.
fn exercise(rig: &Rig, pool: Pool<Fake>) {
    drop(take(&pool, 4, UNIT));
    drop(pool.get(KIB).unwrap());
    drop(rig.pool().get(MIB / 2).unwrap());
    pool.trim().unwrap();
    let mut late = pool.get(UNIT).unwrap();
    drop(pool);
    assert!(rig.fake.is_live(late.key()));
    late.fill(1);
}

#[test]
fn a_logger_that_panics_loses_nothing() {
    alone_with_alarm(|| {
        on_log(|_| panic!("on purpose"));
        for checked in [false, true] {
            let rig = Rig::new(MIB);
            exercise(&rig, rig.builder().checked(checked).build().unwrap());
            rig.assert_empty();
        }
    });
}

#[test]
fn a_buffer_outlives_a_pool_whose_teardown_met_such_a_logger() {
    alone_with_alarm(|| {
        let rig = Rig::new(MIB);
        let pool = rig.pool();
        let late = pool.get(KIB).unwrap();
        refuse_system_calls(&[libc::SYS_membarrier]);
        on_log(|_| panic!("on purpose"));
        drop(pool);
        assert!(rig.fake.is_live(late.key()));
        drop(late);
        rig.assert_empty();
    });
}

#[test]
fn a_logger_may_use_the_pool() {
    static POOL: Mutex<Option<Pool<Fake>>> = Mutex::new(None);
    static USES: AtomicUsize = AtomicUsize::new(0);
    alone_with_alarm(|| {
        on_log(|_| {
            let Some(pool) = POOL.lock().unwrap().clone() else { return };
            drop([KIB, UNIT].map(|len| pool.get(len)));
            USES.fetch_add(pool.trim().is_ok().into(), SeqCst);
        });
        for checked in [false, true] {
            let rig = Rig::new(MIB);
            let pool = rig.builder().checked(checked).build().unwrap();
            *POOL.lock().unwrap() = Some(pool.clone());
            exercise(&rig, pool);
            let last = POOL.lock().unwrap().take();
            drop(last);
            rig.assert_empty();
            assert!(USES.swap(0, SeqCst) > 0);
        }
    });
}

/// The refusal is logged as an arena opens or, with `is_late`, as an arena closes.
fn open_an_arena_on_hearing_that_membarrier_is_refused(is_late: bool) {
    static USES: AtomicUsize = AtomicUsize::new(0);
    let arena = || Arena::anonymous().size(MIB).create().unwrap();
    alone_with_alarm(|| {
        let early = is_late.then(arena);
        refuse_system_calls(&[libc::SYS_membarrier]);
        on_log(move |line| {
            if line.args().to_string().contains("membarrier") {
                drop(arena());
                USES.fetch_add(1, SeqCst);
            }
        });
        let _block = early.unwrap_or_else(arena).alloc(1).unwrap();
        assert_eq!(USES.load(SeqCst), 1);
    });
}

#[test]
fn a_logger_may_open_an_arena_while_another_opens() {
    open_an_arena_on_hearing_that_membarrier_is_refused(false);
}

#[test]
fn a_logger_may_open_an_arena_while_another_closes() {
    open_an_arena_on_hearing_that_membarrier_is_refused(true);
}

#[test]
fn a_logger_may_open_the_arena_that_is_being_created() {
    static USES: AtomicUsize = AtomicUsize::new(0);
    let name = || format!("logged-{}", std::process::id());
    let arena = move || Arena::builder(name()).size(MIB).temporary(true).open_or_create().unwrap();
    alone_with_alarm(|| {
        refuse_system_calls(&[libc::SYS_mbind]);
        on_log(move |line| {
            if line.args().to_string().contains("not bound") {
                USES.fetch_add(arena().put("line", "logged").is_ok().into(), SeqCst);
            }
        });
        assert!(arena().contains("line").unwrap());
        assert_eq!(USES.load(SeqCst), 1);
    });
}

#[test]
fn a_registrar_that_asks_its_own_budget_for_memory_is_refused() {
    alone_with_alarm(|| {
        let rig = Rig::new(MIB);
        let other = Domain::builder(Fake::new()).shared_budget(rig.domain.budget()).build();
        let pools = [rig.pool(), Pool::builder(&other.unwrap()).build().unwrap()];
        let (inner, domain) = (pools.clone(), rig.domain.clone());
        let elsewhere = Rig::new(MIB).pool();
        rig.fake.on_call(move |_| {
            let words = "called back";
            for pool in &inner {
                assert_fails(pool.get(UNIT), ErrorKind::InvalidInput, words);
                assert_fails(pool.trim(), ErrorKind::InvalidInput, words);
            }
            assert_fails(Pool::builder(&domain).build(), ErrorKind::InvalidInput, words);
            let registered = domain.register(vec![0]);
            assert_fails(registered, ErrorKind::InvalidInput, words);
            elsewhere.get(UNIT).map(drop).map_err(Into::into)
        });
        drop(pools[0].get(UNIT).unwrap());
        assert_eq!(pools[0].trim().unwrap(), UNIT);
        rig.assert_empty();
    });
}

/// A value that panics when it is shown or dropped.
#[derive(Debug)]
struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            panic!("on purpose");
        }
    }
}

impl fmt::Display for Bomb {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        panic!("on purpose")
    }
}

impl std::error::Error for Bomb {}

#[test]
fn an_error_or_a_payload_that_panics_reaches_no_caller() {
    let faults: [fn() -> io::Error; 2] = [|| io::Error::other(Bomb), || panic::panic_any(Bomb)];
    for fault in faults {
        let rig = Rig::new(MIB);
        let pool = rig.pool();
        drop(pool.get(UNIT).unwrap());
        rig.fake.on_call(move |_: Call| Err(fault()));
        assert_fails(pool.get(KIB), ErrorKind::Registrar, "panicked");
        pool.trim().unwrap();
        assert_eq!((rig.pinned(), rig.domain.stats().leaked_bytes()), (UNIT, UNIT));
    }
}

/// A registrar whose keys can own anything.
struct Owning;

impl Registrar for Owning {
    type Key = Box<dyn Send + Sync>;

    unsafe fn register(&self, _: NonNull<u8>, _: usize, _: Access) -> io::Result<Self::Key> {
        Ok(Box::new(Bomb))
    }

    unsafe fn deregister(&self, _: NonNull<u8>, _: usize, _: Self::Key) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_key_that_panics_when_dropped_harms_no_holder() {
    let (domain, memory) = (Domain::builder(Owning).budget(MIB).build().unwrap(), [0; 8]);
    let (witness, start) = (Arc::new(()), NonNull::from(&memory).cast());
    let key = Box::new((Bomb, witness.clone()));
    // SAFETY: the key reaches nothing.
    let adopted = unsafe { domain.adopt(start, 8, Access::LOCAL_WRITE, key) }.unwrap();
    let last = find(&domain, &memory).unwrap();
    drop((adopted, last));
    assert_eq!(Arc::strong_count(&witness), 1);
    drop(domain.register(vec![0]).unwrap());
    assert_eq!(domain.stats().failures(), 1);
}
