//! A registrar that pins nothing, for counting calls and injecting faults.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use pinhold::registrar::Limits;
use pinhold::{Access, Domain, Registrar};

/// The key of a [`Fake`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FakeKey {
    /// A number that is different for every registration.
    pub id: u64,
    /// The addresses that were registered.
    pub range: Range<usize>,
    /// The rights that they were registered with.
    pub access: Access,
}

impl FakeKey {
    /// Whether this key covers all of `bytes`.
    pub fn covers(&self, bytes: &[u8]) -> bool {
        let start = bytes.as_ptr().addr();
        self.range.start <= start && start + bytes.len() <= self.range.end
    }
}

/// A call to a [`Fake`], with its range.
#[derive(Clone, Debug)]
pub enum Call {
    /// `register`.
    Register(Range<usize>),
    /// `deregister`.
    Deregister(Range<usize>),
}

type Hook = Arc<dyn Fn(Call) -> io::Result<()> + Send + Sync>;

#[derive(Default)]
struct Log {
    live: HashMap<u64, FakeKey>,
    registrations: u64,
    registered_bytes: usize,
    hook: Option<Hook>,
}

/// A registrar that pins nothing. Clones share their records.
#[derive(Clone, Default)]
pub struct Fake {
    log: Arc<Mutex<Log>>,
    limits: Limits,
}

impl Fake {
    /// A registrar with no limits.
    pub fn new() -> Self {
        Self::with_limits(Limits::default())
    }

    /// A registrar with these limits. The memlock limit never applies.
    pub fn with_limits(limits: Limits) -> Self {
        Self { log: Arc::default(), limits: limits.without_memlock() }
    }

    /// A domain on a clone of this registrar.
    pub fn domain(&self, budget: usize) -> Domain<Self> {
        Domain::builder(self.clone()).budget(budget).build().expect("a valid budget")
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().expect("hooks run outside the lock")
    }

    /// Runs `hook` at the start of each call. The hook may fail the call, panic or block.
    pub fn on_call(&self, hook: impl Fn(Call) -> io::Result<()> + Send + Sync + 'static) {
        self.log().hook = Some(Arc::new(hook));
    }

    fn run_hook(&self, call: Call) -> io::Result<()> {
        let hook = self.log().hook.clone();
        hook.map_or(Ok(()), |hook| hook(call))
    }

    /// The keys that are registered now.
    pub fn live(&self) -> Vec<FakeKey> {
        self.log().live.values().cloned().collect()
    }

    /// Whether `key` is registered now.
    pub fn is_live(&self, key: &FakeKey) -> bool {
        self.log().live.contains_key(&key.id)
    }

    /// Successful registrations so far.
    pub fn registrations(&self) -> u64 {
        self.log().registrations
    }

    /// The total length of those registrations.
    pub fn registered_bytes(&self) -> usize {
        self.log().registered_bytes
    }
}

impl Registrar for Fake {
    type Key = FakeKey;

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> io::Result<FakeKey> {
        let range = start.addr().get()..start.addr().get() + len;
        self.run_hook(Call::Register(range.clone()))?;
        let mut log = self.log();
        log.registrations += 1;
        log.registered_bytes += len;
        let key = FakeKey { id: log.registrations, range, access };
        log.live.insert(key.id, key.clone());
        Ok(key)
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: FakeKey) -> io::Result<()> {
        let range = start.addr().get()..start.addr().get() + len;
        self.run_hook(Call::Deregister(range.clone()))?;
        let known = self.log().live.remove(&key.id);
        if known.is_none_or(|known| known.range != range) {
            // A panic would only be caught, and turned into a log line.
            eprintln!("{key:?} was deregistered twice, or for another range: {range:x?}");
            std::process::abort();
        }
        Ok(())
    }

    fn name(&self) -> &str {
        "the fake"
    }

    fn limits(&self) -> Limits {
        self.limits
    }
}
