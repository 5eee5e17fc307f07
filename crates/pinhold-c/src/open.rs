//! Making a domain on each kind of registrar.

use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};

use pinhold::registrar::{Cuda, Fabric, GpuDirect, Mlock, Several, Subset, Ucx, Uring, Verbs};
use pinhold::{Access, Registrar};

use crate::arguments::{
    Growing, Out, array, create, descriptor, flags, read_options, required, string,
};
use crate::callbacks::{Callbacks, Description};
use crate::domain::Domain;
use crate::ordering::{Handoff, in_registrar};
use crate::registrar::Backend;
use crate::status::{Outcome, Status, guard};
use crate::verbs::verbs_of;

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
unsafe fn build<R: Registrar>(
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
    registrar: impl FnOnce() -> Outcome<R>,
) -> Status {
    let make = || {
        // SAFETY: the caller guarantees that `options` is as the header says.
        let options = unsafe { read_options(options, "options") }?;
        if options.budget != 0 && options.share_budget_with.is_some() {
            let message = "a domain cannot have a budget of its own and share one. Set only one.";
            return Err(Status::InvalidInput.because(message));
        }
        let builder = Domain::builder(Backend::new(registrar()?));
        let domain = match (options.budget, options.share_budget_with) {
            (_, Some(other)) => builder.shared_budget(other.budget()).build()?,
            (0, None) => builder.build()?,
            (bytes, None) => builder.budget(bytes).build()?,
        };
        if let Some(callbacks) = domain.registrar().downcast_ref::<Callbacks>() {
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
    unsafe { build(options, domain, || Ok(Verbs::from_pd(required(pd, "pd")?.as_ptr(), ())?)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_verbs_open(
    device: *const c_char,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        build(options, domain, || match string(device) {
            Some(name) => Ok(Verbs::open(&name.to_string_lossy())?),
            None => Ok(Verbs::open_first()?),
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_fabric(
    fabric_domain: Option<NonNull<c_void>>,
    info: Option<NonNull<c_void>>,
    bits: u32,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules, by which its domain outlives all that uses it.
    unsafe {
        build(options, domain, || {
            let [accepts_cache] = flags(bits.into(), "flags")?;
            let adopt =
                if accepts_cache { Fabric::from_cached_domain } else { Fabric::from_domain };
            let theirs = required(fabric_domain, "fabric_domain")?.as_ptr();
            Ok(adopt(theirs, required(info, "info")?.as_ptr(), ())?)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_ucx(
    context: Option<NonNull<c_void>>,
    bits: u32,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules, by which its context outlives all that uses it.
    unsafe {
        build(options, domain, || {
            let [accepts_cache] = flags(bits.into(), "flags")?;
            let adopt = if accepts_cache { Ucx::from_cached_context } else { Ucx::from_context };
            Ok(adopt(required(context, "context")?.as_ptr(), ())?)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_cuda(
    gpu: u32,
    bits: u32,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    // SAFETY: the caller keeps the header's rules, which for the flag are those of `allow_caching`.
    unsafe {
        build(options, domain, || {
            let [may_cache] = flags(bits.into(), "flags")?;
            let cuda = Cuda::open(gpu)?;
            Ok(if may_cache { cuda.allow_caching() } else { cuda })
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_gpu_direct(
    verbs: Option<&Domain>,
    gpu: u32,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    let join = || {
        let card = verbs_of(Some(required(verbs, "verbs")?))?.clone();
        Ok(GpuDirect::new(card, Cuda::open(gpu)?)?)
    };
    // SAFETY: the caller keeps the header's rules.
    unsafe { build(options, domain, join) }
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
    unsafe { build(options, domain, ring) }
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
    unsafe { build(options, domain, ring) }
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
    unsafe { build(options, domain, || Ok(Mlock::new())) }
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
            Callbacks::new(description)
        })
    }
}

type Choose = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> u64;

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_domain_several(
    members: *const Option<&Domain>,
    count: usize,
    choose: Option<Choose>,
    context: *mut c_void,
    options: *const Options<'_>,
    domain: Out<'_, Option<Box<Domain>>>,
) -> Status {
    let context = context.expose_provenance();
    let chosen = move |region: Range<usize>| {
        // This comes first, and the members' callbacks may then run on other threads.
        Handoff::Regions.release();
        let (context, start) =
            (ptr::with_exposed_provenance_mut(context), ptr::without_provenance(region.start));
        // SAFETY: by the header, the function runs on any thread, and must not follow `start`.
        let ask = |it: Choose| unsafe { it(context, start, region.len()) };
        let mask = choose.map(|it| in_registrar(Handoff::Nothing, || ask(it)));
        let indexes = 0..mask.map_or(count, |_| u64::BITS as usize);
        indexes.filter(move |&index| mask.is_none_or(|mask| mask >> index & 1 != 0))
    };
    let combine = || {
        if choose.is_some() && count > u64::BITS as usize {
            return Err(
                Status::InvalidInput.because("`choose` can name only 64 members. Give fewer.")
            );
        }
        // SAFETY: the caller keeps the header's rules.
        let registrars = unsafe { array(members, count, "members") }?.iter().map(|&member| {
            let member = required(member, "members[i]")?;
            // This refuses a domain that was inherited through fork.
            member.lookup(ptr::dangling(), 0, Access::LOCAL_READ)?;
            Ok(member.registrar().clone())
        });
        Ok(Subset::new(Several::new(registrars.collect::<Outcome<Vec<_>>>()?)?, chosen))
    };
    // SAFETY: the caller keeps the header's rules.
    unsafe { build(options, domain, combine) }
}
