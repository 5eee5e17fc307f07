//! No deadlock and no stall. A test that hangs is ended by an alarm.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::{env, hint, io, slice, thread};

use pinhold::Cache;
use pinhold_testkit::{Call, Fake, alone_with_alarm, in_child, restrict_memlock};

use crate::support::{Pages, can_watch, eventually, fake_cache, fake_cache_of, key_id, page};

/// Runs `test` in a process of its own, while each of `noise` is called without pause.
fn amid(noise: &[&(dyn Fn() + Sync)], test: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    alone_with_alarm(|| {
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            for noise in noise {
                scope.spawn(|| {
                    while !stop.load(Relaxed) {
                        noise();
                    }
                });
            }
            let _stop = Stop(&stop);
            test();
        });
    });
}

/// Caches a block of each kind and frees it: inside the allocator, and inside `munmap`.
fn churn(cache: &Cache<Fake>) {
    key_id(cache, &vec![0; 300_000]);
    key_id(cache, &vec![0; 5000]);
    key_id(cache, &Pages::untracked(2));
    // SAFETY: the block is that long, and zeroed. `malloc_trim` unmaps with the heap's lock held.
    unsafe {
        let block = libc::calloc(60_000, 1);
        key_id(cache, slice::from_raw_parts(block.cast(), 60_000));
        libc::free(block);
        libc::malloc_trim(0);
    }
}

#[test]
fn invalidation_from_inside_the_allocator() {
    let (fake, cache) = fake_cache_of(4);
    amid(&[&|| churn(&cache), &|| churn(&cache)], || {
        (0..500).for_each(|_| churn(&cache));
        assert!(cache.stats().invalidations() > 0 && fake.registrations() >= 1000);
    });
}

#[test]
fn a_registrar_that_frees_cached_memory_and_invalidates() {
    amid(&[], || {
        let (fake, cache) = fake_cache_of(64);
        let victims = Arc::new(Mutex::new(Vec::<(Vec<u8>, Pages)>::new()));
        let (for_hook, inner) = (victims.clone(), cache.clone());
        fake.on_call(move |call| {
            let victim = for_hook.lock().unwrap().pop();
            if let (Some((_, pages)), Call::Deregister(_)) = (&victim, call) {
                inner.invalidate(pages.as_ptr_range()).unwrap();
            }
            Ok(())
        });
        let work = || {
            for _ in 0..300 {
                let victim = (vec![0; 300_000], Pages::untracked(2));
                drop([cache.get(&victim.0).unwrap(), cache.get(&victim.1).unwrap()]);
                victims.lock().unwrap().push(victim);
            }
        };
        thread::scope(|scope| drop([scope.spawn(work), scope.spawn(work)]));
        drop(std::mem::take(&mut *victims.lock().unwrap()));
        eventually("all freed memory was released", || fake.live().is_empty());
    });
}

#[test]
fn caches_come_and_go_while_others_allocate_and_fork() {
    let allocate = || drop(hint::black_box(vec![0u8; 200_000]));
    let come_and_go = || {
        let (fake, cache) = fake_cache();
        churn(&cache);
        let kept = vec![0; 5000];
        key_id(&cache, &kept);
        drop(cache);
        assert!(fake.live().is_empty(), "dropping a cache deregisters all that is not held");
    };
    amid(&[&allocate, &come_and_go, &come_and_go], || {
        for _ in 0..100 {
            in_child(|| {
                // SAFETY: the call takes only a number.
                unsafe { libc::alarm(100) };
                come_and_go();
            });
        }
    });
}

/// If a fork interrupts the loader's search for a library, the child crashes in its own next one.
#[test]
fn a_cache_makes_the_loader_search_for_nothing() {
    if env::var_os("LD_DEBUG").is_some() {
        return churn(&fake_cache().1);
    }
    let mut again = Command::new("/proc/self/exe");
    again.arg0("found-in-path").args([thread::current().name().unwrap(), "--exact"]);
    let output = again.env("LD_DEBUG", "libs").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    let trace = String::from_utf8_lossy(&output.stderr);
    let (_, running) = trace.split_once("transferring control").expect("the loader traces");
    assert!(!running.contains("find library="), "{running}");
}

#[test]
fn no_stall_while_other_threads_unmap_without_pause() {
    let ((_, cache), others) = (fake_cache(), Pages::untracked(1));
    let start = others.start.expose_provenance();
    let drop_pages = || {
        // SAFETY: nothing reads the page.
        unsafe {
            libc::madvise(std::ptr::with_exposed_provenance_mut(start), page(), libc::MADV_DONTNEED)
        };
    };
    amid(&[&drop_pages, &drop_pages, &drop_pages], || {
        if !can_watch() {
            return;
        }
        let (untracked, tracked) = (Pages::untracked(1), vec![0; 5000]);
        // SAFETY: the page stays mapped, and the fake never touches it.
        drop(unsafe { cache.get_raw(others.start, 1, pinhold::Access::LOCAL_READ) }.unwrap());
        eventually("a request gave up on the probe", || {
            key_id(&cache, &untracked);
            cache.stats().uncached_unsettled() > 0
        });
        for _ in 0..300 {
            key_id(&cache, &untracked);
            key_id(&cache, &tracked);
        }
        assert_eq!(cache.stats().tracked_hits(), 299);
    });
}

#[test]
fn registrars_that_invalidate_in_each_others_cache() {
    amid(&[], || {
        let (both, meeting) = ([fake_cache(), fake_cache()], Arc::new(Barrier::new(2)));
        let memory = Pages::tracked(1);
        for (index, (fake, cache)) in both.iter().enumerate() {
            key_id(cache, &memory);
            let (other, meeting) = (both[1 - index].1.clone(), meeting.clone());
            fake.on_call(move |_| {
                meeting.wait();
                other.invalidate([0].as_ptr_range()).map_err(io::Error::other)
            });
        }
        thread::scope(|scope| {
            for (_, cache) in &both {
                scope.spawn(|| cache.flush().unwrap());
            }
        });
        assert!(both.iter().all(|(fake, _)| fake.live().is_empty()));
    });
}

#[test]
fn a_deregistration_in_the_background_may_drop_the_cache() {
    amid(&[], || {
        let (fake, cache) = fake_cache();
        let (freed, kept) = (Pages::tracked(1), Pages::tracked(1));
        key_id(&cache, &freed);
        key_id(&cache, &kept);
        let last_clone = Mutex::new(Some(cache));
        fake.on_call(move |_| {
            let cache = last_clone.lock().unwrap().take();
            drop(cache);
            Ok(())
        });
        drop(freed);
        eventually("both were deregistered", || fake.live().is_empty());
    });
}

#[test]
fn a_reaper_that_could_not_start_is_started_by_a_later_miss() {
    amid(&[], || {
        // Root may start any number of threads.
        restrict_memlock(0);
        let ((fake, cache), memory) = (fake_cache(), Pages::tracked(2));
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the calls touch only their limits.
        unsafe {
            libc::getrlimit(libc::RLIMIT_NPROC, &mut limit);
            libc::setrlimit(libc::RLIMIT_NPROC, &libc::rlimit { rlim_cur: 0, ..limit });
            key_id(&cache, memory.page(0));
            libc::setrlimit(libc::RLIMIT_NPROC, &limit);
        }
        key_id(&cache, memory.page(1));
        drop(memory);
        eventually("both were deregistered", || fake.live().is_empty());
    });
}

#[test]
fn a_slow_deregistration_delays_no_other_cache() {
    amid(&[], || {
        let (mut stuck, mut resumes) = (Vec::new(), Vec::new());
        let early = fake_cache();
        let is_swept = |(fake, cache): &(Fake, Cache<Fake>)| {
            key_id(cache, &Pages::tracked(1));
            eventually("the freed memory was deregistered", || fake.live().is_empty());
        };
        for _ in 0..3 {
            let ((begun, hear), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
            let ((fake, cache), resumed) = (fake_cache(), Mutex::new(resumed));
            let memory = [(); 2].map(|()| Pages::tracked(1));
            memory.iter().for_each(|pages| _ = key_id(&cache, pages));
            fake.on_call(move |_| {
                _ = (begun.send(()), resumed.lock().unwrap().recv());
                Ok(())
            });
            let [first, second] = memory;
            drop(first);
            hear.recv().unwrap();
            drop(second);
            is_swept(&early);
            is_swept(&fake_cache());
            stuck.push((fake, cache));
            resumes.push(resume);
        }
        drop(resumes);
        eventually("the slow ones caught up", || stuck.iter().all(|it| it.0.live().is_empty()));
        eventually("one thread is left", || reapers() == 1);
    });
}

#[test]
fn one_cache_takes_one_reaper_until_another_would_wait_for_it() {
    amid(&[], || {
        let ((fake, cache), memory) = (fake_cache(), Pages::tracked(1));
        let meeting = Arc::new(Barrier::new(2));
        key_id(&cache, &memory);
        let inside = meeting.clone();
        fake.on_call(move |_| {
            _ = (inside.wait(), inside.wait());
            Ok(())
        });
        drop(memory);
        meeting.wait();
        assert_eq!(reapers(), 1);
        let (other, late) = fake_cache();
        key_id(&late, &Pages::tracked(1));
        eventually("the later cache was swept", || other.live().is_empty());
        meeting.wait();
    });
}

fn reapers() -> usize {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|it| std::fs::read_to_string(it.path().join("comm")).ok());
    names.filter(|name| ["pinhold-reaper\n", "pinhold-calling\n"].contains(&&**name)).count()
}
