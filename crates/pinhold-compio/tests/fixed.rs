//! Fixed buffers on a real ring: transfers, cancellation and shutdown.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net;
use std::pin::pin;
use std::task::{Context, Waker};
use std::{env, fs, iter, process, thread};

use compio::driver::SharedFd;
use compio::fs::OpenOptions;
use compio::net::UnixStream;
use compio::runtime::{self, Runtime};
use pinhold::Budget;
use pinhold_compio::{FixedBuffer, FixedIo, FixedPool};
use pinhold_testkit::{MIB, assert_says, eventually, skip};
use rustix::fs::inotify;
use rustix::mm;

/// A multiple of every page size.
const UNIT: usize = 64 << 10;

fn runtime() -> Option<Runtime> {
    Runtime::new().ok().filter(|it| it.driver_type().is_iouring()).or_else(|| {
        skip("no io_uring");
        None
    })
}

/// A pool of `count` buffers of one `UNIT`, all registered.
fn pool_of(runtime: &Runtime, budget: &Budget, count: usize) -> FixedPool {
    let builder = FixedPool::builder(runtime).budget(budget);
    builder
        .build_with(|it| it.class(UNIT, count).preallocate(UNIT, count).temporary(false))
        .unwrap()
}

/// A socket of the runtime's, and its peer.
fn connected(runtime: &Runtime) -> (UnixStream, net::UnixStream) {
    let (ours, theirs) = net::UnixStream::pair().unwrap();
    (runtime.enter(|| UnixStream::from_std(ours)).unwrap(), theirs)
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

fn used(pool: &FixedPool) -> usize {
    pool.stats().class_for(UNIT).used()
}

/// Takes every free buffer, and fills it.
fn take_all(pool: &FixedPool) -> Vec<FixedBuffer> {
    let mut all = Vec::from_iter(iter::from_fn(|| pool.try_get(UNIT).ok()));
    all.iter_mut().for_each(|buffer| buffer.resize(UNIT, 0x11).unwrap());
    all
}

fn assert_untouched(buffers: &[FixedBuffer]) {
    assert!(buffers.iter().all(|it| **it == [0x11; UNIT]), "the kernel wrote to another's buffer");
}

#[test]
fn a_file_is_written_and_read_at_any_position() {
    let Some(runtime) = runtime() else { return };
    let (pool, bytes) = (FixedPool::builder(&runtime).build().unwrap(), pattern(100_000));
    let path = env::temp_dir().join(format!("pinhold-compio-{}", process::id()));
    runtime.block_on(async {
        let file =
            OpenOptions::new().read(true).write(true).create(true).open(&path).await.unwrap();
        let mut buffer = pool.get(bytes.len()).unwrap();
        buffer.write_all(&bytes).unwrap();
        let ((), mut buffer) = file.write_all_fixed_at(buffer, 7).await.unwrap();
        let written = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert_eq!(written[7..], bytes);

        buffer.truncate(2);
        let (count, buffer) = file.read_fixed_at(buffer, 3, 17).await.unwrap();
        assert_eq!((count, &*buffer), (3, &[0, 1, 10, 11, 12][..]));
        let (count, buffer) = file.read_fixed_at(buffer, 9, 100_006).await.unwrap();
        assert_eq!((count, &buffer[5..]), (1, &bytes[99_999..]), "a short read shows no old bytes");
        assert_eq!(file.read_fixed_at(buffer, 9, 100_007).await.unwrap().0, 0);
    });
}

#[test]
fn a_socket_gets_all_of_a_buffer_that_it_takes_in_parts() {
    let Some(runtime) = runtime() else { return };
    let (pool, bytes) = (FixedPool::builder(&runtime).build().unwrap(), pattern(MIB));
    let (socket, mut peer) = connected(&runtime);
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, 4096).unwrap();
    let peer = thread::spawn(move || {
        let mut arrived = vec![0; MIB];
        peer.read_exact(&mut arrived).and_then(|()| peer.write_all(&arrived)).unwrap();
    });
    runtime.block_on(async {
        let mut buffer = pool.get(MIB).unwrap();
        buffer.extend_from_slice(&bytes).unwrap();
        (_, buffer) = socket.write_all_fixed(buffer).await.unwrap();
        buffer.fill(0);
        buffer.clear();
        while let missing @ 1.. = MIB - buffer.len() {
            (_, buffer) = socket.read_fixed(buffer, missing).await.unwrap();
        }
        assert!(*buffer == bytes);
        peer.join().unwrap();
        let refused = socket.write_all_fixed(buffer).await;
        assert_eq!((refused.0.unwrap_err().kind(), refused.1.len()), (ErrorKind::BrokenPipe, MIB));
    });
}

#[test]
fn a_mistake_gets_a_clear_error_and_the_buffer_back() {
    let Some((first, other)) = runtime().zip(runtime()) else { return };
    let budget = Budget::new(MIB);
    let (pool, _other_pool) = (pool_of(&first, &budget, 1), pool_of(&other, &budget, 1));
    assert_says(&FixedPool::builder(&first).build().unwrap_err(), "slots of its own");
    let (socket, mut peer) = connected(&first);
    peer.write_all(b"a").unwrap();
    let says = |result: io::Result<usize>, words| {
        assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_says(&result.unwrap_err(), words);
    };
    let too_long = first.block_on(socket.read_fixed(pool.get(1).unwrap(), UNIT + 1));
    says(too_long.0, "room for 65536");
    let nowhere = first.block_on(socket.read_fixed_at(too_long.1, 1, u64::MAX));
    says(nowhere.0, "below 2^63");
    let elsewhere = other.block_on(socket.read_fixed(nowhere.1, 1));
    says(elsewhere.0, "built for this runtime");
    assert_eq!(*first.block_on(socket.read_fixed(elsewhere.1, 1)).unwrap().1, *b"a");
}

#[test]
fn a_cancelled_read_keeps_its_buffer_until_the_kernel_is_done() {
    for data_wins in [false, true] {
        let Some(runtime) = runtime() else { return };
        let (pool, (socket, mut peer)) =
            (pool_of(&runtime, &Budget::new(MIB), 4), connected(&runtime));
        runtime.enter(|| {
            let read = pin!(socket.read_fixed(pool.get(UNIT).unwrap(), UNIT));
            assert!(read.poll(&mut Context::from_waker(Waker::noop())).is_pending());
            runtime.flush();
        });
        // The future is gone, but its cancellation has not reached the kernel yet.
        let others = take_all(&pool);
        assert_eq!(others.len(), 3);
        if data_wins {
            peer.write_all(&[0xEE; 1000]).unwrap();
            eventually("the kernel has read it", || rustix::io::ioctl_fionread(&socket) == Ok(0));
        }
        let freed = runtime.block_on(pool.get_async(UNIT)).unwrap();
        assert!(freed.is_empty());
        assert_untouched(&others);
        peer.write_all(b"next").unwrap();
        assert_eq!(*runtime.block_on(socket.read_fixed(freed, 9)).unwrap().1, *b"next");
    }
}

/// Closing a ring does not wait for its operations. A second descriptor, as a forked child has,
/// makes that gap as long as the test needs.
#[test]
fn a_read_that_outlives_its_runtime_reaches_nobodys_buffer() {
    for pool_ends_first in [false, true] {
        let (Some(runtime), budget) = (runtime(), Budget::new(MIB)) else { return };
        let (pool, (ours, mut peer)) =
            (pool_of(&runtime, &budget, 4), net::UnixStream::pair().unwrap());
        let socket = runtime.enter(|| UnixStream::from_std(ours.try_clone().unwrap())).unwrap();
        let buffer = pool.get(UNIT).unwrap();
        runtime.block_on(async {
            runtime::spawn(async move { socket.read_fixed(buffer, UNIT).await }).detach();
        });
        runtime.flush();
        // SAFETY: the runtime is alive.
        let ring = unsafe { BorrowedFd::borrow_raw(runtime.as_raw_fd()) }.try_clone_to_owned();
        drop(runtime);
        assert_eq!(used(&pool), 1);

        // A new pool's slab is likely to get the addresses of the old one.
        let (next_runtime, mut pool) = (Runtime::new().unwrap(), pool);
        if pool_ends_first {
            drop(pool);
            assert_eq!(budget.pinned(), 0, "the abandoned buffer is freed with its pool");
            pool = pool_of(&next_runtime, &budget, 4);
        }
        let others = take_all(&pool);
        assert_eq!(others.len(), if pool_ends_first { 4 } else { 3 });
        peer.write_all(&[0xEE; 1000]).unwrap();
        eventually("the late read has happened", || rustix::io::ioctl_fionread(&ours) == Ok(0));
        assert_untouched(&others);
        drop((ring.unwrap(), pool, others));
        assert_eq!(budget.pinned(), 0);
    }
}

/// inotify has no `read_iter`, so the kernel writes to whatever is at the buffer's address.
#[test]
fn a_late_read_by_address_reaches_no_new_mapping() {
    let Some(runtime) = runtime() else { return };
    let pool = pool_of(&runtime, &Budget::new(MIB), 1);
    let events = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
    let path = env::temp_dir().join(format!("pinhold-compio-watched-{}", process::id()));
    fs::write(&path, "").unwrap();
    inotify::add_watch(&events, &path, inotify::WatchFlags::OPEN).unwrap();
    let (file, buffer) = (SharedFd::new(events.try_clone().unwrap()), pool.get(UNIT).unwrap());
    let address = buffer.as_ptr().cast_mut();
    runtime.block_on(async {
        runtime::spawn(async move { file.read_fixed(buffer, UNIT).await }).detach();
    });
    runtime.flush();
    // SAFETY: the runtime is alive.
    let _ring = unsafe { BorrowedFd::borrow_raw(runtime.as_raw_fd()) }.try_clone_to_owned();
    drop((runtime, pool));

    let rights = mm::ProtFlags::READ | mm::ProtFlags::WRITE;
    // SAFETY: the address is only a hint, which the kernel takes if nothing is there.
    let new = unsafe { mm::mmap_anonymous(address.cast(), UNIT, rights, mm::MapFlags::PRIVATE) };
    fs::File::open(&path).unwrap();
    eventually("the late read has happened", || rustix::io::ioctl_fionread(&events) == Ok(0));
    fs::remove_file(&path).unwrap();
    // SAFETY: the mapping is the test's.
    let first_bytes = unsafe { new.unwrap().cast::<u128>().read_volatile() };
    assert_eq!(first_bytes, 0, "the kernel wrote to another's memory");
}

#[test]
fn the_pool_does_not_keep_the_ring_or_its_reads_alive() {
    let Some(runtime) = runtime() else { return };
    let (pool, (socket, mut peer)) = (pool_of(&runtime, &Budget::new(MIB), 1), connected(&runtime));
    let buffer = pool.get(UNIT).unwrap();
    runtime.block_on(async {
        runtime::spawn(async move { socket.read_fixed(buffer, UNIT).await }).detach();
    });
    runtime.flush();
    drop(runtime);
    // The read keeps the socket open for as long as the kernel has it.
    peer.set_nonblocking(true).unwrap();
    eventually("the socket was closed", || (&peer).read(&mut [0]).is_ok_and(|count| count == 0));
    assert_eq!(peer.write(b"a").unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[cfg(feature = "polling")]
#[test]
fn a_runtime_that_polls_is_refused() {
    use compio::driver::{DriverType, ProactorBuilder};

    let Some(with_ring) = runtime() else { return };
    let mut polling = ProactorBuilder::new();
    polling.driver_type(DriverType::Poll);
    let polling = Runtime::builder().with_proactor(polling).build().unwrap();
    assert_says(&FixedPool::builder(&polling).build().unwrap_err(), "this runtime polls");
    let (pool, (socket, _peer)) = (pool_of(&with_ring, &Budget::new(MIB), 1), connected(&polling));
    let read = polling.block_on(socket.read_fixed(pool.get(1).unwrap(), 1));
    assert_eq!(read.0.unwrap_err().kind(), ErrorKind::Unsupported);
    drop(read.1);
    assert_eq!(used(&pool), 0);
}
