//! What `stat` says of an arena's disk.

use pinhold::arena::DiskStats;
use pinhold::{Arena, ByteSize};
use serde_json::{Value, json};

/// It is null for an arena without a disk.
pub(super) fn to_json(arena: &Arena) -> Value {
    let Some((folder, disk)) = arena.disk_folder().zip(arena.disk_stats()) else {
        return Value::Null;
    };
    let mut all = json!({ "folder": folder.to_string_lossy() });
    let counts = counts(&disk);
    counts.as_object().into_iter().flatten().for_each(|(name, value)| all[name] = value.clone());
    all["uses_io_uring"] = disk.uses_io_uring().into();
    all["uses_direct_io"] = disk.uses_direct_io().into();
    all
}

/// The fields that are the same for every client.
pub(crate) fn counts(disk: &DiskStats) -> Value {
    json!({
        "size": disk.size(),
        "capacity": disk.capacity(),
        "used_bytes": disk.used_bytes(),
        "live_bytes": disk.live_bytes(),
        "max_keys": disk.max_keys(),
        "catalog_bytes": disk.catalog_bytes(),
        "keys_in_memory": disk.keys_in_memory(),
        "reads": disk.reads(),
        "written_bytes": disk.written_bytes(),
        "damaged": disk.damaged(),
    })
}

/// Each fact, after its label.
pub(super) fn facts(arena: &Arena) -> Vec<(&'static str, String)> {
    let Some((folder, disk)) = arena.disk_folder().zip(arena.disk_stats()) else {
        return Vec::new();
    };
    let [size, used, capacity, live, catalog] =
        [disk.size(), disk.used_bytes(), disk.capacity(), disk.live_bytes(), disk.catalog_bytes()]
            .map(ByteSize::new);
    let batches = if disk.uses_io_uring() { "io_uring" } else { "threads (io_uring is refused)" };
    let cache =
        if disk.uses_direct_io() { "O_DIRECT" } else { "the page cache (O_DIRECT is refused)" };
    vec![
        ("disk", format!("{folder:?}, {used} of {size}")),
        ("records", format!("{live} of {capacity}; {} damaged", disk.damaged())),
        ("catalog", format!("{catalog}; it can list {} keys", disk.max_keys())),
        ("disk reads", format!("{}, through {batches} and {cache}", disk.reads())),
    ]
}
