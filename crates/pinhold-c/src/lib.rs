//! `libpinhold`, which `include/pinhold.h` documents.
//!
//! The header's rules are the safety contract of every function here. Pointers arrive as
//! `Option`s of references, so NULL cannot be overlooked, and objects are boxes.

mod last_error;
mod ordering;
mod status;

mod logging;

mod arguments;
mod carrier;

mod callbacks;
mod key;
mod registrar;

mod arena;
mod attachment;
mod cache;
mod disk;
mod domain;
mod hit;
mod keys;
mod open;
mod pool;
mod slice;
mod uncached;
mod verbs;

#[unsafe(no_mangle)]
extern "C" fn pinhold_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
