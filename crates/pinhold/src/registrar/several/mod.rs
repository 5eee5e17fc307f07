//! Registrars that are made of others.

mod both;
mod list;
mod setback;

pub use both::Both;
pub use list::Several;

use super::Limits;
use crate::{Error, Result};

/// The limits that suit all of `members`.
fn joint_limits(members: impl IntoIterator<Item = Limits>) -> Result<Limits> {
    let none = Limits::default().without_memlock().without_splits().without_verbs();
    members.into_iter().try_fold(none, Limits::and).ok_or_else(|| {
        Error::invalid(
            "cannot combine registrars that must be called on different threads. Give each a \
             domain of its own; the domains can share a budget.",
        )
    })
}
