//! Arenas, through the public API. The kills at every write are unit tests of the library.

mod batches;
mod blocks;
mod clients;
mod damage;
mod devices;
#[cfg(feature = "disk")]
mod disk;
mod eviction;
mod example;
mod files;
mod fixture;
mod forks;
mod guest;
mod keys;
mod kills;
mod makers;
mod making;
mod model;
mod observers;
mod reboots;
mod script;
mod space;
mod support;
mod views;
