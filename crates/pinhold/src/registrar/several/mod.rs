//! Registrars that are made of others.

mod both;
mod list;
mod setback;

pub use both::Both;
pub use list::Several;
