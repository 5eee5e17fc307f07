//! Registrars that are made of others.

mod both;
mod fan_out;
mod list;
mod setback;
mod subset;

pub use both::Both;
pub use list::Several;
pub use subset::Subset;
