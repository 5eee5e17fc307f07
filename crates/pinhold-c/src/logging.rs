//! The log, which goes to the standard error or to a function of the program's.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io::{self, Write};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use log::{LevelFilter, Log, Metadata, Record};
use pinhold::Setting;

use crate::ordering::{Handoff, in_registrar};
use crate::status::{Status, guard};

type Function = unsafe extern "C" fn(*mut c_void, c_int, *const c_char);

/// What the program has set. It is never freed, so logging needs no lock for a fork to leave held.
struct Listener {
    log: Option<Function>,
    context: *mut c_void,
    /// Keeps the earlier listeners reachable, or a leak checker would report them.
    earlier: *const Listener,
}

/// Release and Acquire publish the listener.
static LISTENER: AtomicPtr<Listener> = AtomicPtr::new(ptr::null_mut());

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let (level, message) = (record.level(), record.args().to_string());
        let listener = ptr::NonNull::new(LISTENER.load(Acquire)).map(ptr::NonNull::as_ptr);
        // SAFETY: a published listener is never freed, and these fields never change.
        let listener = listener.and_then(|it| unsafe { Some(((*it).log?, (*it).context)) });
        let Some((function, context)) = listener else {
            // One write, so that lines do not mix. If it fails, there is nobody to tell.
            let line = format!("pinhold: {}: {message}\n", level.as_str().to_lowercase());
            return drop(io::stderr().write_all(line.as_bytes()));
        };
        let message = CString::new(message.replace('\0', "?")).expect("it has no NUL");
        // SAFETY: the header says that the function runs on any thread.
        let tell = || unsafe { function(context, level as c_int, message.as_ptr()) };
        in_registrar(Handoff::Nothing, tell);
    }

    fn flush(&self) {}
}

/// The operator's level overrides the program's.
fn set_level(programs: LevelFilter) {
    let setting = Setting::all().into_iter().find(|setting| setting.name() == "PINHOLD_LOG");
    let operators = setting.and_then(|setting| setting.value()?.trim().parse().ok());
    log::set_max_level(operators.unwrap_or(programs));
}

/// Logs warnings from now on. It must come before any object, which may install another logger.
pub(crate) fn start() {
    if log::set_logger(&Logger).is_ok() {
        set_level(LevelFilter::Warn);
    }
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_set_log(level: c_int, log: Option<Function>, context: *mut c_void) -> Status {
    guard(|| {
        let Some(level) = LevelFilter::iter().find(|&it| it as c_int == level) else {
            let message = format!("{level} is no level of the log. Use one of PINHOLD_LOG_*.");
            return Err(Status::InvalidInput.because(message));
        };
        start();
        Handoff::Regions.release();
        let listener = Box::into_raw(Box::new(Listener { log, context, earlier: ptr::null() }));
        // SAFETY: the listener is never freed, and no other thread uses that field.
        unsafe { (*listener).earlier = LISTENER.swap(listener, Release) };
        set_level(level);
        Ok(())
    })
}
