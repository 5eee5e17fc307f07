//! Settings of other libraries that conflict with pinhold.

use std::env;
use std::ffi::{CStr, c_char, c_void};

use serde_json::json;

use super::finding::Finding;

/// A variable, the value of it that conflicts, what comes of that, and the fix.
const CONFLICTS: [[&str; 4]; 2] = [
    [
        "UCX_MEM_MMAP_HOOK_MODE",
        "reloc",
        "UCX will redirect calls round the hooks, which then track nothing",
        "Unset UCX_MEM_MMAP_HOOK_MODE, or set it to bistro.",
    ],
    [
        "FI_MR_CACHE_MONITOR",
        "userfaultfd",
        "a mapping can have one userfaultfd, so libfabric and pinhold cannot both cache in it",
        "Set FI_MR_CACHE_MONITOR=memhooks, or give pinhold the hooks or tracked memory.",
    ],
];

pub(super) fn check() -> Finding {
    let is_set = |[name, value, ..]: &[&str; 4]| {
        env::var(name).is_ok_and(|set| set.trim().eq_ignore_ascii_case(value))
    };
    let set = CONFLICTS.into_iter().filter(is_set);
    let mut conflicts = Vec::from_iter(
        set.map(|[name, value, what, fix]| (format!("{name}={value}: {what}"), fix.to_owned())),
    );
    let hooks = hooks();
    if let Some(Err(reason)) = &hooks {
        let Finding { detail, fix, .. } = Finding::refused(reason, "Load fewer copies of pinhold.");
        conflicts.push((detail, fix.unwrap_or_default()));
    }
    let (details, fixes): (Vec<_>, Vec<_>) = conflicts.into_iter().unzip();
    let finding = match hooks {
        _ if !details.is_empty() => Finding::limited(details.join("; "), fixes.join(" ")),
        Some(_) => Finding::ok("the hooks are in use, and nothing conflicts"),
        None => Finding::ok("nothing in this environment conflicts"),
    };
    finding.with(json!({ "conflicts": details, "hooks_work": hooks.map(|it| it.is_ok()) }))
}

/// What the hooks answer a cache, if they are loaded into this process.
fn hooks() -> Option<Result<(), String>> {
    type Connect = extern "C" fn(extern "C" fn(usize, usize), &mut *const c_char) -> *const c_void;
    extern "C" fn ignore(_: usize, _: usize) {}
    // SAFETY: the symbol has this type in every release, and a refusal sets `reason` to a C string
    // that is never freed.
    unsafe {
        let connect = libc::dlsym(libc::RTLD_DEFAULT, c"pinhold_hooks_connect_v1".as_ptr());
        let connect = std::mem::transmute::<*mut c_void, Option<Connect>>(connect)?;
        let mut reason = c"".as_ptr();
        Some(match connect(ignore, &mut reason).is_null() {
            true => Err(CStr::from_ptr(reason).to_string_lossy().into_owned()),
            false => Ok(()),
        })
    }
}
