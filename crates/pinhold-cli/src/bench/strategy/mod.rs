//! The ways of getting registered memory for a message, one to a file.
//!
//! Each strategy produces a message once, into some buffer, and sends it once. Only the work around
//! those two steps differs.

mod arena;
mod cache;
mod copy;
mod interface;
mod pool;
mod register_each;

use anyhow::Result;
use pinhold::registrar::Mlock;
use pinhold::{Domain, Registrar};

pub(super) use interface::{Message, Shape, Strategy, Wire};

/// The strategies, in the order of the report's columns.
pub(super) fn all<R: Registrar>() -> Vec<Entry<R>> {
    vec![
        Entry { name: "register-each", make: register_each::make },
        Entry { name: "pool", make: pool::make },
        Entry { name: "cache", make: cache::make },
        Entry { name: "copy", make: copy::make },
        Entry { name: "arena", make: arena::make },
    ]
}

pub(super) fn names() -> Vec<&'static str> {
    all::<Mlock>().iter().map(|entry| entry.name).collect()
}

pub(super) struct Entry<R: Registrar> {
    pub(super) name: &'static str,
    pub(super) make: Make<R>,
}

/// Sets a strategy up on a domain, for one pass.
pub(super) type Make<R> = fn(&Domain<R>, Shape) -> Result<Box<dyn Strategy<R>>>;
