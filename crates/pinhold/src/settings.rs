//! The `PINHOLD_*` variables, with which an operator overrides what a program sets.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fmt};

use log::{LevelFilter, Log, Metadata, Record};

use crate::runtime::fork::PerProcess;
use crate::sys::page_size;
use crate::{ByteSize, Error, HugePages, Result};

const PREFIX: &str = "PINHOLD_";
/// Variables of the project's own tests start with this.
const FOR_TESTS: &str = "PINHOLD_TEST_";
pub(crate) const DEFAULT_FOLDER: &str = "/dev/shm";

/// What the operator has set.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Overrides {
    pub(crate) budget: Option<usize>,
    pub(crate) cache_max_bytes: Option<usize>,
    pub(crate) cache_max_regions: Option<usize>,
    pub(crate) huge_pages: Option<HugePages>,
    pub(crate) checked: Option<bool>,
    pub(crate) wipe_on_fork: Option<bool>,
    pub(crate) core_dump: bool,
    pub(crate) metrics: Option<bool>,
    log: Option<LevelFilter>,
}

/// Stores a value, or says what is wrong with it.
type Parser = fn(&mut Overrides, &str) -> Result<(), String>;

const TABLE: &[(&str, &str, Parser)] = &[
    ("PINHOLD_BUDGET", "the most bytes that each budget lets domains pin", |to, text| {
        size(text).map(|bytes| to.budget = Some(bytes))
    }),
    ("PINHOLD_CACHE_MAX_BYTES", "the most bytes that each cache keeps registered", |to, text| {
        size(text).map(|bytes| to.cache_max_bytes = Some(bytes))
    }),
    ("PINHOLD_CACHE_MAX_REGIONS", "the most entries of each cache", |to, text| {
        count(text).map(|count| to.cache_max_regions = Some(count))
    }),
    ("PINHOLD_HUGE_PAGES", "when pools use huge pages: auto, always or never", |to, text| {
        use HugePages::{Always, Auto, Never};
        let words = [("auto", Auto), ("always", Always), ("never", Never)];
        one_of(text, &words).map(|when| to.huge_pages = Some(when))
    }),
    ("PINHOLD_CHECKED", "whether pools catch double frees and writes after free", |to, text| {
        switch(text).map(|on| to.checked = Some(on))
    }),
    ("PINHOLD_WIPE_ON_FORK", "whether forked children get zeroes for pools' memory", |to, text| {
        switch(text).map(|on| to.wipe_on_fork = Some(on))
    }),
    ("PINHOLD_CORE_DUMP", "whether core dumps include arenas and pools' memory", |to, text| {
        switch(text).map(|on| to.core_dump = on)
    }),
    ("PINHOLD_LOG", "what is logged: off, error, warn, info, debug or trace", |to, text| {
        let words = Vec::from_iter(LevelFilter::iter().map(|level| (level.as_str(), level)));
        one_of(text, &words).map(|level| to.log = Some(level))
    }),
    // This variable is read anew each time that an arena is opened.
    ("PINHOLD_DIR", "the folder of named arenas and of metrics", |_, _| Ok(())),
    ("PINHOLD_METRICS", "whether `pinhold top` sees pools and caches", |to, text| {
        switch(text).map(|on| to.metrics = Some(on))
    }),
];

fn size(text: &str) -> Result<usize, String> {
    match text.parse().map_err(|error: Error| error.to_string())? {
        ByteSize(bytes) if bytes >= page_size() => Ok(bytes),
        _ => Err(format!("{text:?} is less than a page. Set {} or more.", ByteSize(page_size()))),
    }
}

fn count(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| format!("{text:?} is not a count. Write a whole number from 1 up."))
}

fn switch(text: &str) -> Result<bool, String> {
    let pairs = [("1", "0"), ("on", "off"), ("yes", "no"), ("true", "false")];
    one_of(text, pairs.map(|(on, off)| [(on, true), (off, false)]).as_flattened())
}

fn one_of<T: Copy>(text: &str, words: &[(&str, T)]) -> Result<T, String> {
    let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let words = Vec::from_iter(words.iter().map(|(word, _)| word.to_lowercase()));
        format!("{text:?} is unknown. Write one of {}.", words.join(", "))
    })
}

/// A `PINHOLD_*` variable, with which an operator overrides what the program sets.
///
/// The variables are read once, when the first domain, budget or arena is made. A bad value makes
/// building a domain fail, and a name that is no setting gets a line on the standard error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    name: String,
    about: Option<&'static str>,
    value: Option<String>,
    problem: Option<String>,
}

impl Setting {
    /// Every setting as the environment has it now, and then its other `PINHOLD_*` variables.
    pub fn all() -> Vec<Self> {
        read(env::vars_os()).1
    }

    /// The variable's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the variable sets, or `None` if there is no setting of that name.
    pub fn about(&self) -> Option<&str> {
        self.about
    }

    /// The variable's text, unless it is unset or empty.
    pub fn value(&self) -> Option<&str> {
        self.value.as_deref()
    }

    /// What is wrong with the name or the value, and what to do about it.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }
}

fn read(variables: impl Iterator<Item = (OsString, OsString)>) -> (Overrides, Vec<Setting>) {
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let mut given: Vec<_> = variables.map(|(name, value)| (text(name), text(value))).collect();
    given.retain(|(name, value)| {
        name.to_ascii_uppercase().starts_with(PREFIX)
            && !name.starts_with(FOR_TESTS)
            && !value.is_empty()
    });
    given.sort();
    let (mut overrides, mut settings) = (Overrides::default(), Vec::new());
    for &(name, about, parse) in TABLE {
        let value = given.iter().position(|given| given.0 == name).map(|at| given.remove(at).1);
        let why = value.as_ref().and_then(|value| parse(&mut overrides, value).err());
        let problem = why.map(|why| format!("{name} cannot be used: {why}"));
        settings.push(Setting { name: name.into(), about: Some(about), value, problem });
    }
    for (name, value) in given {
        let problem = Some(format!("{name:?} is not a setting, and is ignored. {}", hint(&name)));
        settings.push(Setting { name, about: None, value: Some(value), problem });
    }
    (overrides, settings)
}

fn hint(misspelt: &str) -> String {
    let misspelt = misspelt.to_ascii_uppercase();
    let nearest = TABLE.iter().map(|&(name, ..)| (edits(&misspelt, name), name)).min();
    match nearest.filter(|&(edits, name)| edits <= (name.len() - PREFIX.len()).div_ceil(3)) {
        Some((_, name)) => format!("Did you mean {name}?"),
        None => "`pinhold doctor` lists the settings.".into(),
    }
}

/// How many bytes must be added, dropped or changed to turn one text into the other.
fn edits(from: &str, to: &str) -> usize {
    let mut row = Vec::from_iter(0..=to.len());
    for from in from.bytes() {
        let mut diagonal = row[0];
        row[0] += 1;
        for (at, to) in to.bytes().enumerate() {
            let best = (diagonal + usize::from(from != to)).min(row[at].min(row[at + 1]) + 1);
            diagonal = std::mem::replace(&mut row[at + 1], best);
        }
    }
    row[to.len()]
}

fn loaded() -> &'static (Overrides, Vec<Setting>) {
    static LOADED: PerProcess<OnceLock<(Overrides, Vec<Setting>)>> = PerProcess::new();
    LOADED.get().get_or_init(|| {
        let (overrides, settings) = read(env::vars_os());
        if let Some(level) = overrides.log {
            log_to_stderr(level);
        }
        // Problems bypass the log, which the operator who made the mistake may never see.
        settings.iter().filter_map(Setting::problem).for_each(|problem| tell("warn", problem));
        (overrides, settings)
    })
}

/// The settings that have good values.
pub(crate) fn overrides() -> &'static Overrides {
    &loaded().0
}

/// Where named arenas live unless a builder says otherwise.
pub(crate) fn folder() -> PathBuf {
    let set = env::var_os("PINHOLD_DIR").filter(|set| !set.is_empty());
    set.unwrap_or(DEFAULT_FOLDER.into()).into()
}

/// Fails if a setting has a bad value.
pub(crate) fn check() -> Result<()> {
    let mut known = loaded().1.iter().filter(|setting| setting.about.is_some());
    known.find_map(Setting::problem).map_or(Ok(()), |problem| Err(Error::invalid(problem)))
}

/// Prints a line in one write, so that the lines of threads and processes do not mix.
fn tell(level: &str, message: impl fmt::Display) {
    // With the standard error gone, there is nobody to tell.
    let _ = io::stderr().write_all(format!("pinhold: {level}: {message}\n").as_bytes());
}

/// Installs our logger, unless the program has one, whose own filter then decides.
fn log_to_stderr(level: LevelFilter) {
    if level != LevelFilter::Off && log::set_logger(&Stderr).is_ok() {
        log::set_max_level(level);
    }
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("pinhold")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            tell(&record.level().as_str().to_lowercase(), record.args());
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problems(variables: &[(&str, &str)]) -> (Overrides, Vec<String>) {
        let (overrides, settings) = read(variables.iter().map(|&(n, v)| (n.into(), v.into())));
        (overrides, settings.into_iter().filter_map(|setting| setting.problem).collect())
    }

    #[test]
    fn reads_what_operators_type() {
        let found = problems(&[
            ("PINHOLD_BUDGET", "1.5 GiB"),
            ("PINHOLD_CACHE_MAX_BYTES", ""),
            ("PINHOLD_CACHE_MAX_REGIONS", " 12"),
            ("PINHOLD_HUGE_PAGES", "Never"),
            ("PINHOLD_CHECKED", "off"),
            ("PINHOLD_WIPE_ON_FORK", "1"),
            ("PINHOLD_CORE_DUMP", "Yes"),
            ("PINHOLD_LOG", "debug"),
            ("PINHOLD_DIR", "/mnt/huge"),
            ("PINHOLD_METRICS", "on"),
            ("PINHOLDER", "someone else's"),
        ]);
        let expected = Overrides {
            budget: Some(3 << 29),
            cache_max_bytes: None,
            cache_max_regions: Some(12),
            huge_pages: Some(HugePages::Never),
            checked: Some(false),
            wipe_on_fork: Some(true),
            core_dump: true,
            metrics: Some(true),
            log: Some(LevelFilter::Debug),
        };
        assert_eq!(found, (expected, Vec::new()));
    }

    #[test]
    fn names_each_mistake_and_its_fix() {
        for (name, value, words) in [
            ("PINHOLD_BUDGET", "lots", "PINHOLD_BUDGET cannot be used: \"lots\" is not a size"),
            ("PINHOLD_CACHE_MAX_BYTES", "64", "less than a page"),
            ("PINHOLD_CACHE_MAX_REGIONS", "0", "from 1 up"),
            ("PINHOLD_HUGE_PAGES", "1", "one of auto, always, never"),
            ("PINHOLD_LOG", "\x1b[2J", r#""\u{1b}[2J" is unknown. Write one of off, error"#),
            ("PINHOLD_BUGDET", "1G", "Did you mean PINHOLD_BUDGET?"),
            ("PINHOLD_CACHE_REGIONS", "8", "Did you mean PINHOLD_CACHE_MAX_REGIONS?"),
            ("pinhold_checked", "1", "Did you mean PINHOLD_CHECKED?"),
            ("PINHOLD_COLOUR", "red", "lists the settings"),
        ] {
            let (overrides, problems) = problems(&[(name, value)]);
            assert!(matches!(&problems[..], [one] if one.contains(words)), "{problems:?}");
            assert_eq!(overrides, Overrides::default());
        }
    }
}
