//! Which registrars really move bytes on this machine.

use anyhow::{Result, bail, ensure};
use pinhold::Registrar;

use super::options::Choice;
use super::pass::Workload;
use super::rig::{self, Rig};
use super::strategy;

/// Registers a few bytes, and checks that the device sees them.
fn run<R: Registrar>(mut rig: Rig<R>) -> Result<()> {
    let (bytes, mut arrived) = (*b"pinhold", [0; 7]);
    let workload = Workload { size: bytes.len(), sent: &bytes, arrived: &mut arrived };
    let outcome = workload.run(&mut rig, strategy::all()[0].make)?;
    ensure!(outcome.wrong_bytes == 0, "the device saw other bytes than were registered");
    Ok(())
}

pub(crate) fn io_uring() -> Result<()> {
    run(rig::io_uring(1)?)
}

pub(crate) fn verbs(name: Option<&str>) -> Result<()> {
    run(rig::verbs(name, 1, 64)?)
}

/// The name of the registrar that `bench` uses unless it is told otherwise.
pub(crate) fn default_registrar() -> Option<&'static str> {
    best_registrar(&mut Vec::new()).ok().map(Choice::name)
}

/// The first registrar that really moves bytes here. A note says why it is not io_uring.
pub(super) fn best_registrar(notes: &mut Vec<String>) -> Result<Choice> {
    let Err(no_ring) = io_uring() else { return Ok(Choice::IoUring) };
    let choice = match verbs(None) {
        Ok(()) => Choice::Verbs,
        Err(_) => match rig::mlock(1).and_then(run) {
            Ok(()) => Choice::Mlock,
            Err(error) => {
                bail!("no registrar works here; `pinhold doctor` says why. With mlock: {error:#}")
            }
        },
    };
    notes.push(format!("Fell back to {}: {no_ring:#}", choice.name()));
    Ok(choice)
}
