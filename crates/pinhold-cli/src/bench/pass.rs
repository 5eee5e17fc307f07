//! One timed pass: every thread sends its share of a window with one strategy.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{iter, panic, thread};

use anyhow::{Context, Result};
use pinhold::{ErrorKind, Registrar};

use super::own::OwnBuffer;
use super::rig::{Device, Rig};
use super::strategy::{Make, Message, Shape, Strategy, Wire};

pub(super) struct Workload<'a> {
    pub(super) size: usize,
    /// The same whole number of messages for each thread.
    pub(super) sent: &'a [u8],
    /// Where the messages arrive, which is as long as `sent`.
    pub(super) arrived: &'a mut [u8],
}

pub(super) struct Outcome {
    /// The time from the first thread's start to the last one's end.
    pub(super) time: Duration,
    pub(super) wrong_bytes: usize,
    /// What held the pass back, if anything did.
    pub(super) advice: Option<&'static str>,
}

const WAITED: &str = "The kernel was out of lockable memory at times, and the figures may include \
    waits for it. Raise the memlock limit (ulimit -l).";

impl Workload<'_> {
    /// Sets the strategy up afresh, so that it finds nothing pinned by another strategy. Setting
    /// up, warming up and checking are outside the time.
    pub(super) fn run<R: Registrar>(self, rig: &mut Rig<R>, make: Make<R>) -> Result<Outcome> {
        let (size, threads) = (self.size, rig.devices.len());
        let (shape, mut waited) = (Shape { size, threads: threads / rig.domains.len() }, false);
        let mut own = (0..threads).map(|_| OwnBuffer::new(size)).collect::<Result<Vec<_>>>()?;
        let strategies =
            rig.domains.iter().map(|domain| patiently(&mut waited, || make(domain, shape)));
        let strategies = strategies.collect::<Result<Vec<_>>>()?;

        let (share, absent) = (self.sent.len() / threads, AtomicUsize::new(threads));
        let shares = iter::zip(self.sent.chunks(share), self.arrived.chunks_mut(share));
        let tools = strategies.iter().cycle().zip(&mut rig.devices).zip(&mut own);
        let senders = shares.zip(tools).map(|((sent, arrived), ((strategy, device), own))| {
            Sender { strategy: &**strategy, device, own, sent, arrived, latch: StartLatch(&absent) }
        });
        let laps = run_together(senders.collect())?;

        let start = laps.iter().map(|lap| lap.start).min().expect("there is a thread");
        let end = laps.iter().map(|lap| lap.end).max().expect("there is a thread");
        let wrong_bytes = match self.sent == self.arrived {
            true => 0,
            false => iter::zip(self.sent, &*self.arrived).filter(|(a, b)| a != b).count(),
        };
        let waited = waited || laps.iter().any(|lap| lap.waited);
        let advice =
            waited.then_some(WAITED).or_else(|| strategies.iter().find_map(|s| s.advice()));
        Ok(Outcome { time: end - start, wrong_bytes, advice })
    }
}

fn run_together<R: Registrar>(senders: Vec<Sender<'_, R>>) -> Result<Vec<Lap>> {
    thread::scope(|scope| {
        let mut senders = senders.into_iter();
        let first = senders.next().expect("there is a thread");
        let others =
            senders.map(|sender| thread::Builder::new().spawn_scoped(scope, || sender.run()));
        let others =
            others.collect::<Result<Vec<_>, _>>().context("cannot start that many threads")?;
        let joined = others
            .into_iter()
            .map(|other| other.join().unwrap_or_else(|p| panic::resume_unwind(p)));
        iter::once(first.run()).chain(joined).collect()
    })
}

/// One thread's part in a pass.
struct Sender<'a, R: Registrar> {
    strategy: &'a dyn Strategy<R>,
    device: &'a mut Device<R>,
    own: &'a mut [u8],
    sent: &'a [u8],
    arrived: &'a mut [u8],
    latch: StartLatch<'a>,
}

struct Lap {
    start: Instant,
    end: Instant,
    waited: bool,
}

impl<R: Registrar> Sender<'_, R> {
    fn run(self) -> Result<Lap> {
        let Self { strategy, device, own, sent, arrived, latch } = self;
        let (size, mut waited) = (own.len(), false);
        let mut send = |content: &[u8], arrived: &mut [u8]| {
            patiently(&mut waited, || {
                strategy.send(Message::new(content), own, Wire::new(&mut **device, arrived))
            })
        };
        // Every byte starts out wrong, so one that never arrives is noticed. The warm-up sends
        // wrong bytes too, so that a buffer which still holds them is noticed as well.
        iter::zip(&mut *arrived, sent).for_each(|(arrived, sent)| *arrived = !sent);
        let wrong = arrived[..size].to_vec();
        send(&wrong, &mut arrived[..size])?;
        latch.wait_for_the_others();
        let start = Instant::now();
        iter::zip(sent.chunks(size), arrived.chunks_mut(size))
            .try_for_each(|(content, arrived)| send(content, arrived))?;
        Ok(Lap { start, end: Instant::now(), waited })
    }
}

/// One thread's share of a countdown latch, which counts the threads that are not ready yet. A
/// thread that fails or never starts drops its share, and so keeps nobody waiting.
///
/// Relaxed: the count orders no data.
struct StartLatch<'a>(&'a AtomicUsize);

impl StartLatch<'_> {
    /// Spins, since threads that slept would wake at different times.
    fn wait_for_the_others(self) {
        let absent = self.0;
        drop(self);
        while absent.load(Relaxed) > 0 {
            thread::yield_now();
        }
    }
}

impl Drop for StartLatch<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Tries again for a while when the kernel has no room. With io_uring, the user's other processes
/// draw on the same memlock limit, and go on doing so for a moment after they end.
fn patiently<T>(waited: &mut bool, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    const PAUSE: Duration = Duration::from_millis(10);
    let no_room = |error: &pinhold::Error| {
        error.kind() == ErrorKind::Exhausted && error.raw_os_error().is_some()
    };
    for _ in 0..200 {
        match work() {
            Err(error) if error.downcast_ref().is_some_and(no_room) => *waited = true,
            other => return other,
        }
        thread::sleep(PAUSE);
    }
    work()
}

#[cfg(test)]
mod tests {
    use pinhold::registrar::Mlock;
    use pinhold_loopback::PipeLoopback;

    use super::*;
    use crate::bench::strategy;

    #[test]
    fn only_register_each_registers_for_each_message() {
        for entry in strategy::all() {
            let mut rig = Rig::shared(Mlock::new(), 2, |_| PipeLoopback::new()).unwrap();
            let (sent, mut arrived) = (vec![7; 2 * 50 * 100], vec![0; 2 * 50 * 100]);
            let workload = Workload { size: 100, sent: &sent, arrived: &mut arrived };
            let outcome = workload.run(&mut rig, entry.make).unwrap();
            assert_eq!((outcome.wrong_bytes, outcome.advice), (0, None), "{}", entry.name);
            let registrations = rig.domains[0].stats().registrations();
            match entry.name {
                // The warm-up adds one registration on each thread.
                "register-each" => assert_eq!(registrations, 102),
                name => assert!((1..=2).contains(&registrations), "{name}"),
            }
        }
    }
}
