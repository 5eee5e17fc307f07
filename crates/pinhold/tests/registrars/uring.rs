use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::{fs, io, thread};

use io_uring::IoUring;
use pinhold::registrar::Uring;
use pinhold::{ErrorKind, Registrar};
use pinhold_loopback::{Loopback, RingLoopback};

use crate::rigs::ring_loopback;
use crate::support::{Memory, assert_says, in_child, page, pages, restrict_memlock};

/// A ring with these settings, or `None` after saying that the test is skipped.
pub fn ring_with(settings: impl FnOnce(&mut io_uring::Builder)) -> Option<IoUring> {
    let mut builder = IoUring::builder();
    settings(&mut builder);
    builder.build(4).map_err(|error| pinhold_testkit::skip(&format!("no io_uring: {error}"))).ok()
}

pub fn ring() -> Option<IoUring> {
    ring_with(|_| ())
}

#[test]
fn a_full_table_has_no_room_until_a_region_ends() {
    let Some(ring) = ring() else { return };
    let (memory, uring) = (Memory::new(1), Uring::new(&ring, 5..7).unwrap());
    assert_eq!(uring.limits().max_regions(), 2);
    let (first, second) = (memory.pin(&uring, 0..1), memory.pin(&uring, 0..1));
    assert_eq!((first.key.index(), second.key.index()), (5, 6));
    let error = memory.refusal(&uring, 0..1);
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    assert_says(&error, "wider range of slots");
    second.end();
    assert_eq!(memory.pin(&uring, 0..1).key.index(), 6);
}

#[test]
fn refused_memory_costs_no_slot() {
    let Some(ring) = ring() else { return };
    let uring = Uring::new(&ring, 0..1).unwrap();
    let read_only = Memory::new(1);
    read_only.make_read_only();
    assert_says(&read_only.refusal(&uring, 0..1), "only writable memory");
    let too_long = uring.limits().max_region_len() + 1;
    assert_says(&Memory::new(too_long.div_ceil(page())).refusal(&uring, 0..too_long), "1 GiB");
    Memory::new(1).pin(&uring, pages(0..1)).end();
}

#[test]
fn names_what_is_wrong_with_its_arguments() {
    let Some(ring) = ring() else { return };
    let Some(disabled) = ring_with(|settings| _ = settings.setup_r_disabled()) else { return };
    for (result, words) in [
        (Uring::new(&ring, 3..3), "one or more"),
        (Uring::new(&ring, 0..16385), "0..16384"),
        (Uring::with_rings([&ring; 0], 0..1), "at least one"),
        (Uring::new(File::open("/dev/null").unwrap(), 0..1), "not an io_uring"),
        (Uring::new(&disabled, 0..1), "Enable it first"),
    ] {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert_says(&error, words);
    }
    disabled.submitter().register_enable_rings().unwrap();
    Uring::new(&disabled, 0..16384).unwrap();
}

#[test]
fn two_registrars_cannot_share_a_slot() {
    let Some(ring) = ring() else { return };
    let high = Uring::new(&ring, 4..8).unwrap();
    let _low = Uring::new(&ring, 0..4).unwrap();
    let error = Uring::new(&ring, 7..8).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy);
    assert_says(&error, "has slots 4..8");
    drop(high);
    assert_eq!(Uring::with_rings([&ring, &ring], 7..8).unwrap_err().kind(), ErrorKind::Busy);
    assert_says(&Uring::new(&ring, 7..9).unwrap_err(), "fewer than 9 slots");
    Uring::new(&ring, 7..8).unwrap();
}

#[test]
fn recognises_a_single_issuer_ring() {
    let Some(shared) = ring() else { return };
    let Some(owned) = ring_with(|settings| _ = settings.setup_single_issuer()) else { return };
    assert!(!Uring::new(&shared, 0..1).unwrap().limits().is_single_threaded());
    let (memory, uring) = (Memory::new(1), Uring::with_rings([&shared, &owned], 0..1).unwrap());
    assert!(uring.limits().is_single_threaded());
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_says(&memory.refusal(&uring, 0..1), "SINGLE_ISSUER");
            assert_eq!(Uring::new(&owned, 1..2).unwrap_err().kind(), ErrorKind::WrongThread);
        });
    });
    memory.pin(&uring, 0..1).end();
}

/// How many slots of the ring hold a region, as the kernel tells it.
fn slots_in_use(ring: impl AsFd) -> usize {
    let info =
        fs::read_to_string(format!("/proc/self/fdinfo/{}", ring.as_fd().as_raw_fd())).unwrap();
    let table = info.split_once("UserBufs:").unwrap().1;
    // Older kernels show an empty slot at the highest address.
    let empty = |line: &str| line.ends_with("/0") || line.contains("0xffffffffffffffff");
    table.lines().filter(|line| line.contains(": 0x") && !empty(line)).count()
}

#[test]
fn leaves_the_other_slots_of_a_table_alone() {
    let Some(ring) = ring() else { return };
    let memory = Memory::new(1);
    let theirs = libc::iovec { iov_base: memory.at(0).as_ptr().cast(), iov_len: 1 };
    // SAFETY: the memory stays mapped.
    unsafe { ring.submitter().register_buffers(&[theirs; 3]) }.unwrap();
    let uring = Uring::new(&ring, 1..2).unwrap();
    assert_eq!(slots_in_use(&ring), 3);
    let _never_ended = memory.pin(&uring, 0..1);
    drop(uring);
    assert_eq!(slots_in_use(&ring), 2);
}

#[test]
fn a_ring_that_refuses_undoes_the_others() {
    let (Some(first), Some(second)) = (ring(), ring()) else { return };
    let (memory, uring) = (Memory::new(1), Uring::with_rings([&first, &second], 0..1).unwrap());
    second.submitter().unregister_buffers().unwrap();
    assert_says(&memory.refusal(&uring, 0..1), "unregistered");
    assert_eq!(slots_in_use(&first), 0);
    second.submitter().register_buffers_sparse(1).unwrap();
    let region = memory.pin(&uring, 0..1);
    assert_eq!((slots_in_use(&first), slots_in_use(&second)), (1, 1));
    region.end();
    assert_eq!((slots_in_use(&first), slots_in_use(&second)), (0, 0));
}

#[test]
fn a_child_is_refused_the_ring_but_may_make_its_own() {
    let Some(ring) = ring() else { return };
    let (memory, uring) = (Memory::new(1), Uring::new(&ring, 0..1).unwrap());
    in_child(|| {
        assert_says(&memory.refusal(&uring, 0..1), "forked child");
        assert_eq!(Uring::new(&ring, 0..1).unwrap_err().kind(), ErrorKind::Busy);
        let mut device = RingLoopback::new().unwrap();
        memory.pin(&Uring::new(&device, 0..1).unwrap(), 0..9).assert_reached_by(&mut device);
    });
}

/// Every test that looks for a stale key relies on this.
#[test]
fn the_loopback_sees_pinned_pages_not_mapped_ones() {
    let Some(mut device) = ring_loopback() else { return };
    let (memory, uring) = (Memory::new(1), Uring::new(&device, 0..1).unwrap());
    let region = memory.pin(&uring, 0..16);
    let old = region.fill();
    memory.replace(pages(0..1));
    assert_eq!(device.read(region.start.as_ptr(), 16, &region.key).unwrap(), old);
    assert_eq!(region.bytes(), [0; 16]);
}

/// The guest's kernel is one that gives pages back to the memlock limit late.
#[test]
#[ignore = "needs the guest"]
fn guest_room_that_was_given_back_can_be_used_at_once() {
    in_child(|| {
        restrict_memlock(1 << 20);
        let ring = ring().unwrap();
        let (memory, uring) = (Memory::new((2 << 20) / page()), Uring::new(&ring, 0..4).unwrap());
        (0..3).for_each(|_| memory.pin(&uring, 0..600 << 10).end());
        assert_eq!(memory.refusal(&uring, 0..2 << 20).kind(), io::ErrorKind::OutOfMemory);
    });
}

/// A read from a pipe stays in flight, and keeps the pipe's end open, for as long as its ring lives.
#[test]
fn closing_a_ring_ends_its_requests_only_under_a_weak_registrar() {
    fn has_reader(writer: &io::PipeWriter, patience_ms: i32) -> bool {
        let mut poll = libc::pollfd { fd: writer.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: `poll` is one valid entry. The ring's end may interrupt the call.
        (0..3).all(|_| unsafe { libc::poll(&mut poll, 1, patience_ms) } != 1)
    }
    // Alone, or another test's fork would have the ring and the pipe too.
    pinhold_testkit::alone(|| {
        for is_weak in [false, true] {
            let Some(mut ring) = ring() else { return };
            let make = if is_weak { Uring::weak } else { Uring::new };
            let (memory, uring) = (Memory::new(1), make(ring.as_fd(), 0..2).unwrap());
            let (region, (reader, writer)) = (memory.pin(&uring, 0..8), io::pipe().unwrap());
            let (fd, start) = (io_uring::types::Fd(reader.as_raw_fd()), memory.at(0).as_ptr());
            let read = io_uring::opcode::ReadFixed::new(fd, start, 8, region.key.index());
            // SAFETY: the memory stays mapped until the process ends.
            unsafe { ring.submission().push(&read.build()) }.unwrap();
            ring.submit().unwrap();
            drop((reader, ring));
            assert_eq!(has_reader(&writer, if is_weak { 20_000 } else { 50 }), !is_weak);
            region.end();
        }
    });
}

#[test]
fn a_weak_registrar_never_takes_a_later_ring_for_its_own() {
    pinhold_testkit::alone(|| {
        let (Some(first), Some(second)) = (ring(), ring()) else { return };
        let (memory, number) = (Memory::new(1), first.as_raw_fd());
        let weak = Uring::weak_with_rings([&first, &second], 0..2).unwrap();
        let early = memory.pin(&weak, 0..1);
        drop(first);
        let later = ring().unwrap();
        assert_eq!(later.as_raw_fd(), number);
        let others = Uring::new(&later, 0..2).unwrap();
        let _others = memory.pin(&others, 0..1);

        let late = memory.pin(&weak, 0..1);
        assert_eq!((slots_in_use(&second), slots_in_use(&later)), (2, 1));
        early.end();
        assert_eq!((slots_in_use(&second), slots_in_use(&later)), (1, 1));
        drop(second);
        assert_says(&memory.refusal(&weak, 0..1), "the ring was closed");
        late.end();
        assert_eq!(slots_in_use(&later), 1);
    });
}
