//! One type for a registrar that is chosen at run time.

use std::ptr::NonNull;
use std::{any, fmt, io};

use super::{access::Access, interface::Registrar, limits::Limits};

/// Any registrar behind one type, so that a program which chooses its back end at run time has one
/// kind of pool, cache and buffer. Hits and gets cost what they do with the registrar itself.
///
/// ```
/// use pinhold::registrar::{Any, Mlock, Verbs, VerbsKey};
/// use pinhold::{Domain, Pool};
///
/// let registrar = Verbs::open_first().map_or_else(|_| Any::new(Mlock::new()), Any::new);
/// let pool = Pool::builder(&Domain::builder(registrar).build()?).build()?;
/// let buffer = pool.get(4096)?;
/// match buffer.key().downcast_ref::<VerbsKey>() {
///     Some(key) => println!("post it with the lkey {}", key.lkey()),
///     None => println!("write it to a socket"),
/// }
/// # Ok::<(), pinhold::Error>(())
/// ```
pub struct Any(Box<dyn WithAnyKeys>);

/// The key of [`Any`], which wraps that of the registrar inside.
pub struct AnyKey(Box<dyn any::Any + Send + Sync>);

impl AnyKey {
    /// Wraps the key of a region for [`Domain::adopt`](crate::Domain::adopt).
    pub fn new(key: impl Send + Sync + 'static) -> Self {
        Self(Box::new(key))
    }

    /// The key inside, if it is a `K`.
    #[inline]
    pub fn downcast_ref<K: 'static>(&self) -> Option<&K> {
        self.0.downcast_ref()
    }
}

impl Any {
    /// Wraps `registrar`, whose name, limits and costs stay as they are.
    pub fn new(registrar: impl Registrar) -> Self {
        Self(Box::new(Boxing(registrar)))
    }

    /// The registrar inside, if it is an `R`.
    pub fn downcast_ref<R: Registrar>(&self) -> Option<&R> {
        let inside: &dyn any::Any = &*self.0;
        inside.downcast_ref().map(|Boxing(registrar)| registrar)
    }
}

trait WithAnyKeys: Registrar<Key = AnyKey> + any::Any {}

/// A registrar whose keys are put into boxes.
struct Boxing<R>(R);

impl<R: Registrar> WithAnyKeys for Boxing<R> {}

/// The methods that do not touch a key, for a wrapper of a registrar.
macro_rules! same_terms {
    () => {
        fn name(&self) -> &str {
            self.0.name()
        }

        fn limits(&self) -> Limits {
            self.0.limits()
        }

        fn cost(&self, start: usize, len: usize) -> usize {
            self.0.cost(start, len)
        }
    };
}

impl<R: Registrar> Registrar for Boxing<R> {
    type Key = AnyKey;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, how: Access) -> io::Result<AnyKey> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.register(start, len, how) }.map(AnyKey::new)
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: AnyKey) -> io::Result<()> {
        let key = key.0.downcast().expect("`register` boxed a key of this type");
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.deregister(start, len, *key) }
    }

    same_terms!();
}

impl Registrar for Any {
    type Key = AnyKey;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, how: Access) -> io::Result<AnyKey> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.register(start, len, how) }
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: AnyKey) -> io::Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { self.0.deregister(start, len, key) }
    }

    same_terms!();
}

impl fmt::Debug for Any {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Any").field(&self.name()).finish()
    }
}

impl fmt::Debug for AnyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyKey").finish_non_exhaustive()
    }
}
