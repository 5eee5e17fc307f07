//! Closed streams, terminals, and control characters in what the command repeats.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;

use pinhold_testkit::assert_says;

use crate::arena::Folder;
use crate::support::{assert_fails, pinhold, text};

fn closing(mut command: Command, fd: libc::c_int) -> Command {
    // SAFETY: the closure only makes a system call, which a forked child may do.
    unsafe {
        command.pre_exec(move || {
            libc::close(fd);
            Ok(())
        })
    };
    command
}

#[test]
fn a_closed_input_is_not_an_empty_one() {
    let folder = Folder::new();
    text(&mut folder.arena("create a --size 1M"));
    folder.open("a").put("key", "value").unwrap();
    for command in [folder.arena("put a key"), folder.arena("put a key -"), pinhold("bench -")] {
        assert_fails(&mut closing(command, 0), 1, "the standard input is closed");
    }
    assert_fails(&mut closing(folder.arena("put a key /dev/stdin"), 0), 1, "cannot read");
    let write_only = File::create(folder.0.path().join("file")).unwrap();
    assert_fails(folder.arena("put a key").stdin(write_only), 1, "the standard input is closed");
    assert_eq!(text(&mut closing(folder.arena("get a key"), 0)), "value");
}

#[test]
fn data_for_a_closed_output_is_a_failure() {
    let folder = Folder::new();
    // These have no data to lose.
    for arguments in ["create a --size 1M", "put a key", "check a"] {
        text(&mut closing(folder.arena(arguments), 1));
    }
    let in_arena = ["get a key", "keys a", "stat a", "stat a --json", "ls", "ls --json"];
    let others = ["--help", "--version", "doctor", "doctor --json", "bench"].map(pinhold);
    for command in in_arena.map(|it| folder.arena(it)).into_iter().chain(others) {
        assert_fails(&mut closing(command, 1), 1, "the standard output is closed");
    }
    let read_only = File::open("/dev/null").unwrap();
    assert_fails(folder.arena("get a key").stdout(read_only), 1, "the standard output is closed");
    assert_eq!(closing(folder.arena("get a absent"), 2).status().unwrap().code(), Some(1));
}

#[test]
fn no_control_character_is_repeated() {
    const TEXT: &str = "x\r\n\x07\x1b[2J\x7f\u{9b}y";
    let folder = Folder::new();
    text(&mut folder.arena("create a --size 1M"));
    for line in [
        "@",
        "--@",
        "help @",
        "doctor @",
        "doctor --json=@",
        "bench @",
        "bench --@",
        "bench --sizes 1K,@",
        "bench --strategies @",
        "bench --registrar @",
        "bench --threads @",
        "bench --time-limit @",
        "arena @",
        "arena stat @",
        "arena stat --@",
        "arena create @ --size 1M",
        "arena create b --size @",
        "arena create b --size 1M --nodes @",
        "arena get a @",
        "arena put a key @",
    ] {
        let mut command = pinhold("");
        command.args(line.split(' ').map(|word| word.replace('@', TEXT)));
        // With colours, the parser of the arguments strips nothing.
        command.env("PINHOLD_DIR", folder.0.path()).env("CLICOLOR_FORCE", "1");
        let said = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert_says(&said, r"x\r\n\u{7}\u{1b}[2J\u{7f}\u{9b}y");
        assert!(!said.contains(['\r', '\x07', '\x7f', '\u{9b}']), "{line}: {said:?}");
    }
    let unknown = format!("PINHOLD_{TEXT}");
    let names = ["PINHOLD_DIR", "PINHOLD_BUDGET", &unknown, "UCX_MEM_MMAP_HOOK_MODE"];
    for arguments in ["doctor", "arena ls", "arena create b --size 1M", "bench --device @"] {
        let mut command = pinhold("");
        command.args(arguments.split(' ').map(|word| word.replace('@', TEXT)));
        let output = command.envs(names.map(|name| (name, TEXT))).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!said.contains(|it: char| it.is_control() && it != '\n'), "{said:?}");
    }
}

#[test]
fn creating_shows_progress_only_on_a_terminal() {
    let folder = Folder::new();
    let piped = folder.arena("create a --size 32M").output().unwrap();
    assert!(piped.status.success() && !piped.stderr.contains(&b'%'));
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: the call fills in two new descriptors, and takes null for the rest.
    let [mut screen, terminal] = unsafe {
        let status =
            libc::openpty(&mut screen, &mut terminal, ptr::null_mut(), ptr::null(), ptr::null());
        assert_eq!(status, 0);
        [screen, terminal].map(|fd| File::from_raw_fd(fd))
    };
    let mut create = folder.arena("create b --size 32M");
    assert_says(&text(create.env("TERM", "xterm").stderr(terminal)), "Created b");
    let mut shown = [0; 4096];
    let len = screen.read(&mut shown).unwrap();
    assert_says(&String::from_utf8_lossy(&shown[..len]), "% of 32");
}
