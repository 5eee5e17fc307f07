//! The released command and today's clients in one full arena, with kills on both sides.
//!
//! `cargo xtask test released` builds that command, and names it in `RELEASED_PINHOLD`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use pinhold::arena::WhenFull;
use pinhold::{Arena, ErrorKind};
use pinhold_testkit::{ForkedChild, Random, alone, exit_after};

use crate::arena::Folder;
use crate::support::{json, text};

const LENGTH: Duration = Duration::from_secs(5);
/// Their values are about four times what the arena holds.
const KEYS: usize = 3000;
/// The keys that nobody removes, and that must therefore stay in an arena that does not evict.
const LASTING: usize = 20;

fn released(folder: &Folder, arguments: &str) -> Command {
    let program = env::var_os("RELEASED_PINHOLD").expect("run `cargo xtask test released`");
    let mut command = Command::new(program);
    command.arg("arena").args(arguments.split_whitespace()).env("PINHOLD_DIR", folder.0.path());
    command
}

/// A value whose every byte follows from its key, its length and its first 8 bytes.
fn value_of(key: &str, seed: u64, len: usize) -> Vec<u8> {
    let mut random = Random(BuildHasherDefault::<DefaultHasher>::new().hash_one((key, seed, len)));
    // The period is prime, so that bytes which have moved by whole lines do not match.
    let mut value = Vec::from_iter((0..61).map(|_| random.bits() as u8)).repeat(len.div_ceil(61));
    value.truncate(len);
    value[..8].copy_from_slice(&seed.to_le_bytes());
    value
}

fn any_value(key: &str, random: &mut Random) -> Vec<u8> {
    let most = if random.below(50) == 0 { 3 << 20 } else { 128 << 10 };
    value_of(key, random.bits(), random.size(16, most))
}

/// Asserts that a lookup of key `number` found a whole value, or rightly none.
#[track_caller]
fn assert_found(arena: &Arena, number: usize, found: Option<&[u8]>) {
    let Some(found) = found else {
        let may_go = number >= LASTING || arena.when_full() == WhenFull::Evict;
        return assert!(may_go, "key {number} is lost");
    };
    let seed = u64::from_le_bytes(*found.first_chunk().expect("the value is cut short"));
    let is_whole = found == value_of(&number.to_string(), seed, found.len());
    assert!(is_whole, "the value of key {number} has wrong bytes");
}

fn start(work: impl FnOnce()) -> ForkedChild {
    ForkedChild::fork().unwrap_or_else(|| {
        // SAFETY: the call takes only numbers.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        exit_after(work)
    })
}

/// Works as one of today's clients, until it is killed.
fn new_client(arena: &Arena, mut random: Random) {
    let mut held = None;
    loop {
        let number = random.below(KEYS);
        let key = number.to_string();
        let outcome = match random.below(100) {
            0 => arena.reclaim(),
            1 => arena.stats().map(drop),
            2..10 if number >= LASTING => arena.remove_key(&key).map(drop),
            10..20 => arena.alloc(random.size(8, 200_000)).map(|mut block| block.fill(0xff)),
            20..60 => arena.put(&key, any_value(&key, &mut random)),
            60..70 => arena
                .get_or_put(&key, || Ok(any_value(&key, &mut random)))
                .map(|view| assert_found(arena, number, Some(&view))),
            _ => arena.get(&key).map(|view| {
                assert_found(arena, number, view.as_deref());
                // The view that was kept since the last hit must have outlasted all writers.
                let old = view.and_then(|view| held.replace((number, view)));
                old.inspect(|(number, view)| assert_found(arena, *number, Some(view)));
            }),
        };
        if let Err(error) = outcome {
            assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        }
        if random.below(8) == 0 {
            // The released command needs its share of the CPUs.
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Runs the released command again and again, and kills it in about a third of its runs.
fn old_clients(folder: &Folder, arena: &Arena, seed: u64) {
    let [input, output] = ["in", "out"].map(|name| folder.0.path().join(format!("{name}{seed}")));
    let (mut random, begun, mut kills) = (Random(seed), Instant::now(), 0);
    // How long each subcommand took when it last succeeded.
    let mut times = HashMap::new();
    // However slow the machine, this goes on until each has succeeded and some were killed.
    while begun.elapsed() < LENGTH || times.len() < 5 || kills < 20 {
        let verb =
            ["put", "put", "put", "put", "get", "get", "del", "check", "stat"][random.below(9)];
        let number = random.below(KEYS).max(if verb == "del" { LASTING } else { 0 });
        let mut command = released(folder, &format!("{verb} a"));
        command.args(["put", "get", "del"].contains(&verb).then(|| number.to_string()));
        if verb == "put" {
            fs::write(&input, any_value(&number.to_string(), &mut random)).unwrap();
            command.arg(&input);
        }
        command.stdout(File::create(&output).unwrap()).stderr(Stdio::piped());
        let (mut child, started) = (command.spawn().unwrap(), Instant::now());
        if let Some(&time) = times.get(verb).filter(|_| random.below(2) == 0) {
            thread::sleep(time / 100 * random.below(100) as u32);
            child.kill().unwrap();
        }
        let ended = child.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&ended.stderr);
        match verb {
            _ if ended.status.signal() == Some(libc::SIGKILL) => kills += 1,
            _ if ended.status.success() => {
                times.insert(verb, started.elapsed());
                if verb == "get" {
                    assert_found(arena, number, Some(&fs::read(&output).unwrap()));
                }
            }
            "get" | "del" if said.contains("has no key") => assert_found(arena, number, None),
            "put" if said.contains("no free run") => {}
            _ => panic!("the released `{verb}` failed ({}): {said}", ended.status),
        }
    }
    println!("{kills} released commands were killed");
}

/// Asserts that both releases see the same sound arena, and that all its space comes back.
fn assert_agreed(folder: &Folder, arena: &Arena, old_goes_first: bool) {
    // The first check finishes what the killed clients left half done.
    let mut checks = [folder.arena("check a"), released(folder, "check a")];
    checks.rotate_left(old_goes_first.into());
    checks.iter_mut().for_each(|check| _ = text(check));
    assert_eq!(text(&mut released(folder, "keys a")), text(&mut folder.arena("keys a")));
    for number in 0..KEYS {
        let view = arena.get(number.to_string()).unwrap();
        assert_found(arena, number, view.as_deref());
        if let Some(view) = view {
            let old = released(folder, &format!("get a {number}")).output().unwrap();
            assert!(old.status.success() && old.stdout == *view, "key {number} differs");
        }
    }
    arena.reclaim().unwrap();
    let (old, new) = (json(&mut released(folder, "stat a")), json(&mut folder.arena("stat a")));
    for field in ["keys", "hits", "misses", "evictions", "free_bytes", "keyed_bytes"] {
        assert_eq!(old[field], new[field], "{field}");
    }
    assert_eq!(arena.counters().evictions() > 0, arena.when_full() == WhenFull::Evict);
    arena.clear().unwrap();
    arena.alloc(arena.capacity()).unwrap();
    text(&mut released(folder, "check a"));
}

fn share_an_arena(when_full: &str, old_creates: bool) {
    let (folder, mut random) = (Folder::new(), Random(old_creates.into()));
    let create = format!("create a --size 16M --sub-pools-per-node 3 --when-full {when_full}");
    text(&mut if old_creates { released(&folder, &create) } else { folder.arena(&create) });
    let arena = &folder.open("a");
    for key in (0..KEYS).map(|number| number.to_string()) {
        let stored = arena.put(&key, any_value(&key, &mut random));
        assert!(stored.is_ok() || when_full == "refuse", "{stored:?}");
    }
    assert!(arena.key_count().unwrap() < KEYS, "the arena is not full");

    let mut old = [1, 2].map(|seed| start(|| old_clients(&folder, arena, seed)));
    let victim = |seed| start(move || new_client(arena, Random(seed)));
    let (mut new, begun) = ([(); 3].map(|()| victim(random.bits())), Instant::now());
    while begun.elapsed() < LENGTH {
        thread::sleep(Duration::from_millis(random.below(30) as u64));
        std::mem::replace(&mut new[random.below(3)], victim(random.bits())).kill();
        if random.below(8) == 0 {
            arena.check().unwrap();
        }
    }
    old.iter_mut().for_each(ForkedChild::join);
    new.iter_mut().for_each(ForkedChild::kill);
    assert_agreed(&folder, arena, old_creates);
}

#[test]
#[ignore = "needs the released command"]
fn both_share_an_arena_that_evicts() {
    alone(|| {
        [true, false].into_iter().for_each(|old_creates| share_an_arena("evict", old_creates))
    });
}

#[test]
#[ignore = "needs the released command"]
fn both_share_an_arena_that_refuses() {
    alone(|| {
        [true, false].into_iter().for_each(|old_creates| share_an_arena("refuse", old_creates))
    });
}
