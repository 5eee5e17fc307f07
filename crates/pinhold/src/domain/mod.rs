//! Domains: one registrar, one budget, and one table from any address to its region and key.

mod budget;
mod core;
mod device;
mod erased;
mod exact;
mod grants;
mod handle;
mod hold;
mod in_flight;
mod mirrors;
mod queue;
mod region;
mod registration;
mod segments;
mod share;
mod spares;
mod table;

pub(crate) use self::core::{DomainCore, checked_range};
pub use budget::Budget;
pub(crate) use budget::{Account, Need, Order, Tenant};
pub(crate) use device::{Device, PinRequest, Pinned};
pub(crate) use exact::ExactView;
pub use handle::{Domain, DomainBuilder, DomainStats};
pub use hold::Hold;
pub use in_flight::{InFlight, Lent};
pub(crate) use mirrors::Mirror;
pub(crate) use queue::{Arrival, Hunger, Queue, WaitListId};
pub(crate) use region::Region;
pub use registration::{Registered, Registration};
pub use segments::{IoSegment, IoSegments};
pub(crate) use share::{RawHold, RegionTerms, Share};
pub(crate) use table::AddressTableView;
