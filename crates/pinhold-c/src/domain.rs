//! Domains, holds, segments and explicit registrations.

use std::ptr::NonNull;

use crate::arguments::{self, Out, answer, create, required, write_stats};
use crate::carrier::{Carried, Carrier};
use crate::key::{KeyedBytes, PublicKey};
use crate::ordering::Handoff;
use crate::registrar::Backend;
use crate::status::{Status, destroy, guard};

pub(crate) type Domain = pinhold::Domain<Backend>;
pub(crate) type Hold = pinhold::Hold<Backend>;
type Segment = pinhold::IoSegment<Backend>;
type Registration = pinhold::Registration<Backend>;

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

#[unsafe(no_mangle)]
extern "C" fn pinhold_hold_in_flight(
    hold: Option<&mut Carrier<Hold>>,
    token: Out<'_, u64>,
) -> Status {
    Carrier::in_flight(hold, token)
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_hold_cost(hold: Option<&Carrier<Hold>>, cost: Out<'_, usize>) -> Status {
    guard(|| answer(cost, "cost", || Ok(required(hold, "hold")?.peek()?.cost())))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_domain_cost(
    domain: Option<&Domain>,
    start: *const u8,
    len: usize,
    cost: Out<'_, usize>,
) -> Status {
    guard(|| answer(cost, "cost", || Ok(required(domain, "domain")?.cost(start, len)?)))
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

impl Carried for Segment {
    const NAME: &str = "segment";
    type Public = KeyedBytes;
    type Room = [usize; 5];

    fn public(&mut self) -> KeyedBytes {
        KeyedBytes { data: self.as_ptr(), len: self.len(), key: &self.key().public }
    }
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_domain_first_segment(
    domain: Option<&Domain>,
    start: Option<NonNull<u8>>,
    len: usize,
    access: u32,
    segment: Out<'_, Carrier<Segment>>,
) -> Status {
    let find = || {
        let (domain, start) = (required(domain, "domain")?, required(start, "start")?);
        let first = domain.segments(start.as_ptr(), len, arguments::access(access)?)?.next();
        let no_bytes = || Status::InvalidInput.because("0 bytes have no segment. Check `len`.");
        Ok(first.ok_or_else(no_bytes)??)
    };
    guard(|| Carrier::give(segment, find))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_segment_release(segment: Option<&mut Carrier<Segment>>) -> Status {
    Carrier::end(segment)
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
