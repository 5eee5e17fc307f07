//! For tests that need a process of their own. Those of the cache and the registrars use it too.
#![allow(dead_code)]

use std::mem;
use std::sync::{Mutex, Once};

use pinhold_testkit::alone;

/// As [`alone`], and a deadlock ends the process.
pub fn alone_with_alarm(test: impl FnOnce()) {
    alone(|| {
        // SAFETY: the call takes only a number.
        unsafe { libc::alarm(200) };
        test();
    });
}

/// Installs a logger that calls `hook` for every line, of any level.
pub fn on_log(hook: impl Fn(&log::Record<'_>) + Send + Sync + 'static) {
    struct Calls<F>(F);
    impl<F: Fn(&log::Record<'_>) + Send + Sync> log::Log for Calls<F> {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            self.0(record);
        }
        fn flush(&self) {}
    }
    log::set_logger(Box::leak(Box::new(Calls(hook)))).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
}

/// Gives the lines that this process has logged since the last call.
pub fn logged() -> String {
    static LINES: Mutex<String> = Mutex::new(String::new());
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        on_log(|line| *LINES.lock().unwrap() += &format!("{} {}\n", line.level(), line.args()));
    });
    mem::take(&mut LINES.lock().unwrap())
}

/// Makes `uname` say Linux 2.6 on this thread.
pub fn pretend_an_old_kernel() {
    const UNAME26: libc::c_ulong = 0x20000;
    // SAFETY: the call takes only a number.
    assert_ne!(unsafe { libc::personality(UNAME26) }, -1);
}
