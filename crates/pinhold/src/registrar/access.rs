//! What a device may do with a region.

use std::fmt;
use std::ops::{BitOr, BitOrAssign};

/// What a device may do with a region, as a set of flags joined with `|`.
///
/// The local device may always read. A remote write or atomic includes the local write, because
/// verbs requires that.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Access(pub(crate) u8);

impl Access {
    /// The local device may read, and nothing more: the empty set.
    pub const LOCAL_READ: Self = Self(0);
    /// The local device may write.
    pub const LOCAL_WRITE: Self = Self(1);
    /// A peer that has the key may read.
    pub const REMOTE_READ: Self = Self(2);
    /// A peer that has the key may write.
    pub const REMOTE_WRITE: Self = Self(4 | 1);
    /// A peer that has the key may run atomic operations.
    pub const REMOTE_ATOMIC: Self = Self(8 | 1);
    /// The device may reorder its accesses, so only a completion shows that data has arrived.
    pub const RELAXED_ORDERING: Self = Self(16);

    /// The flags of both sets, as `|` gives, in a `const` context.
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether every flag of `other` is set.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether these flags allow all of `wanted`, and agree with it on relaxed ordering.
    pub(crate) const fn can_stand_in_for(self, wanted: Self) -> bool {
        self.contains(wanted) && (self.0 ^ wanted.0) & Self::RELAXED_ORDERING.0 == 0
    }

    /// Whether a peer may do anything.
    #[inline]
    pub const fn is_remote(self) -> bool {
        self.0 & (2 | 4 | 8) != 0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl BitOrAssign for Access {
    fn bitor_assign(&mut self, other: Self) {
        *self = self.union(other);
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LOCAL_READ")?;
        for (flag, name) in [
            (Self::LOCAL_WRITE, "LOCAL_WRITE"),
            (Self::REMOTE_READ, "REMOTE_READ"),
            (Self::REMOTE_WRITE, "REMOTE_WRITE"),
            (Self::REMOTE_ATOMIC, "REMOTE_ATOMIC"),
            (Self::RELAXED_ORDERING, "RELAXED_ORDERING"),
        ] {
            if self.contains(flag) {
                write!(f, " | {name}")?;
            }
        }
        Ok(())
    }
}
