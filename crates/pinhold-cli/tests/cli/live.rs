//! The live view of `top`, on a terminal and in a pipe.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};
use std::{mem, ptr};

use pinhold_testkit::{alone_with_alarm, assert_says};

use crate::arena::Folder;

const ENTERED: &str = "\x1b[?1049h";
const LEFT: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

/// `top` on a pseudo-terminal.
struct Terminal {
    keyboard: File,
    inner: File,
    top: Child,
}

impl Terminal {
    fn new(folder: &Folder) -> Self {
        let (mut outer, mut inner) = (0, 0);
        // SAFETY: the call writes two new descriptors, which nothing else owns.
        let (keyboard, inner) = unsafe {
            assert_eq!(
                libc::openpty(&mut outer, &mut inner, ptr::null_mut(), ptr::null(), ptr::null()),
                0
            );
            (File::from_raw_fd(outer).try_clone().unwrap(), File::from_raw_fd(inner))
        };
        // The interval is so long that only a key or a signal makes anything happen.
        let mut top = folder.pinhold("top --interval 1000");
        top.env("TERM", "xterm")
            .stdin(inner.try_clone().unwrap())
            .stdout(inner.try_clone().unwrap());
        // SAFETY: a forked child may make these calls.
        unsafe {
            top.pre_exec(|| {
                // The tests may have been started with these ignored.
                for signal in [libc::SIGINT, libc::SIGHUP, libc::SIGTSTP] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        let mut terminal = Self { keyboard, inner, top: top.spawn().unwrap() };
        terminal.read_until(ENTERED);
        terminal
    }

    fn read_until(&mut self, end: &str) -> String {
        let (mut bytes, mut byte) = (Vec::new(), [0]);
        while !bytes.ends_with(end.as_bytes()) {
            self.keyboard.read_exact(&mut byte).unwrap();
            bytes.extend(byte);
        }
        String::from_utf8(bytes).unwrap()
    }

    fn frame(&mut self) -> Vec<String> {
        let frame = self.read_until("\x1b[J").replace("\x1b[J", "");
        frame.split("\x1b[2K").skip(1).map(|line| line.trim_end().into()).collect()
    }

    fn echoes(&self) -> bool {
        // SAFETY: zeroes are settings, and the call writes nothing else.
        unsafe {
            let mut settings: libc::termios = mem::zeroed();
            assert_eq!(libc::tcgetattr(self.inner.as_raw_fd(), &mut settings), 0);
            settings.c_lflag & (libc::ECHO | libc::ICANON) == libc::ECHO | libc::ICANON
        }
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: the call takes only numbers, and the child has not been waited for.
        unsafe { libc::kill(self.top.id() as libc::pid_t, signal) };
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = (self.top.kill(), self.top.wait());
    }
}

#[test]
fn every_way_out_gives_the_terminal_back() {
    alone_with_alarm(|| {
        let folder = Folder::new();
        let signals = [libc::SIGTERM, libc::SIGHUP].map(|signal| ("", Some(signal)));
        for (key, signal) in [("xq", None), ("\x03", Some(libc::SIGINT))].into_iter().chain(signals)
        {
            let mut terminal = Terminal::new(&folder);
            assert_says(&terminal.frame().join("\n"), "PINHOLD_METRICS=1");
            assert!(!terminal.echoes());
            match signal.filter(|_| key.is_empty()) {
                Some(signal) => terminal.signal(signal),
                None => terminal.keyboard.write_all(key.as_bytes()).unwrap(),
            }
            terminal.read_until(LEFT);
            let status = terminal.top.wait().unwrap();
            assert_eq!((status.signal(), status.success()), (signal, signal.is_none()));
            assert!(terminal.echoes());
        }
        // After a stop, it takes the terminal again.
        let mut terminal = Terminal::new(&folder);
        for _ in 0..2 {
            terminal.frame();
            terminal.signal(libc::SIGTSTP);
            terminal.read_until(LEFT);
            // The kernel drops the stop itself, since no shell could continue this process group.
            terminal.read_until(ENTERED);
            assert!(!terminal.echoes());
        }
    });
}

#[test]
fn a_new_size_is_drawn_at_once_and_no_arena_is_kept() {
    alone_with_alarm(|| {
        let folder = Folder::new();
        let _arena = folder.builder(&"long".repeat(20)).create().unwrap();
        let mut terminal = Terminal::new(&folder);
        let frame = terminal.frame();
        assert!(frame[2].ends_with("CLIENTS") && frame[2].chars().count() == 80, "{frame:#?}");
        let size = libc::winsize { ws_row: 9, ws_col: 30, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the call only reads the size.
        unsafe { libc::ioctl(terminal.inner.as_raw_fd(), libc::TIOCSWINSZ, &size) };
        assert_eq!(terminal.frame()[3], "longlonglonglong…  0.0%  2 MiB");

        let process = format!("/proc/{}", terminal.top.id());
        let files = fs::read_dir(format!("{process}/fd")).unwrap();
        let files = Vec::from_iter(files.map(|it| fs::read_link(it.unwrap().path()).unwrap()));
        let kept = format!("{files:?}{}", fs::read_to_string(format!("{process}/maps")).unwrap());
        assert!(!kept.contains("pinhold.long"), "{kept}");
    });
}

#[test]
fn a_pipe_gets_rates_until_its_reader_leaves() {
    alone_with_alarm(|| {
        let folder = Folder::new();
        let arena = folder.builder("a").create().unwrap();
        assert!(arena.get("key").unwrap().is_none());
        arena.put("key", "value").unwrap();
        let mut top = folder.pinhold("top --interval 0.1").stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(top.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut rows =
            lines.inspect(|line| assert!(!line.contains('\x1b'))).filter(|it| it.contains("2 MiB"));
        assert_says(&rows.next().unwrap(), " 0.0% ");
        let has_only_hits =
            |row: String| arena.get("key").is_ok() && row.contains("100.0%") && row.contains("/s");
        assert!(rows.any(has_only_hits));
        drop(rows);
        assert!(top.wait().unwrap().success());

        // It does not wait for its next frame to notice.
        let mut top = folder.pinhold("top --interval 1000").stdout(Stdio::piped()).spawn().unwrap();
        top.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        assert!(top.wait().unwrap().success());
    });
}
