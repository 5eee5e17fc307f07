//! Rounds of short passes, in which the strategies take turns.
//!
//! A machine's speed drifts, so each strategy meets the same conditions many times over, with the
//! same number of messages, and in each position of the order.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use pinhold::{ByteSize, Registrar};

use super::options::Options;
use super::pass::Workload;
use super::report::Report;
use super::rig::Rig;
use super::row::Row;
use super::source::Source;
use super::strategy::{self, Entry};

/// How long a pass should take. Short passes give more pairs to compare. But threads need time to
/// outweigh an uneven start, so this time is multiplied by their number, up to 16.
const PASS: Duration = Duration::from_millis(2);
/// The most that a pass sends on each thread, and on all together, unless one message is more.
const SHARE: usize = 8 << 20;
const WINDOW: usize = 64 << 20;
/// How long to measure, even if the file ends sooner.
const ENOUGH: Duration = Duration::from_secs(4);

pub(super) struct Sweep<'a> {
    pub(super) options: &'a Options,
    pub(super) began: Instant,
    pub(super) sizes: &'a [usize],
    pub(super) source: Source,
    pub(super) notes: Vec<String>,
}

/// The rows of one size.
struct Group {
    size: usize,
    rows: Vec<Row>,
    /// How many messages each thread sent in the passes that the rows have rates for.
    messages: usize,
    /// How long the fastest strategy took in the last turn.
    fastest: Option<Duration>,
}

impl Group {
    /// Makes passes longer if they are far too short, and then forgets the short ones' rates.
    fn lengthen(&mut self, threads: usize) {
        let Some(fastest) = self.fastest.take() else { return };
        let most = SHARE.min(WINDOW / threads) / self.size;
        let pass = PASS * threads.min(16) as u32;
        let wanted = most.min((self.messages as f64 * pass.div_duration_f64(fastest)) as usize);
        if wanted >= 2 * self.messages {
            self.messages = wanted;
            self.rows.iter_mut().for_each(|row| row.rates.clear());
        }
    }
}

impl Sweep<'_> {
    pub(super) fn run<R: Registrar>(mut self, mut rig: Rig<R>) -> Result<Report> {
        let asked = &self.options.strategies;
        let mut entries = strategy::all::<R>();
        entries.retain(|entry| asked.is_empty() || asked.iter().any(|name| name == entry.name));
        let group = |&size| {
            let rows = entries.iter().map(|entry| Row::new(entry.name, size)).collect();
            Group { size, rows, messages: 1, fastest: None }
        };
        let mut groups: Vec<_> = self.sizes.iter().map(group).collect();

        let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {msg}")?;
        let bar = ProgressBar::new(1000).with_style(style);
        let mut windows = [Vec::new(), Vec::new()];
        for turn in 0.. {
            let (round, at) = (turn / groups.len(), turn % groups.len());
            let progress = self.progress();
            if round > 0 && progress >= 1.0 {
                break;
            }
            bar.set_position((progress * 1000.0) as u64);
            if let Some(input) = self.source.input() {
                bar.set_message(format!(
                    "{:>10} of the file",
                    ByteSize::new(input.streamed as usize)
                ));
            }
            self.take_turns(&mut rig, &entries, &mut groups[at], round, &mut windows)?;
        }
        bar.finish_and_clear();

        Ok(Report::new(
            rig.domains[0].registrar().name(),
            rig.devices.len(),
            groups.into_iter().flat_map(|group| group.rows).collect(),
            self.source,
            self.notes,
        ))
    }

    /// Gives each strategy one pass at the group's size, with the source's next bytes.
    fn take_turns<R: Registrar>(
        &mut self,
        rig: &mut Rig<R>,
        entries: &[Entry<R>],
        group: &mut Group,
        round: usize,
        windows: &mut [Vec<u8>; 2],
    ) -> Result<()> {
        group.lengthen(rig.devices.len());
        let (size, len) = (group.size, rig.devices.len() * group.messages * group.size);
        let [sent, arrived] = windows.each_mut().map(|window| {
            window.resize(window.len().max(len), 0);
            &mut window[..len]
        });
        // The order rotates, and is reversed after each full rotation, so that neighbours change
        // too.
        let mut order: Vec<_> = (0..entries.len()).collect();
        order.rotate_left(round % entries.len());
        if round / entries.len() % 2 == 1 {
            order.reverse();
        }
        for at in order {
            self.source.fill(sent)?;
            let outcome = Workload { size, sent, arrived }.run(rig, entries[at].make);
            let outcome = outcome
                .with_context(|| format!("{} at {}", entries[at].name, ByteSize::new(size)))?;
            group.fastest = Some(outcome.time.min(group.fastest.unwrap_or(Duration::MAX)));
            group.rows[at].record(len, &outcome);
            let is_new = |advice: &&str| !self.notes.iter().any(|note| note == advice);
            let advice = outcome.advice.filter(is_new);
            self.notes.extend(advice.map(String::from));
        }
        Ok(())
    }

    /// How far the run has come; it is over at 1.
    fn progress(&self) -> f64 {
        let elapsed = self.began.elapsed();
        let streamed = match self.source.input() {
            Some(input) if !input.ended => {
                // A file can be longer than it says, so progress reaches 1 only at its end.
                input.len.map_or(0.0, |len| (input.streamed as f64 / len as f64).min(0.999))
            }
            _ => 1.0,
        };
        let limit = self.options.deadline(self.began).map(|deadline| deadline - self.began);
        let out_of_time = limit.map_or(0.0, |limit| elapsed.div_duration_f64(limit));
        elapsed.div_duration_f64(ENOUGH).min(streamed).max(out_of_time)
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use clap::Parser;
    use pinhold::registrar::{Mlock, MlockKey};
    use pinhold_loopback::{Loopback, PipeLoopback};

    use super::*;

    type Fault = fn(&[u8], &mut [u8]);

    /// A device whose fault decides what arrives of each message of 200 bytes.
    struct Faulty(PipeLoopback, Fault);

    impl Loopback for Faulty {
        type Key = MlockKey;

        fn read_into(
            &mut self,
            start: *const u8,
            key: &MlockKey,
            bytes: &mut [u8],
        ) -> io::Result<()> {
            let seen = self.0.read(start, bytes.len(), key)?;
            if seen.len() == 200 {
                self.1(&seen, bytes)
            } else {
                bytes.copy_from_slice(&seen)
            }
            Ok(())
        }

        unsafe fn write(&mut self, _: *mut u8, _: &MlockKey, _: &[u8]) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    #[test]
    fn a_device_that_changes_or_loses_a_byte_fails_verification() {
        #[derive(Parser)]
        struct Arguments {
            #[command(flatten)]
            options: Options,
        }
        let options = &Arguments::parse_from(["bench", "--time-limit=0.05"]).options;
        let faults: [Fault; 3] = [
            |seen, arrived| {
                arrived.copy_from_slice(seen);
                arrived[77] ^= 1;
            },
            |seen, arrived| arrived[..199].copy_from_slice(&seen[..199]),
            |_, _| {},
        ];
        // All zeroes is what a buffer that nothing reached would hold.
        for (fault, file) in faults.into_iter().flat_map(|f| [(f, None), (f, Some("/dev/zero"))]) {
            let source = Source::open(file.map(AsRef::as_ref), None).unwrap();
            let sweep =
                Sweep { options, began: Instant::now(), sizes: &[100, 200], source, notes: vec![] };
            let rig = Rig::shared(Mlock::new(), 2, |_| Ok(Faulty(PipeLoopback::new()?, fault)));
            let report = sweep.run(rig.unwrap()).unwrap();
            for row in report.to_json()["rows"].as_array().unwrap() {
                assert_eq!(row["verified"], row["size"] == 100, "{row}");
            }
            assert!(report.to_string().contains("WRONG"));
            assert!(report.verdict().unwrap_err().to_string().contains("register-each at 200 B"));
        }
    }
}
