//! Where the live view goes: a terminal that it takes over and gives back, or a stream.

use std::ffi::c_int;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr};
use std::time::Instant;
use std::{env, mem, ptr};

use console::Term;
use libc::{STDIN_FILENO, STDOUT_FILENO, termios};

/// These switch to the alternate screen, hide the cursor and turn wrapping off, and undo all that.
/// Without wrapping, a terminal that takes a character for wider than we do only cuts its line.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";

/// The signals that end or stop the process, and the one that reports a new size. `SIGBUS` comes if
/// an arena's file is truncated while it is read.
const SIGNALS: [c_int; 7] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGBUS,
    libc::SIGTSTP,
    libc::SIGWINCH,
];

/// The keyboard's settings as they were found, or null if the input is no terminal. They are never
/// freed, because a handler may be reading them. Release and Acquire publish them.
static KEYBOARD: AtomicPtr<termios> = AtomicPtr::new(ptr::null_mut());

/// An eventfd with which a handler asks for a new frame, or -1. It is never closed, for the same reason.
static REDRAW: AtomicI32 = AtomicI32::new(-1);

pub(super) enum Event {
    Due,
    Redraw,
    Quit,
}

pub(super) struct Screen {
    /// On a terminal, the actions that the signals had before.
    replaced: Option<Vec<(c_int, libc::sigaction)>>,
    has_keys: bool,
}

/// The columns and the rows of the output. A stream has no limit.
pub(super) fn size() -> (usize, usize) {
    match io::stdout().is_terminal().then(|| Term::stdout().size()) {
        Some((rows, columns)) => (columns.into(), rows.into()),
        None => (usize::MAX, usize::MAX),
    }
}

/// Takes the terminal or gives it back. A signal handler may call this.
fn switch(is_ours: bool) {
    let codes = if is_ours { ENTER } else { LEAVE };
    // SAFETY: the settings are never freed, and the calls only read what they are given.
    unsafe {
        if let Some(mut settings) = KEYBOARD.load(Acquire).as_ref().copied() {
            if is_ours {
                settings.c_lflag &= !(libc::ICANON | libc::ECHO);
                (settings.c_cc[libc::VMIN], settings.c_cc[libc::VTIME]) = (1, 0);
            }
            libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, &settings);
        }
        libc::write(STDOUT_FILENO, codes.as_ptr().cast(), codes.len());
    }
}

fn handle(signal: c_int) {
    // SAFETY: zeroes are an action, and `on_signal` makes only calls that a handler may make.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
        action.sa_flags = libc::SA_NODEFER | libc::SA_RESTART;
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

/// Gives the terminal back, and lets the signal have its usual effect, so that a shell sees it.
extern "C" fn on_signal(signal: c_int) {
    // SAFETY: a handler may make these calls, and each thread has its own `errno`.
    unsafe {
        let errno = *libc::__errno_location();
        if signal != libc::SIGWINCH {
            switch(false);
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            // The first process of a container is spared the usual effect.
            if signal != libc::SIGTSTP {
                libc::_exit(128 + signal);
            }
            // The process was only stopped, and has been continued.
            handle(signal);
            switch(true);
        }
        libc::eventfd_write(REDRAW.load(Acquire), 1);
        *libc::__errno_location() = errno;
    }
}

impl Screen {
    pub(super) fn open() -> Self {
        if !io::stdout().is_terminal() || env::var_os("TERM").is_some_and(|it| it == "dumb") {
            return Self { replaced: None, has_keys: false };
        }
        // SAFETY: zeroes are settings and actions, and the calls write nothing else.
        unsafe {
            let mut settings: termios = mem::zeroed();
            let has_keys = libc::tcgetattr(STDIN_FILENO, &mut settings) == 0;
            let saved = if has_keys { Box::into_raw(Box::new(settings)) } else { ptr::null_mut() };
            KEYBOARD.store(saved, Release);
            if REDRAW.load(Acquire) < 0 {
                REDRAW.store(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK), Release);
            }
            let replace = |signal| {
                let mut old: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut old);
                // What `nohup` or a shell has had ignored stays so.
                (old.sa_sigaction != libc::SIG_IGN).then(|| handle(signal)).map(|()| (signal, old))
            };
            let replaced = Some(SIGNALS.into_iter().filter_map(replace).collect());
            switch(true);
            Self { replaced, has_keys }
        }
    }

    /// What the title says about leaving.
    pub(super) fn hint(&self) -> &'static str {
        if self.has_keys { "; q quits" } else { "" }
    }

    /// Shows the lines that `frame` makes for the present size.
    pub(super) fn show(&self, frame: impl Fn((usize, usize)) -> Vec<String>) -> io::Result<()> {
        let (width, height) = size();
        let text = if self.replaced.is_some() {
            let lines = frame((width, height));
            // A line break after the last row would scroll the screen.
            let rest = if lines.len() < height { format!("\r\n{CLEAR_BELOW}") } else { "".into() };
            format!("{HOME}{CLEAR_LINE}{}{rest}", lines.join(&format!("\r\n{CLEAR_LINE}")))
        } else {
            frame((width, usize::MAX)).join("\n") + "\n\n"
        };
        let mut output = io::stdout().lock();
        output.write_all(text.as_bytes()).and_then(|()| output.flush())
    }

    /// Returns early for a signal, for the key that quits, and when the output's reader has left.
    pub(super) fn wait_until(&self, due: Instant) -> Event {
        let watch = |fd, events| libc::pollfd { fd, events, revents: 0 };
        let keyboard = if self.has_keys { STDIN_FILENO } else { -1 };
        let redraw = REDRAW.load(Acquire);
        let mut watched =
            [watch(STDOUT_FILENO, 0), watch(keyboard, libc::POLLIN), watch(redraw, libc::POLLIN)];
        loop {
            let left = due.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
            // SAFETY: the array is as long as the call is told.
            match unsafe { libc::poll(watched.as_mut_ptr(), 3, left as c_int) } {
                1.. if watched[0].revents != 0 => return Event::Quit,
                1.. if watched[2].revents != 0 => {
                    // SAFETY: the call writes only the count.
                    unsafe { libc::eventfd_read(redraw, &mut 0) };
                    return Event::Redraw;
                }
                1.. => {}
                -1 if left > 0 => continue,
                _ => return Event::Due,
            }
            let mut keys = [0u8; 64];
            // SAFETY: the buffer is as long as the call is told.
            let len = unsafe { libc::read(STDIN_FILENO, keys.as_mut_ptr().cast(), keys.len()) };
            // 4 is Ctrl-D.
            if len <= 0 || keys.iter().any(|key| matches!(key, b'q' | b'Q' | 4)) {
                return Event::Quit;
            }
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        if let Some(replaced) = &self.replaced {
            switch(false);
            for (signal, action) in replaced {
                // SAFETY: it is the action that the signal had before.
                unsafe { libc::sigaction(*signal, action, ptr::null_mut()) };
            }
        }
    }
}
