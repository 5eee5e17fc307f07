//! An arena's disk.

use pinhold::Arena;

use crate::arguments::{required, write_stats};
use crate::status::{Status, guard};

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_flush(arena: Option<&Arena>) -> Status {
    guard(|| Ok(required(arena, "arena")?.flush()?))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_compact(arena: Option<&Arena>) -> Status {
    guard(|| Ok(required(arena, "arena")?.compact()?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_get_disk_stats(
    arena: Option<&Arena>,
    stats: *mut usize,
) -> Status {
    guard(|| {
        let none =
            || Status::NotFound.because("the arena has no disk. Create it with `options->disk`.");
        let now = required(arena, "arena")?.disk_stats().ok_or_else(none)?;
        let fields = [
            now.size() as u64,
            now.capacity() as u64,
            now.used_bytes() as u64,
            now.live_bytes() as u64,
            now.keys() as u64,
            now.max_keys() as u64,
            now.catalog_bytes() as u64,
            now.keys_in_memory() as u64,
            now.reads(),
            now.written_bytes(),
            now.damaged(),
            now.uses_io_uring().into(),
            now.uses_direct_io().into(),
        ];
        // SAFETY: the caller keeps the header's rules.
        unsafe { write_stats(stats, &fields) }
    })
}
