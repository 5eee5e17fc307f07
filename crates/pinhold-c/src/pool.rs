//! Pools and their buffers.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use pinhold::{ClassStats, HugePages, PoolBuilder};

use crate::arguments::{
    Growing, Out, access, answer, array, create, flags, name, or_unlimited, read_options, required,
    write_stats,
};
use crate::carrier::{Carried, Carrier};
use crate::domain::Domain;
use crate::key::KeyedBytes;
use crate::ordering::{Handoff, in_program, is_watched};
use crate::registrar::Backend;
use crate::status::{Outcome, Status, destroy, guard};

type Pool = pinhold::Pool<Backend>;
pub(crate) type Buffer = pinhold::Buffer<Backend>;

impl Carried for Buffer {
    const NAME: &str = "buffer";
    type Public = KeyedBytes;
    type Room = [usize; 5];

    #[inline(always)]
    fn public(&mut self) -> KeyedBytes {
        KeyedBytes { len: self.len(), key: &self.key().public, data: self.as_mut_ptr() }
    }

    #[inline(always)]
    fn handoff(&self) -> Handoff<'static> {
        Handoff::Buffer(self.as_ptr())
    }
}

#[repr(C)]
struct Class {
    size: usize,
    count: usize,
    preallocate: usize,
}

#[repr(C)]
struct Options {
    struct_size: usize,
    flags: u64,
    access: u32,
    node: u32,
    classes: *const Class,
    class_count: usize,
    reserve: usize,
    name: *const c_char,
}

// SAFETY: the struct's fields are numbers and pointers that fill whole words.
unsafe impl Growing for Options {}

/// # Safety
///
/// `options` is as the header says.
unsafe fn build(domain: &Domain, options: Options) -> Outcome<Pool> {
    let [hpx, no_temporary, keep_keys, zeroed, checked, on_node, huge, no_huge, wipe, metrics] =
        flags(options.flags, "options->flags")?;
    let refuse = |message| Err(Status::InvalidInput.because(message));
    let huge_pages = match (huge, no_huge) {
        (false, false) => HugePages::Auto,
        (true, false) => HugePages::Always,
        (false, true) => HugePages::Never,
        (true, true) => return refuse("a pool cannot both use huge pages and not. Drop one flag."),
    };
    if options.node != 0 && !on_node {
        return refuse("`options->node` counts only with PINHOLD_POOL_ON_NODE. Add that flag.");
    }
    let mut builder =
        Pool::builder(domain).temporary(!no_temporary).keep_keys(keep_keys).wipe_on_fork(wipe);
    builder =
        builder.zeroed(zeroed).checked(checked).huge_pages(huge_pages).reserve(options.reserve);
    // SAFETY: the caller guarantees that `options` is as the header says.
    builder = unsafe { name(options.name) }?
        .into_iter()
        .fold(builder.metrics(metrics), PoolBuilder::name);
    builder = if hpx { builder.hpx_layout() } else { builder };
    builder = if on_node { builder.node(options.node) } else { builder };
    // SAFETY: the caller guarantees that `options` is as the header says.
    for class in unsafe { array(options.classes, options.class_count, "options->classes") }? {
        builder = builder.class(class.size, or_unlimited(class.count));
        if class.preallocate != 0 {
            builder = builder.preallocate(class.size, class.preallocate);
        }
    }
    // SAFETY: Rust keeps no reference to a buffer's bytes that a peer could change.
    Ok(unsafe { builder.access(access(options.access)?) }.build()?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_pool_create(
    domain: Option<&Domain>,
    options: *const Options,
    pool: Out<'_, Option<Box<Pool>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules.
    let make = || unsafe { build(required(domain, "domain")?, read_options(options, "options")?) };
    guard(|| create(pool, "pool", make))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_destroy(pool: Option<Box<Pool>>) {
    destroy(pool);
}

/// The hot path calls nothing and cannot panic, so it saves no registers.
#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_get(
    pool: Option<&Pool>,
    len: usize,
    mut buffer: Out<'_, Carrier<Buffer>>,
) -> Status {
    #[cold]
    #[inline(never)]
    extern "C" fn in_full(pool: Option<&Pool>, len: usize, to: Out<'_, Carrier<Buffer>>) -> Status {
        guard(|| Carrier::give(to, || Ok(required(pool, "pool")?.get(len)?)))
    }
    if let (Some(pool), Some(buffer)) = (pool, &mut buffer)
        && !is_watched()
        && let Some(taken) = pool.attempt(len)
    {
        Carrier::fill(buffer, taken);
        return Status::Ok;
    }
    in_full(pool, len, buffer)
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_try_get(
    pool: Option<&Pool>,
    len: usize,
    buffer: Out<'_, Carrier<Buffer>>,
) -> Status {
    guard(|| Carrier::give(buffer, || Ok(required(pool, "pool")?.try_get(len)?)))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_get_timeout(
    pool: Option<&Pool>,
    len: usize,
    timeout_ms: u64,
    buffer: Out<'_, Carrier<Buffer>>,
) -> Status {
    let timeout = Duration::from_millis(timeout_ms);
    guard(|| Carrier::give(buffer, || Ok(required(pool, "pool")?.get_timeout(len, timeout)?)))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_get_aligned(
    pool: Option<&Pool>,
    len: usize,
    align: usize,
    buffer: Out<'_, Carrier<Buffer>>,
) -> Status {
    guard(|| Carrier::give(buffer, || Ok(required(pool, "pool")?.get_aligned(len, align)?)))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_with_capacity(
    pool: Option<&Pool>,
    capacity: usize,
    buffer: Out<'_, Carrier<Buffer>>,
) -> Status {
    let get = || {
        let mut empty = required(pool, "pool")?.get(capacity)?;
        empty.clear();
        Ok(empty)
    };
    guard(|| Carrier::give(buffer, get))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_has_free(
    pool: Option<&Pool>,
    len: usize,
    has_free: Out<'_, c_int>,
) -> Status {
    guard(|| answer(has_free, "has_free", || Ok(required(pool, "pool")?.has_free(len).into())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_buffer_append(
    buffer: Option<&mut Carrier<Buffer>>,
    bytes: *const u8,
    len: usize,
) -> Status {
    let append = |buffer: &mut Buffer| {
        // SAFETY: the caller keeps the header's rules.
        let (bytes, end) = (unsafe { array(bytes, len, "bytes") }?.as_ptr(), buffer.len());
        buffer.set_len(end + len)?;
        // SAFETY: the buffer now has room for them, and this copy allows them to lie inside it.
        unsafe { buffer.as_mut_ptr().add(end).copy_from(bytes, len) };
        Ok(())
    };
    guard(|| required(buffer, "buffer")?.update(append))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_buffer_capacity(
    buffer: Option<&Carrier<Buffer>>,
    capacity: Out<'_, usize>,
) -> Status {
    guard(|| answer(capacity, "capacity", || Ok(required(buffer, "buffer")?.peek()?.capacity())))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_buffer_in_flight(
    buffer: Option<&mut Carrier<Buffer>>,
    token: Out<'_, u64>,
) -> Status {
    Carrier::in_flight(buffer, token)
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_buffer_put(buffer: Option<&mut Carrier<Buffer>>) -> Status {
    Carrier::end(buffer)
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_alloc(
    pool: Option<&Pool>,
    len: usize,
    data: Out<'_, *mut u8>,
) -> Status {
    guard(|| {
        let data = required(data, "data")?.write(ptr::null_mut());
        *data = required(pool, "pool")?.alloc_raw(len)?.as_ptr();
        Handoff::Buffer(*data).acquire();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_pool_free(pool: Option<&Pool>, data: Option<NonNull<u8>>) -> Status {
    guard(|| {
        // SAFETY: the header asks the same of the caller.
        let buffer = unsafe { required(pool, "pool")?.from_raw(required(data, "data")?) }?;
        buffer.handoff().release();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_trim(pool: Option<&Pool>) -> Status {
    guard(|| Ok(required(pool, "pool")?.trim().map(drop)?))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_pool_check(pool: Option<&Pool>) -> Status {
    guard(|| Ok(required(pool, "pool")?.check()?))
}

#[repr(C)]
struct Outstanding {
    struct_size: usize,
    data: *const u8,
    capacity: usize,
    age_ns: u64,
    thread_name: *const c_char,
    thread_id: u32,
    is_temporary: u32,
}

type Visit = unsafe extern "C" fn(*mut c_void, *const Outstanding) -> c_int;

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_pool_each_outstanding(
    pool: Option<&Pool>,
    visit: Option<Visit>,
    context: *mut c_void,
) -> Status {
    guard(|| {
        let visit = required(visit, "visit")?;
        let (all, now) = (required(pool, "pool")?.outstanding()?, Instant::now());
        for buffer in all {
            let name =
                buffer.thread_name().map(|name| CString::new(name).expect("it was a C string"));
            let buffer = Outstanding {
                struct_size: size_of::<Outstanding>(),
                data: ptr::with_exposed_provenance(buffer.address()),
                capacity: buffer.capacity(),
                age_ns: buffer.taken_at().map_or(0, |then| (now - then).as_nanos() as u64),
                thread_name: name.as_ref().map_or(ptr::null(), |name| name.as_ptr()),
                thread_id: buffer.thread_id().unwrap_or(0),
                is_temporary: buffer.is_temporary().into(),
            };
            // SAFETY: the caller gave the function for this context, and `name` outlives the call.
            if in_program(|| unsafe { visit(context, &buffer) }) != 0 {
                break;
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_pool_get_stats(
    pool: Option<&Pool>,
    len: usize,
    stats: *mut usize,
) -> Status {
    guard(|| {
        let now = required(pool, "pool")?.stats();
        // For `PINHOLD_ALL_CLASSES`, this is the class that counts oversize requests.
        let class = now.class_for(len);
        let others = if len == usize::MAX { now.classes() } else { &[] };
        let sum = |field: fn(&ClassStats) -> u64| others.iter().chain([class]).map(field).sum();
        let fields = [
            now.slabs() as u64,
            now.pinned_bytes() as u64,
            now.huge_bytes() as u64,
            now.unbound_bytes() as u64,
            class.size() as u64,
            sum(|class| class.used() as u64),
            sum(|class| class.free() as u64),
            sum(|class| class.peak() as u64),
            sum(ClassStats::temporary),
            sum(|class| class.temporary_used() as u64),
            sum(ClassStats::failures),
            sum(|class| class.used_bytes() as u64),
            sum(|class| class.waiters() as u64),
        ];
        // SAFETY: the caller keeps the header's rules.
        unsafe { write_stats(stats, &fields) }
    })
}
