use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::{io, thread};

use pinhold::registrar::{Any, Both, Limits, Mlock, Several, Subset};
use pinhold::{Access, Domain, ErrorKind, Registrar};

use crate::own::Own;
use crate::support::{Memory, assert_says, page, pages};

#[derive(Clone, Copy, Default)]
enum Outcome {
    #[default]
    Works,
    Fails,
    Panics,
}
use Outcome::{Fails, Panics, Works};

impl Outcome {
    fn happen(self) -> io::Result<()> {
        match self {
            Works => Ok(()),
            Fails => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
            Panics => panic!("as the test asked"),
        }
    }
}

#[derive(Clone, Default)]
struct Member {
    table: Own,
    register: Outcome,
    deregister: Outcome,
    limits: Limits,
}

impl Registrar for Member {
    type Key = u64;

    unsafe fn register(&self, start: NonNull<u8>, len: usize, access: Access) -> io::Result<u64> {
        self.register.happen()?;
        // SAFETY: the caller's word.
        unsafe { self.table.register(start, len, access) }
    }

    unsafe fn deregister(&self, start: NonNull<u8>, len: usize, key: u64) -> io::Result<()> {
        self.deregister.happen()?;
        // SAFETY: the caller's word.
        unsafe { self.table.deregister(start, len, key) }
    }

    fn limits(&self) -> Limits {
        self.limits
    }
}

/// Registers a region and ends it, with three members that behave as given, as a list and as
/// nested pairs. Asserts the words of the failure, and the regions that each member is left with.
#[track_caller]
fn check(outcomes: [(Outcome, Outcome); 3], words: &str, left: [usize; 3]) {
    fn cycle(registrar: impl Registrar) -> String {
        let cycle = || Memory::new(1).register(&registrar, 0..1, Access::LOCAL_READ)?.try_end();
        panic::catch_unwind(AssertUnwindSafe(cycle))
            .map_or("unwound".into(), |result| format!("{:?}", result.unwrap_err()))
    }
    for as_list in [true, false] {
        let members = outcomes.map(|(register, deregister)| Member {
            register,
            deregister,
            ..<_>::default()
        });
        let [a, b, c] = members.clone();
        let failure = match as_list {
            true => cycle(Several::new([a, b, c]).unwrap()),
            false => cycle(Both::new(Both::new(a, b).unwrap(), c).unwrap()),
        };
        assert_says(&failure, words);
        assert_eq!(members.map(|member| member.table.regions()), left);
    }
}

#[test]
fn a_failed_registration_is_rolled_back() {
    for position in 0..3 {
        for (outcome, words) in [(Fails, "OutOfMemory"), (Panics, "unwound")] {
            let mut outcomes = [(Works, Works); 3];
            outcomes[position].0 = outcome;
            check(outcomes, words, [0; 3]);
        }
    }
}

#[test]
fn a_failed_rollback_is_reported() {
    for (first, undo) in [(Fails, Fails), (Fails, Panics), (Panics, Fails), (Panics, Panics)] {
        check([(Works, Works), (Works, undo), (first, Works)], "LeftRegistered", [0, 1, 0]);
    }
}

#[test]
fn one_failed_deregistration_does_not_stop_the_others() {
    for (outcome, words) in [(Fails, "OutOfMemory"), (Panics, "unwound")] {
        check([(Works, Works), (Works, outcome), (Works, Works)], words, [0, 1, 0]);
    }
}

#[test]
fn the_tightest_limits_apply() {
    let member = |limits| Member { limits, ..<_>::default() };
    let free = Limits::default().without_memlock();
    let short = free.with_max_region_len(1 << 20).without_overlap();
    let few = Limits::default().with_max_regions(4).on_this_thread_only();
    let joint = few.with_max_region_len(1 << 20).without_overlap();
    assert_eq!(Both::new(member(short), member(few)).unwrap().limits(), joint);
    assert_eq!(Several::new([few, short, few].map(member)).unwrap().limits(), joint);
    assert_eq!(Several::new([free, free].map(member)).unwrap().limits(), free);

    let elsewhere = thread::spawn(|| Limits::default().on_this_thread_only()).join().unwrap();
    let error = Both::new(member(few), member(elsewhere)).err().unwrap();
    assert_says(&error, "different threads");
    assert_eq!(Several::<Member>::new([]).err().unwrap().kind(), ErrorKind::InvalidInput);
}

#[test]
fn each_region_has_its_own_subset_and_is_charged_for_that() {
    let (members, memory) = (<[Own; 3]>::default(), Memory::new(4));
    let first = memory.at(0).addr().get();
    let choices = [&[1][..], &[0, 2], &[], &[1, 3]];
    let choose = move |it: std::ops::Range<usize>| {
        choices.get(it.start.wrapping_sub(first) / page()).unwrap_or(&choices[0]).to_vec()
    };
    let subset = Subset::new(Several::new(members.clone()).unwrap(), choose);
    let domain = Domain::builder(subset).budget(1 << 20).build().unwrap();
    // SAFETY: the memory stays mapped, and nothing refers to it.
    let register = |number| unsafe {
        domain.register_raw(memory.at(pages(number..number).start), page(), Access::LOCAL_READ)
    };
    let regions = [0, 1].map(|number| register(number).unwrap());
    let used =
        |at: usize| Vec::from_iter(regions[at].regions()[0].key().iter().map(Option::is_some));
    assert_eq!([used(0), used(1)], [[false, true, false], [true, false, true]]);
    assert_says(&register(2).unwrap_err(), "[] were chosen. Choose some of 0..3");
    assert_says(&register(3).unwrap_err(), "[1, 3] were chosen");
    assert_eq!(members.each_ref().map(Own::regions), [1; 3]);
    assert_eq!(domain.stats().pinned_bytes(), 3 * page());
    drop(regions);
    assert_eq!(members.each_ref().map(Own::regions), [0; 3]);
}

#[test]
fn any_registrar_keeps_its_terms_and_gives_up_its_type_on_request() {
    let limits = Limits::default().with_max_regions(3).on_this_thread_only();
    let pair = Both::new(Member { limits, ..<_>::default() }, Mlock::new()).unwrap();
    let (name, any) = (pair.name().to_owned(), Any::new(pair));
    assert_eq!((any.name(), any.limits(), any.cost(page(), 1)), (&*name, limits, 2 * page()));
    assert!(any.downcast_ref::<Mlock>().is_none());
    let region = Memory::new(1).pin(&any, 0..1);
    assert!(region.key.downcast_ref::<u64>().is_none());
    assert_eq!(any.downcast_ref::<Both<Member, Mlock>>().unwrap().first().table.regions(), 1);
    region.end();
}
