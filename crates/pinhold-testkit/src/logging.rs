//! Capturing the log. A process has one logger, so a test that does this must run
//! [`alone`](crate::alone).

use std::mem;
use std::sync::{Mutex, Once};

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

/// The lines that this process has logged since the last call. The first call installs the logger.
pub fn logged() -> String {
    static LINES: Mutex<String> = Mutex::new(String::new());
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        on_log(|line| *LINES.lock().unwrap() += &format!("{} {}\n", line.level(), line.args()));
    });
    mem::take(&mut LINES.lock().unwrap())
}
