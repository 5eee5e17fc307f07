//! RDMA devices, for a program that leaves the opening to the library.

use std::ffi::{CString, c_char, c_int, c_void};

use pinhold::registrar::{Verbs, VerbsDevice};

use crate::arguments::{Out, answer, required};
use crate::domain::Domain;
use crate::ordering::in_program;
use crate::status::{Outcome, Status, guard};

type Visit = unsafe extern "C" fn(*mut c_void, *const c_char, c_int) -> c_int;

fn node_of(device: &VerbsDevice) -> c_int {
    device.numa_node().map_or(-1, |node| node as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_verbs_each_device(
    visit: Option<Visit>,
    context: *mut c_void,
) -> Status {
    guard(|| {
        let visit = required(visit, "visit")?;
        for device in Verbs::devices()? {
            let name = CString::new(device.name()).expect("it came from a C string");
            // SAFETY: the caller gave the function for this context, and `name` outlives the call.
            if in_program(|| unsafe { visit(context, name.as_ptr(), node_of(&device)) }) != 0 {
                break;
            }
        }
        Ok(())
    })
}

pub(crate) fn verbs_of(domain: Option<&Domain>) -> Outcome<&Verbs> {
    required(domain, "domain")?.registrar().downcast_ref().ok_or_else(|| {
        let message = "the domain is not one of verbs. Of several domains, ask a member.";
        Status::InvalidInput.because(message)
    })
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_domain_verbs_pd(domain: Option<&Domain>, pd: Out<'_, *mut c_void>) -> Status {
    guard(|| answer(pd, "pd", || Ok(verbs_of(domain)?.pd())))
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_domain_verbs_node(domain: Option<&Domain>, node: Out<'_, c_int>) -> Status {
    guard(|| answer(node, "node", || Ok(node_of(verbs_of(domain)?.device()))))
}
