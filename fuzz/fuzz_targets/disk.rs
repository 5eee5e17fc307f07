//! A disk's damaged and forged files, as the segment reader meets them.

#![no_main]

#[path = "../../crates/pinhold/tests/arena/disk/script.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|steps: &[u8]| {
    let folder = format!("/dev/shm/pinhold-fuzz-{}", std::process::id());
    script::run(folder.as_ref(), steps);
    std::fs::remove_dir_all(folder).unwrap();
});
