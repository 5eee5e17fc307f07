//! Every kind of registrar behind one type, whose keys C can read.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use pinhold::registrar::{Any, Limits};
use pinhold::{Access, Registrar};

use crate::key::Key;

/// Clones are the same registrar, so that a domain can also be a member of another.
#[derive(Clone)]
pub(crate) struct Backend(Arc<Any>);

impl Backend {
    pub(crate) fn new(registrar: impl Registrar) -> Self {
        Self(Arc::new(Any::new(registrar)))
    }

    pub(crate) fn downcast_ref<R: Registrar>(&self) -> Option<&R> {
        self.0.downcast_ref()
    }
}

impl Registrar for Backend {
    type Key = Key;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, access: Access) -> io::Result<Key> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.register(start, len, access) }.map(|own| Key::new(start, len, own))
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: Key) -> io::Result<()> {
        let own = key.own.expect("an adopted region is never deregistered");
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.deregister(start, len, own) }
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn cost(&self, start: usize, len: usize) -> usize {
        self.0.cost(start, len)
    }
}
