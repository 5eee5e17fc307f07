//! Domains, holds and explicit registrations.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::NonNull;

use pinhold::registrar::{Mlock, Uring, Verbs};

use crate::arguments::{
    self, Growing, Out, create, descriptor, read_options, required, write_stats,
};
use crate::carrier::{Carried, Carrier};
use crate::ordering::Handoff;
use crate::registrar::{Any, Callbacks, Description, PublicKey};
use crate::status::{Outcome, Status, destroy, guard};

pub(crate) type Domain = pinhold::Domain<Any>;
pub(crate) type Hold = pinhold::Hold<Any>;
type Registration = pinhold::Registration<Any>;

impl Carried for Hold {
    const NAME: &str = "hold";
    type Public = *const PublicKey;
    type Room = [usize; 3];

    #[inline(always)]
    fn public(&mut self) -> Self::Public {
        &self.key().public
    }
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_hold_release(hold: Option<&mut Carrier<Hold>>) -> Status {
    Carrier::end(hold)
}

#[repr(C)]
struct Options<'a> {
    struct_size: usize,
    budget: usize,
    share_budget_with: Option<&'a Domain>,
}

// SAFETY: the struct's fields are words that may be 0.
unsafe impl Growing for Options<'_> {}

/// # Safety
///
/// `options` is as the header says.
unsafe fn build(
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
    registrar: impl FnOnce() -> Outcome<Any>,
) -> Status {
    let make = || {
        // SAFETY: the caller guarantees that `options` is as the header says.
        let options = unsafe { read_options(options, "options") }?;
        if options.budget != 0 && options.share_budget_with.is_some() {
            let message = "a domain cannot have a budget of its own and share one. Set only one.";
            return Err(Status::InvalidInput.because(message));
        }
        let builder = Domain::builder(registrar()?);
        let domain = match (options.budget, options.share_budget_with) {
            (_, Some(other)) => builder.shared_budget(other.budget()).build()?,
            (0, None) => builder.build()?,
            (bytes, None) => builder.budget(bytes).build()?,
        };
        if let Any::Callbacks(callbacks) = domain.registrar() {
            callbacks.mark_in_use();
        }
        Ok(domain)
    };
    guard(|| create(domain, "domain", make))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_verbs(
    pd: Option<NonNull<c_void>>,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules, by which `pd` outlives all that uses it.
    unsafe {
        build(options, domain, || Ok(Any::Verbs(Verbs::from_pd(required(pd, "pd")?.as_ptr(), ())?)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_uring(
    ring_fd: c_int,
    first_slot: u32,
    slots: u32,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    let ring = || Ok(Uring::new(descriptor(&ring_fd)?, slot_range(first_slot, slots))?);
    // SAFETY: the caller keeps the header's rules.
    unsafe { build(options, domain, || ring().map(Any::Uring)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_uring_weak(
    ring_fd: c_int,
    first_slot: u32,
    slots: u32,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    let ring = || Ok(Uring::weak(descriptor(&ring_fd)?, slot_range(first_slot, slots))?);
    // SAFETY: the caller keeps the header's rules.
    unsafe { build(options, domain, || ring().map(Any::Uring)) }
}

/// A number that does not fit in 16 bits becomes a slot that the registrar refuses.
fn slot_range(first: u32, count: u32) -> Range<u16> {
    let slot = |number| u16::try_from(number).unwrap_or(u16::MAX);
    slot(first)..slot(first.saturating_add(count))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_mlock(
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { build(options, domain, || Ok(Any::Mlock(Mlock::new()))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_callbacks(
    registrar: Option<NonNull<Description>>,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        build(options, domain, || {
            let description =
                read_options(required(registrar, "registrar")?.as_ptr(), "registrar")?;
            Callbacks::new(description).map(Any::Callbacks)
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_domain_destroy(domain: Option<Box<Domain>>) {
    destroy(domain);
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_domain_lookup(
    domain: Option<&Domain>,
    start: Option<NonNull<u8>>,
    len: usize,
    access: u32,
    hold: Out<'_, Carrier<Hold>>,
) -> Status {
    let find = || {
        let (domain, start) = (required(domain, "domain")?, required(start, "start")?);
        domain.lookup(start.as_ptr(), len, arguments::access(access)?)?.ok_or_else(|| {
            Status::NotFound.because("no region has all those bytes with that access. Ask a cache.")
        })
    };
    guard(|| Carrier::give(hold, find))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_domain_maintain(domain: Option<&Domain>) -> Status {
    guard(|| Ok(required(domain, "domain")?.maintain()?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_register(
    domain: Option<&Domain>,
    start: Option<NonNull<u8>>,
    len: usize,
    access: u32,
    registration: Out<'_, Option<Box<Registration>>>,
) -> Status {
    let register = || {
        let (domain, start) = (required(domain, "domain")?, required(start, "start")?);
        // SAFETY: the header asks the same of the caller.
        Ok(unsafe { domain.register_raw(start, len, arguments::access(access)?) }?)
    };
    guard(|| create(registration, "registration", register))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_adopt(
    domain: Option<&Domain>,
    key: Option<&PublicKey>,
    access: u32,
    registration: Out<'_, Option<Box<Registration>>>,
) -> Status {
    let adopt = || {
        let (domain, key) = (required(domain, "domain")?, *required(key, "key")?);
        let start = required(NonNull::new(key.start), "key->start")?;
        // SAFETY: the header asks the same of the caller.
        Ok(unsafe { domain.adopt(start, key.len, arguments::access(access)?, key.into()) }?)
    };
    guard(|| create(registration, "registration", adopt))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_registration_end(registration: Option<Box<Registration>>) -> Status {
    guard(|| Handoff::Calls.change(|| Ok(required(registration, "registration")?.deregister()?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_get_stats(
    domain: Option<&Domain>,
    stats: *mut usize,
) -> Status {
    guard(|| {
        let domain = required(domain, "domain")?;
        let now = domain.stats();
        let fields = [
            domain.budget().limit() as u64,
            now.pinned_bytes() as u64,
            now.leaked_bytes() as u64,
            now.regions() as u64,
            now.deferred() as u64,
            now.registrations(),
            now.deregistrations(),
            now.failures(),
        ];
        // SAFETY: the caller keeps the header's rules.
        unsafe { write_stats(stats, &fields) }
    })
}
