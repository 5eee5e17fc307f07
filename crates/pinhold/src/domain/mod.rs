//! Domains: one registrar, one budget, and one table from any address to its region and key.

mod budget;
mod core;
mod device;
mod erased;
mod grants;
mod handle;
mod hold;
mod queue;
mod reentry;
mod region;
mod registration;
mod share;
mod table;

pub(crate) use self::core::{DomainCore, checked_range};
pub use budget::Budget;
pub(crate) use budget::{Account, Need, Order, Tenant};
pub(crate) use device::{Device, PinRequest, Pinned};
pub use handle::{Domain, DomainBuilder, DomainStats};
pub use hold::Hold;
pub(crate) use queue::{Arrival, Hunger, Queue, WaitListId};
pub(crate) use region::Region;
pub use registration::{Registered, Registration};
pub(crate) use share::{RawHold, Share};
pub(crate) use table::AddressTableView;
