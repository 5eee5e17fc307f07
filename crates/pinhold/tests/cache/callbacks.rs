//! A cache that calls the program's code, a cache that the dynamic loader calls, and leaked holds.

use std::ffi::CString;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};
use std::{fs, mem};

use pinhold::{Cache, ErrorKind};
use pinhold_testkit::{Fake, alone_with_alarm, on_log, skip};

use crate::support::{Pages, Rig, eventually, fake_cache, fake_cache_of, key_id};

#[test]
fn a_logger_that_panics_stops_neither_a_miss_nor_the_reaper() {
    alone_with_alarm(|| {
        let (fake, cache) = fake_cache();
        on_log(|_| panic!("on purpose"));
        for _ in 0..2 {
            key_id(&cache, &Pages::tracked(1));
            eventually("it was deregistered", || fake.live().is_empty());
        }
    });
}

#[test]
fn a_logger_may_use_the_cache() {
    static SHARED: LazyLock<(Cache<Fake>, Pages)> =
        LazyLock::new(|| (fake_cache_of(1).1, Pages::tracked(1)));
    static USES: AtomicUsize = AtomicUsize::new(0);
    alone_with_alarm(|| {
        let (cache, line) = &*SHARED;
        on_log(|_| {
            key_id(cache, line);
            USES.fetch_add(1, SeqCst);
        });
        key_id(cache, line);
        key_id(cache, &Pages::untracked(1));
        cache.flush().unwrap();
        assert!(USES.load(SeqCst) >= 3);
    });
}

#[test]
fn a_registrar_that_misses_in_its_own_cache_is_refused() {
    alone_with_alarm(|| {
        let ((fake, cache), memory) = (fake_cache(), Arc::new(Pages::tracked(1)));
        let (inner, same) = (cache.clone(), memory.clone());
        fake.on_call(move |_| {
            assert_eq!(inner.get(&same).unwrap_err().kind(), ErrorKind::InvalidInput);
            Ok(())
        });
        key_id(&cache, &memory);
        cache.flush().unwrap();
        assert_eq!(fake.live(), []);
    });
}

#[test]
fn a_forgotten_guard_never_serves_the_next_memory_at_its_address() {
    let Some(mut rig) = Rig::ring() else { return };
    let (mut tracked, mut watched) = (Pages::tracked(2), Pages::untracked(2));
    // These are more holds than a thread has hazard pointers.
    for _ in 0..600 {
        mem::forget(rig.cache.get(&tracked).unwrap());
        mem::forget(rig.cache.get_mut(&mut tracked).unwrap());
    }
    mem::forget(rig.cache.get_mut(&mut watched).unwrap());
    for pages in [&mut tracked, &mut watched] {
        // SAFETY: the pages are ours, and no reference to them is alive.
        let status = unsafe { libc::madvise(pages.start.cast(), pages.len(), libc::MADV_DONTNEED) };
        assert_eq!(status, 0);
    }
    tracked.track();
    rig.assert_current(&mut tracked, "a guard was forgotten");
    rig.assert_current(&mut watched, "a guard was forgotten");
}

/// The loader holds its lock during a constructor, so the cache must not wait for a new thread that
/// needs that lock.
#[test]
fn the_first_use_may_be_in_the_constructor_of_a_library() {
    static MISSES: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn constructor() {
        let cache = Rig::ring().map(|rig| rig.cache);
        MISSES.store(cache.is_none_or(|it| it.get(&Pages::untracked(1)).is_ok()).into(), SeqCst);
    }
    alone_with_alarm(|| {
        let folder = tempfile::tempdir().unwrap();
        let (source, library) = (folder.path().join("plugin.c"), folder.path().join("plugin.so"));
        let call = format!("((void (*)(void)){:p})();", constructor as *const ());
        fs::write(&source, format!("__attribute__((constructor)) void f(void) {{ {call} }}"))
            .unwrap();
        let mut cc = Command::new("cc");
        let built = cc.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
        let library = CString::new(library.into_os_string().into_encoded_bytes()).unwrap();
        // SAFETY: the library only calls the function above.
        if built.is_err() || unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOW) }.is_null() {
            return skip("it needs a C compiler for this processor");
        }
        assert_eq!(MISSES.load(SeqCst), 1);
    });
}
