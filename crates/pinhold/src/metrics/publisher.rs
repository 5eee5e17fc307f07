//! The list of what this process shows, and the thread that keeps its file up to date.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::UNIX_EPOCH;
use std::{fs, io, mem, thread};

use super::file::{self, MetricsFile};
use super::format::{Figure, ProcessMetrics, SubjectMetrics};
use crate::runtime::callback::{Hush, say};
use crate::runtime::fork::{Generation, PerProcess};
use crate::runtime::{background, last_thread};
use crate::sys::random_id;
use crate::sys::sync::lock;

/// Gives the statistics. It takes no lock, and runs none of the program's code.
pub(super) type Sampler = Box<dyn Fn() -> Vec<Figure> + Send>;

#[derive(Default)]
struct Publisher {
    /// By serial number. The figures in the metrics are left empty.
    subjects: BTreeMap<u64, (SubjectMetrics, Sampler)>,
    serials: u64,
    /// The folder and the program's name, from the first write on.
    setting: Option<(PathBuf, String)>,
    file: Option<MetricsFile>,
    has_thread: bool,
    has_warned: bool,
}

static PUBLISHER: PerProcess<Mutex<Publisher>> = PerProcess::new();

/// Keeps a pool or a cache on show until it is dropped.
pub(super) struct Publication {
    serial: u64,
    made_in: Generation,
}

impl Publication {
    /// A failure is only logged, because the program works as well without being seen.
    pub(super) fn new(kind: &str, name: &str, sampler: Sampler) -> Self {
        background::stay_loaded();
        let (kind, name, id) = (kind.into(), name.into(), random_id());
        let subject = SubjectMetrics { kind, id, name, figures: Vec::new() };
        let _hush = Hush::new();
        let mut publisher = lock(PUBLISHER.get());
        publisher.serials += 1;
        let serial = publisher.serials;
        publisher.subjects.insert(serial, (subject, sampler));
        if !publisher.has_thread {
            let started = background::spawn(background::TIMER, run);
            publisher.has_thread = started.is_ok();
            started.unwrap_or_else(|cause| publisher.warn("start a thread", &cause));
        }
        if publisher.has_thread && publisher.subjects.len() == 1 {
            publisher.refresh();
        }
        Self { serial, made_in: Generation::current() }
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        if self.made_in.is_current() {
            let mut publisher = lock(PUBLISHER.get());
            let subject = publisher.subjects.remove(&self.serial);
            if publisher.subjects.is_empty() {
                publisher.file = None;
            }
            // The sampler may be the last to keep a registrar, whose destructor is the program's.
            drop(publisher);
            drop(subject);
        }
    }
}

impl Publisher {
    /// The caller has a [`Hush`].
    fn warn(&mut self, what: &str, cause: &io::Error) {
        if !mem::replace(&mut self.has_warned, true) {
            say!(Warn, "`pinhold top` cannot see this process: cannot {what}: {cause}");
        }
    }

    fn refresh(&mut self) {
        let (folder, program) = self.setting.get_or_insert_with(|| {
            let folder = file::folder();
            // The files of the dead then do not pile up where nobody reads them.
            let _ = file::sweep(&folder, |_, _, _| ());
            let program = fs::read("/proc/self/comm").unwrap_or_default();
            (folder, String::from_utf8_lossy(program.trim_ascii_end()).into_owned())
        });
        let sample = |(subject, sampler): &(SubjectMetrics, Sampler)| SubjectMetrics {
            figures: sampler().into_iter().map(|(name, value)| (name.into(), value)).collect(),
            ..subject.clone()
        };
        let metrics = ProcessMetrics {
            pid: std::process::id(),
            program: program.clone(),
            time_ms: UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64),
            subjects: self.subjects.values().map(sample).collect(),
        };
        let kept = self.file.take().filter(MetricsFile::is_in_place);
        let file = kept.map_or_else(|| MetricsFile::create(folder), Ok);
        match file.and_then(|file| file.write(&metrics).map(|()| file)) {
            Ok(file) => self.file = Some(file),
            Err(cause) => {
                let what = format!("write a file in {folder:?} (PINHOLD_DIR sets the folder)");
                self.warn(&what, &cause);
            }
        }
    }
}

/// The thread, which ends once nothing is on show.
fn run() {
    let mut is_needed = true;
    while is_needed {
        thread::sleep(last_thread::PERIOD);
        // The logger may run when the hush ends.
        background::as_the_program(background::TIMER, || {
            let _hush = Hush::new();
            let mut publisher = lock(PUBLISHER.get());
            is_needed = !publisher.subjects.is_empty();
            publisher.has_thread = is_needed;
            if is_needed {
                publisher.refresh();
            }
        });
        last_thread::exit_if_only_ours_are_left(background::TIMER);
    }
}
