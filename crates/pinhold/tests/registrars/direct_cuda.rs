//! Device memory in a cache, over the simulated driver and card. A read through a device pointer
//! would kill the test.

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use pinhold::registrar::{Any, Cuda, GpuDirect, Several, Verbs};
use pinhold::{Access, Budget, Cache, Domain, ErrorKind, Hold, Pool, Registrar, Result};
use pinhold_testkit::{
    FakeCuda, KIB, MIB, Random, alone_with_alarm, assert_fails, in_child, open_descriptors,
};

const SEGMENT: usize = 2 * MIB;

struct Gpu {
    fake: FakeCuda,
    domain: Domain<GpuDirect>,
    cache: Cache<GpuDirect>,
}

fn registrar(gpu: u32) -> Result<GpuDirect> {
    GpuDirect::new(Verbs::open_first()?, Cuda::open(gpu)?)
}

fn with_gpu(test: fn(Gpu)) {
    alone_with_alarm(|| {
        let Some(fake) = FakeCuda::load_with_card() else { return };
        test(Gpu::new(fake, Domain::builder(registrar(0).unwrap()).build().unwrap()));
    });
}

fn get<R: Registrar>(
    cache: &Cache<R>,
    start: usize,
    len: usize,
    access: Access,
) -> Result<Hold<R>> {
    // SAFETY: the simulated card never frees what it has reached.
    unsafe { cache.get_raw(ptr::without_provenance(start), len, access) }
}

impl Gpu {
    fn new(fake: FakeCuda, domain: Domain<GpuDirect>) -> Self {
        Self { fake, cache: Cache::builder(&domain).build().unwrap(), domain }
    }

    fn call<const N: usize>(&self, name: &std::ffi::CStr, arguments: [usize; N]) {
        // SAFETY: the tests pass device addresses, which the driver checks, and their own bytes.
        unsafe { self.fake.call(name, arguments) }.unwrap();
    }

    fn alloc(&self, len: usize) -> usize {
        self.fake.make(c"cuMemAlloc_v2", len, 0)
    }

    fn free(&self, start: usize) {
        self.call(c"cuMemFree_v2", [start]);
    }

    fn map(&self, start: usize) {
        self.call(c"cuMemMap", [start, SEGMENT, 0, self.fake.make(c"cuMemCreate", SEGMENT, 0), 0]);
    }

    /// Stores new bytes, with one copy for each segment.
    fn fill(&self, start: usize, len: usize) -> Vec<u8> {
        static FILLS: AtomicU64 = AtomicU64::new(1);
        let mut bytes =
            Random(FILLS.fetch_add(1, Relaxed)).bits().to_le_bytes()[..7].repeat(len / 7 + 1);
        bytes.truncate(len);
        let (first, rest) = bytes.split_at(len.min(SEGMENT - start % SEGMENT));
        for part in [first].into_iter().chain(rest.chunks(SEGMENT)) {
            let offset = part.as_ptr().addr() - bytes.as_ptr().addr();
            self.call(c"cuMemcpyHtoD_v2", [start + offset, part.as_ptr() as usize, part.len()]);
        }
        bytes
    }

    fn card_sees(&self, hold: &Hold<GpuDirect>, start: usize, len: usize) -> bool {
        let bytes = self.fill(start, len);
        // SAFETY: the hold keeps the region.
        unsafe { self.fake.card_reads(hold.key().mr(), start, len) }.unwrap() == bytes
    }

    /// Asserts that the card reads the memory that is there now, and returns the key's number.
    #[track_caller]
    fn check_for(&self, start: usize, len: usize, access: Access) -> u32 {
        let hold = get(&self.cache, start, len, access).unwrap();
        assert!(self.card_sees(&hold, start, len), "the card read old memory");
        hold.key().lkey()
    }

    #[track_caller]
    fn check(&self, start: usize, len: usize) -> u32 {
        self.check_for(start, len, Access::LOCAL_WRITE)
    }

    fn never_stale(&self) {
        for access in [Access::LOCAL_WRITE, Access::REMOTE_READ] {
            for len in [600, 100 * KIB, 3 * MIB] {
                let start = self.alloc(len);
                let old = get(&self.cache, start + 7, len - 7, access).unwrap();
                assert_eq!(self.check_for(start + 7, len - 7, access), old.key().lkey());
                self.free(start);
                assert_eq!(self.alloc(len), start);
                assert!(!self.card_sees(&old, start + 7, len - 7), "this test could not fail");
                self.check_for(start + 7, len - 7, access);
                self.free(start);
            }
        }
        let whole = self.fake.make(c"cuMemAddressReserve", 3 * SEGMENT, 0);
        (0..3).for_each(|at| self.map(whole + at * SEGMENT));
        for at in 0..3 {
            let key = self.check(whole + 100, 3 * SEGMENT - 200);
            assert_eq!(self.check(whole + 200, 3 * SEGMENT - 400), key);
            self.call(c"cuMemUnmap", [whole + at * SEGMENT, SEGMENT]);
            assert_fails(
                get(&self.cache, whole, 3 * SEGMENT, Access::LOCAL_READ),
                ErrorKind::InvalidInput,
                "not in a GPU's memory",
            );
            self.map(whole + at * SEGMENT);
        }
        // The caller of a part does not keep the other segments mapped, so it gets another key.
        let key = self.check(whole + 100, 3 * SEGMENT - 200);
        assert_ne!(self.check(whole + SEGMENT, 100), key);
    }
}

#[test]
fn never_stale_by_dma_buf() {
    with_gpu(|gpu| {
        gpu.never_stale();
        let descriptors = open_descriptors();
        gpu.check(gpu.alloc(MIB), MIB);
        assert_eq!(open_descriptors(), descriptors);
    });
}

#[test]
fn never_stale_through_peermem() {
    with_gpu(|gpu| {
        let (fake, start) = (gpu.fake, gpu.alloc(MIB));
        fake.set(c"CARD_DMA_BUF", 0);
        let refused = get(&gpu.cache, start, MIB, Access::LOCAL_READ);
        assert_fails(refused, ErrorKind::Registrar, "neither peermem nor dma-buf (Operation not");
        fake.set(c"PEERMEM", 1);
        gpu.never_stale();

        fake.set(c"DMA_BUF", 0);
        Gpu::new(fake, Domain::builder(registrar(0).unwrap()).build().unwrap()).never_stale();
        fake.set(c"GPU_DIRECT", 0);
        assert_fails(registrar(0), ErrorKind::Unsupported, "lacks GPUDirect RDMA");
    });
}

#[test]
fn every_way_to_a_key_asks_the_witness() {
    with_gpu(|gpu| {
        let (start, access) = (gpu.alloc(MIB), Access::LOCAL_WRITE);
        let (pointer, key) = (ptr::without_provenance(start), gpu.check(start, MIB));
        // SAFETY: as in `get`.
        let hit = || unsafe { gpu.cache.try_get_raw(pointer, MIB, access) }.ok();
        let found = || gpu.domain.lookup(pointer, MIB, access).unwrap();
        assert_eq!([hit(), found()].map(|it| it.unwrap().key().lkey()), [key; 2]);
        let other = gpu.alloc(MIB);
        gpu.check(other, MIB);
        gpu.free(start);
        assert_eq!(gpu.alloc(MIB), start);
        assert!(hit().is_none() && found().is_none());
        let parts = [other, other, start].map(|start| (ptr::without_provenance(start), MIB));
        // SAFETY: as in `get`.
        let last = unsafe { gpu.cache.get_many_raw(parts, access) }.last().unwrap().unwrap();
        assert!(gpu.card_sees(&last, start, MIB));

        // A wrapper or a list keeps the witness.
        let cards = Several::new([0, 0].map(|gpu| Any::new(registrar(gpu).unwrap()))).unwrap();
        let cache = Cache::builder(&Domain::builder(cards).build().unwrap()).build().unwrap();
        for round in 1..3 {
            (0..2).for_each(|_| drop(get(&cache, other, MIB, access).unwrap()));
            assert_eq!((cache.stats().misses(), cache.stats().hits()), (round, round));
            gpu.free(other);
            assert_eq!(gpu.alloc(MIB), other);
        }
    });
}

#[test]
fn threads_that_free_and_allocate_never_see_old_memory() {
    with_gpu(|gpu| {
        let work = |seed| {
            let mut random = Random(seed);
            for _ in 0..200 {
                let len = 512 << (random.bits() % 6);
                let start = gpu.alloc(len);
                assert_eq!(gpu.check(start, len), gpu.check(start + 1, len - 1));
                gpu.free(start);
            }
        };
        thread::scope(|scope| (1..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
        gpu.domain.maintain().unwrap();
        assert_eq!(gpu.domain.stats().regions(), 0);
    });
}

#[test]
fn freed_memory_is_let_go_by_a_miss_on_it_or_by_maintain() {
    with_gpu(|gpu| {
        let [first, second, kept] = [(); 3].map(|()| gpu.alloc(MIB));
        [first, second, kept].into_iter().for_each(|start| _ = gpu.check(start, MIB));
        [first, second].into_iter().for_each(|start| gpu.free(start));
        gpu.check(gpu.alloc(100), 100);
        assert_eq!((gpu.cache.stats().invalidations(), gpu.domain.stats().regions()), (1, 3));
        gpu.domain.maintain().unwrap();
        assert_eq!((gpu.cache.stats().invalidations(), gpu.domain.stats().regions()), (2, 2));
    });
}

#[test]
fn device_bytes_have_a_budget_of_their_own() {
    with_gpu(|gpu| {
        let host = Domain::builder(Cuda::open(0).unwrap()).build().unwrap();
        gpu.check(gpu.alloc(100), 100);
        let figures = |budget: &Budget| (budget.limit() == 1 << 30, budget.pinned());
        assert_eq!(figures(gpu.domain.budget()), (true, 64 * KIB));
        assert_eq!(host.budget().pinned(), 0);

        let small = Domain::builder(registrar(0).unwrap()).budget(5 * MIB).build().unwrap();
        let gpu = Gpu::new(gpu.fake, small);
        let all = [(); 3].map(|()| gpu.alloc(SEGMENT));
        all.into_iter().for_each(|start| _ = gpu.check(start, SEGMENT));
        assert_eq!((gpu.cache.stats().evictions(), gpu.domain.budget().pinned()), (1, 4 * MIB));
        gpu.fake.set(c"CARD_ROOM", 0);
        gpu.check(gpu.alloc(100), 100);
        assert_eq!(gpu.cache.stats().evictions(), 2);
    });
}

#[test]
fn whole_blocks_are_allocations_and_peers_get_exact_ranges() {
    with_gpu(|mut gpu| {
        let start = gpu.alloc(3 * MIB);
        assert_ne!(gpu.check(start, 100), gpu.check(start + MIB, 100));
        gpu.cache = Cache::builder(&gpu.domain).whole_blocks(true).build().unwrap();
        assert_eq!(gpu.check(start, 100), gpu.check(start + MIB, 2 * MIB));

        let hold = get(&gpu.cache, start + 100, 5000, Access::REMOTE_READ).unwrap();
        // SAFETY: the hold keeps the region.
        let reads = |at, len| unsafe { gpu.fake.card_reads(hold.key().mr(), start + at, len) };
        assert!(reads(100, 5000).is_some() && reads(99, 1).is_none() && reads(5100, 1).is_none());
        let mut syncs = 0u32;
        let (names, places) = ([6], [&raw mut syncs]);
        gpu.call(c"cuPointerGetAttributes", [1, names.as_ptr() as _, places.as_ptr() as _, start]);
        assert_eq!(syncs, 1);
    });
}

#[test]
fn what_is_not_this_gpus_memory_is_refused_with_the_cause() {
    with_gpu(|gpu| {
        let (fake, start, access) = (gpu.fake, gpu.alloc(MIB), Access::LOCAL_READ);
        let refused = |start, len, why| {
            assert_fails(get(&gpu.cache, start, len, access), ErrorKind::InvalidInput, why);
        };
        refused(start, MIB + 1, "not in a GPU's memory");
        refused(start, 0, "0 bytes");
        refused(fake.make(c"cuMemHostAlloc", MIB, 0), MIB, "not in a GPU's memory");
        let managed = fake.make(c"cuMemAllocManaged", MIB, 1);
        refused(managed, MIB, "managed memory");
        let pointer = NonNull::new(ptr::without_provenance_mut(managed)).unwrap();
        // SAFETY: it is refused.
        let explicit = unsafe { gpu.domain.register_raw(pointer, MIB, access) };
        assert_fails(explicit, ErrorKind::Registrar, "managed memory");
        assert_fails(gpu.cache.get(&[0; 100]), ErrorKind::InvalidInput, "not in a GPU's memory");
        let pool = Pool::builder(&gpu.domain).build().unwrap();
        assert_fails(pool.get(100), ErrorKind::Registrar, "not in a GPU's memory");

        let second = Gpu::new(fake, Domain::builder(registrar(1).unwrap()).build().unwrap());
        let elsewhere = get(&second.cache, start, MIB, access);
        assert_fails(elsewhere, ErrorKind::Registrar, "on GPU 0, and this domain is for GPU 1");
        gpu.check(start, MIB);
        in_child(|| assert_fails(get(&gpu.cache, start, MIB, access), ErrorKind::Forked, "fork"));
        assert_eq!(fake.get(c"CALLS_IN_CHILDREN"), 0);
    });
}
