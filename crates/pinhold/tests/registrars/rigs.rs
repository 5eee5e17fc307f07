//! Each kind of registrar, with the devices that take its keys.

use std::io;

use pinhold::Registrar;
use pinhold::registrar::{Any, Both, Mlock, Several, Subset, Uring, Verbs};
use pinhold_loopback::{Loopback, PipeLoopback, RingLoopback, VerbsLoopback};

use crate::own::Own;
use crate::support::open_verbs;
use crate::uring::{ring, ring_with};

pub struct Rig<R: Registrar> {
    pub registrar: R,
    pub devices: Vec<Box<dyn Loopback<Key = R::Key>>>,
    /// Whether the devices refuse what lies outside a key's region, if that is known.
    pub checks_keys: Option<bool>,
}

impl<R: Registrar> Rig<R> {
    pub fn new(registrar: R) -> Self {
        Self { registrar, devices: Vec::new(), checks_keys: Some(true) }
    }

    /// Adds a device that takes the part of each key that `pick` gives.
    pub fn with<L: Loopback + 'static>(mut self, device: L, pick: fn(&R::Key) -> &L::Key) -> Self {
        self.devices.push(Box::new(Picking(device, pick)));
        self
    }
}

struct Picking<L: Loopback, K>(L, fn(&K) -> &L::Key);

impl<L: Loopback, K> Loopback for Picking<L, K> {
    type Key = K;

    fn read_into(&mut self, start: *const u8, key: &K, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read_into(start, self.1(key), bytes)
    }

    unsafe fn write(&mut self, start: *mut u8, key: &K, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: the caller's word.
        unsafe { self.0.write(start, self.1(key), bytes) }
    }
}

pub fn ring_loopback() -> Option<RingLoopback> {
    Some(RingLoopback::on(ring()?).unwrap())
}

pub fn verbs_loopback() -> (Verbs, VerbsLoopback) {
    let verbs = open_verbs();
    let device = VerbsLoopback::new(&verbs).unwrap();
    (verbs, device)
}

pub fn mlock() -> Option<Rig<Mlock>> {
    let rig = Rig::new(Mlock::new()).with(PipeLoopback::new().unwrap(), |key| key);
    Some(Rig { checks_keys: Some(false), ..rig })
}

pub fn users_own() -> Option<Rig<Own>> {
    let own = Own::default();
    Some(Rig::new(own.clone()).with(own, |key| key))
}

pub fn one_ring() -> Option<Rig<Uring>> {
    let device = ring_loopback()?;
    Some(Rig::new(Uring::new(&device, 3..19).unwrap()).with(device, |key| key))
}

pub fn single_issuer_ring() -> Option<Rig<Uring>> {
    let ring = ring_with(|settings| _ = settings.setup_single_issuer().setup_defer_taskrun())?;
    let device = RingLoopback::on(ring).unwrap();
    Some(Rig::new(Uring::new(&device, 0..16).unwrap()).with(device, |key| key))
}

pub fn two_rings() -> Option<Rig<Uring>> {
    let (one, other) = (ring_loopback()?, ring_loopback()?);
    let rig = Rig::new(Uring::with_rings([&one, &other], 0..16).unwrap());
    Some(rig.with(one, |key| key).with(other, |key| key))
}

pub fn list_of_rings() -> Option<Rig<Several<Uring>>> {
    let (one, other) = (ring_loopback()?, ring_loopback()?);
    let members = [Uring::new(&one, 0..16).unwrap(), Uring::new(&other, 16..32).unwrap()];
    let rig = Rig::new(Several::new(members).unwrap());
    Some(rig.with(one, |keys| &keys[0]).with(other, |keys| &keys[1]))
}

pub fn own_and_ring() -> Option<Rig<Both<Own, Uring>>> {
    let (own, ring) = (Own::default(), ring_loopback()?);
    let rig = Rig::new(Both::new(own.clone(), Uring::new(&ring, 0..16).unwrap()).unwrap());
    Some(rig.with(own, |key| &key.0).with(ring, |key| &key.1))
}

pub fn any_own_and_ring() -> Option<Rig<Several<Any>>> {
    let (own, ring) = (Own::default(), ring_loopback()?);
    let members = [Any::new(own.clone()), Any::new(Uring::new(&ring, 0..16).unwrap())];
    let rig = Rig::new(Several::new(members).unwrap());
    let rig = rig.with(own, |keys| keys[0].downcast_ref().unwrap());
    Some(rig.with(ring, |keys| keys[1].downcast_ref().unwrap()))
}

pub fn two_of_three() -> Option<Rig<Subset<Own>>> {
    let [first, skipped, last] = <[Own; 3]>::default();
    let all = Several::new([first.clone(), skipped, last.clone()]).unwrap();
    let rig = Rig::new(Subset::new(all, |_| [2, 0, 2]));
    let rig = rig.with(first, |keys| keys[0].as_ref().unwrap());
    Some(rig.with(last, |keys| keys[2].as_ref().unwrap()))
}

pub fn nic() -> Option<Rig<Verbs>> {
    let (verbs, device) = verbs_loopback();
    Some(Rig::new(verbs).with(device, |key| key))
}

/// Two protection domains, whose keys are as foreign to each other as those of two cards.
pub fn list_of_nics() -> Option<Rig<Several<Verbs>>> {
    let ((first, one), (second, other)) = (verbs_loopback(), verbs_loopback());
    let rig = Rig::new(Several::new([first, second]).unwrap());
    Some(rig.with(one, |keys| &keys[0]).with(other, |keys| &keys[1]))
}

pub fn nic_and_ring() -> Option<Rig<Both<Verbs, Uring>>> {
    let ((verbs, nic), ring) = (verbs_loopback(), ring_loopback()?);
    let rig = Rig::new(Both::new(verbs, Uring::new(&ring, 0..16).unwrap()).unwrap());
    Some(rig.with(nic, |key| &key.0).with(ring, |key| &key.1))
}
