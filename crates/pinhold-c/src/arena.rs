//! Arenas, their blocks and their views.

use std::ffi::{OsStr, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};
use std::time::Duration;

use pinhold::arena::{ArenaBuilder, WhenFull};
use pinhold::{Arena, Block, Handle, View};

use crate::arguments::{
    Growing, Out, array, create, descriptor, flags, read_options, required, string, write_stats,
};
use crate::carrier::{Carried, Carrier};
use crate::ordering::Handoff;
use crate::status::{Outcome, Status, destroy, guard};

#[repr(C)]
pub(crate) struct Bytes {
    data: *const u8,
    len: usize,
}

impl Carried for Block {
    const NAME: &str = "block";
    type Public = Bytes;
    type Room = [usize; 10];

    #[inline(always)]
    fn public(&mut self) -> Bytes {
        Bytes { len: self.len(), data: self.as_mut_ptr() }
    }

    #[inline(always)]
    fn handoff(&self) -> Handoff<'static> {
        Handoff::Bytes(self.offset(), self.len())
    }
}

impl Carried for View {
    const NAME: &str = "view";
    type Public = Bytes;
    type Room = [usize; 14];

    #[inline(always)]
    fn public(&mut self) -> Bytes {
        Bytes { len: self.len(), data: self.as_ptr() }
    }

    #[inline(always)]
    fn handoff(&self) -> Handoff<'static> {
        Handoff::Bytes(self.offset(), self.len())
    }
}

#[repr(C)]
struct Options {
    struct_size: usize,
    size: usize,
    flags: u64,
    folder: *const c_char,
    mode: u32,
    owner: u32,
    nodes: *const u32,
    node_count: usize,
    sub_pools_per_node: usize,
    max_clients: usize,
    max_views: usize,
    client_id: u64,
    claim_timeout_ms: u64,
    quarantine_ms: u64,
    lock_timeout_ms: u64,
    disk: *const c_char,
    disk_size: usize,
}

// SAFETY: the struct's fields are numbers and pointers that fill whole words.
unsafe impl Growing for Options {}

/// A builder, and the step that `pinhold_arena_open` takes with it.
type Plan = (ArenaBuilder, fn(&ArenaBuilder) -> pinhold::Result<Arena>);

/// # Safety
///
/// The arguments are as the header says.
unsafe fn plan(name: *const c_char, options: *const Options) -> Outcome<Plan> {
    // SAFETY: the caller guarantees that the arguments are as the header says.
    let (name, folder, disk, nodes, options) = unsafe {
        let options = read_options(options, "options")?;
        let nodes = array(options.nodes, options.node_count, "options->nodes")?;
        (string(name), string(options.folder), string(options.disk), nodes, options)
    };
    let [exclusive, temporary, evict, interleave, huge_pages, by_client_id, has_owner] =
        flags(options.flags, "options->flags")?;
    if options.client_id != 0 && !by_client_id || options.owner != 0 && !has_owner {
        let message =
            "`options->client_id` and `options->owner` count only with their flags. Add it.";
        return Err(Status::InvalidInput.because(message));
    }
    if disk.is_some() != (options.disk_size != 0) {
        let message = "`options->disk` and `options->disk_size` go together. Give both.";
        return Err(Status::InvalidInput.because(message));
    }
    let mut builder = match name.map(|name| name.to_str()) {
        None => Arena::anonymous(),
        Some(Ok(name)) => Arena::builder(name),
        Some(Err(_)) => return Err(Status::InvalidInput.because("an arena's name must be UTF-8.")),
    };
    builder = builder.temporary(temporary).interleave(interleave).huge_pages(huge_pages);
    macro_rules! set {
        ($($method:ident($value:expr) if $wanted:expr;)*) => {
            $(if $wanted { builder = builder.$method($value); })*
        };
    }
    let time = Duration::from_millis;
    set! {
        size(options.size) if options.size != 0;
        when_full(WhenFull::Evict) if evict;
        folder(OsStr::from_bytes(folder.unwrap_or_default().to_bytes())) if folder.is_some();
        mode(options.mode) if options.mode != 0;
        owner(options.owner) if has_owner;
        nodes(nodes.iter().copied()) if !nodes.is_empty();
        sub_pools_per_node(options.sub_pools_per_node) if options.sub_pools_per_node != 0;
        max_clients(options.max_clients) if options.max_clients != 0;
        max_views(options.max_views) if options.max_views != 0;
        client_id(options.client_id) if by_client_id;
        claim_timeout(time(options.claim_timeout_ms)) if options.claim_timeout_ms != 0;
        quarantine(time(options.quarantine_ms)) if options.quarantine_ms != 0;
        lock_timeout(time(options.lock_timeout_ms)) if options.lock_timeout_ms != 0;
    }
    if let Some(disk) = disk {
        builder = builder.disk(OsStr::from_bytes(disk.to_bytes()), options.disk_size);
    }
    let step = match options.size {
        _ if exclusive || name.is_none() => ArenaBuilder::create,
        0 => ArenaBuilder::open,
        _ => ArenaBuilder::open_or_create,
    };
    Ok((builder, step))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_open(
    name: *const c_char,
    options: *const Options,
    arena: Out<'_, Option<Box<Arena>>>,
) -> Status {
    let open = || {
        // SAFETY: the caller keeps the header's rules.
        let (builder, step) = unsafe { plan(name, options) }?;
        Ok(step(&builder)?)
    };
    guard(|| create(arena, "arena", open))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_open_fd(
    fd: c_int,
    options: *const Options,
    arena: Out<'_, Option<Box<Arena>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules.
    let open = || Ok(unsafe { plan(ptr::null(), options) }?.0.open_fd(descriptor(&fd)?)?);
    guard(|| create(arena, "arena", open))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_destroy(arena: Option<Box<Arena>>) {
    destroy(arena);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_remove(
    name: Option<NonNull<c_char>>,
    options: *const Options,
) -> Status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| Ok(unsafe { plan(required(name, "name")?.as_ptr(), options) }?.0.remove()?))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_fd(arena: Option<&Arena>, fd: Out<'_, c_int>) -> Status {
    guard(|| {
        let fd = required(fd, "fd")?.write(-1);
        *fd = required(arena, "arena")?.as_fd().as_raw_fd();
        Ok(())
    })
}

fn outside() -> Status {
    Status::NotFound.because("that lies outside this client's arena. Check where it came from.")
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_offset_of(
    arena: Option<&Arena>,
    address: *const u8,
    offset: Out<'_, usize>,
) -> Status {
    guard(|| {
        let offset = required(offset, "offset")?.write(0);
        *offset = required(arena, "arena")?.offset_of(address).ok_or_else(outside)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_address_of(
    arena: Option<&Arena>,
    offset: usize,
    address: Out<'_, *mut u8>,
) -> Status {
    guard(|| {
        let address = required(address, "address")?.write(ptr::null_mut());
        *address = required(arena, "arena")?.address_of(offset).ok_or_else(outside)?.as_ptr();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_alloc(
    arena: Option<&Arena>,
    len: usize,
    align: usize,
    block: Out<'_, Carrier<Block>>,
) -> Status {
    let alloc = || match (required(arena, "arena")?, align) {
        (arena, 0) => Ok(arena.alloc(len)?),
        (arena, _) => Ok(arena.request(len).align(align).alloc()?),
    };
    guard(|| Carrier::give(block, alloc))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_block_free(block: Option<&mut Carrier<Block>>) -> Status {
    Carrier::end(block)
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_block_export(
    block: Option<&mut Carrier<Block>>,
    handle: Out<'_, [u8; 16]>,
) -> Status {
    guard(|| {
        let handle = required(handle, "handle")?.write([0; 16]);
        *handle = required(block, "block")?.take()?.export().to_bytes();
        if *handle == [0; 16] {
            return Err(Status::Forked.because(
                "cannot export the block: it was inherited through fork, and is still the \
                 parent's. Export it there, or allocate one here.",
            ));
        }
        Ok(())
    })
}

fn handle_in(bytes: Option<&[u8; 16]>) -> Outcome<Handle> {
    required(bytes, "handle").map(|&bytes| Handle::from_bytes(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_claim(
    arena: Option<&Arena>,
    handle: Option<&[u8; 16]>,
    block: Out<'_, Carrier<Block>>,
) -> Status {
    guard(|| Carrier::give(block, || Ok(required(arena, "arena")?.claim(handle_in(handle)?)?)))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_block_freeze(
    block: Option<&mut Carrier<Block>>,
    view: Out<'_, Carrier<View>>,
    handle: Out<'_, [u8; 16]>,
) -> Status {
    let freeze = || {
        let handle = required(handle, "handle")?.write([0; 16]);
        let view = required(block, "block")?.hand_over(Block::freeze)?;
        *handle = view.handle().expect("a frozen block has one").to_bytes();
        Ok(view)
    };
    guard(|| Carrier::give(view, freeze))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_view(
    arena: Option<&Arena>,
    handle: Option<&[u8; 16]>,
    view: Out<'_, Carrier<View>>,
) -> Status {
    guard(|| Carrier::give(view, || Ok(required(arena, "arena")?.view(handle_in(handle)?)?)))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_view_release(view: Option<&mut Carrier<View>>) -> Status {
    Carrier::end(view)
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_reclaim(arena: Option<&Arena>) -> Status {
    guard(|| Ok(required(arena, "arena")?.reclaim()?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_get_stats(arena: Option<&Arena>, stats: *mut usize) -> Status {
    guard(|| {
        let arena = required(arena, "arena")?;
        let now = arena.stats()?;
        Handoff::AllKeys.acquire();
        let fields = [
            arena.id(),
            arena.size() as u64,
            arena.capacity() as u64,
            now.free_bytes() as u64,
            now.largest_free_run() as u64,
            now.exported_bytes() as u64,
            now.frozen_bytes() as u64,
            now.keyed_bytes() as u64,
            now.clients().iter().filter(|client| client.is_alive()).count() as u64,
            now.keys() as u64,
            now.hits(),
            now.misses(),
            now.evictions(),
        ];
        // SAFETY: the caller keeps the header's rules.
        unsafe { write_stats(stats, &fields) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_get_counters(
    arena: Option<&Arena>,
    stats: *mut usize,
) -> Status {
    guard(|| {
        let now = required(arena, "arena")?.counters();
        Handoff::AllKeys.acquire();
        // SAFETY: the caller keeps the header's rules.
        unsafe {
            write_stats(stats, &[now.keys() as u64, now.hits(), now.misses(), now.evictions()])
        }
    })
}
