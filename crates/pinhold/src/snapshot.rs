//! Declares statistics: private fields, so that more can be added, with a getter for each.

/// Fields in `[...]` at the start get no getter.
macro_rules! snapshot {
    (
        $(#[$about:meta])*
        pub struct $name:ident { $([$($inner:tt)*])? $($(#[$doc:meta])* $field:ident: $type:ty,)* }
    ) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name { $($($inner)*)? $(pub(crate) $field: $type,)* }

        impl $name {
            $($(#[$doc])* pub fn $field(&self) -> $type { self.$field })*
        }
    };
}

pub(crate) use snapshot;
