//! What the unit tests need of `pinhold-testkit`, on which a published crate cannot depend. The
//! other files here are links to that crate's, and packaging copies them.

mod c_values;
#[allow(dead_code)]
mod process;
#[cfg(not(loom))]
mod random;
mod skip;

pub(crate) use c_values::assert_c_values;
pub(crate) use process::*;
#[cfg(not(loom))]
pub(crate) use random::Random;
pub(crate) use skip::skip;
