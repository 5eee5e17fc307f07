//! Registrars: what pins memory and gives a device's key for it.

mod access;
mod failure;
mod interface;
mod limits;
mod mlock;
mod several;
mod uring;
mod verbs;

pub use access::Access;
pub(crate) use failure::{LeftRegistered, in_own_words};
// With a glob, `api/rust.txt` names the trait by this module and not by the crate's root.
pub use interface::*;
pub use limits::Limits;
pub use mlock::{Mlock, MlockKey};
pub use several::{Both, Several};
pub use uring::{Uring, UringKey};
pub(crate) use verbs::Unmarker;
pub use verbs::{Verbs, VerbsDevice, VerbsKey};
