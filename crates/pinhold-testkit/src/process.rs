//! Running part of a test in another process, and taking things away from that process.

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, mem, thread};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_int, c_long, c_ulong, sock_filter,
};

/// Runs `work`, which takes a lock that a child would otherwise inherit in its locked state.
pub fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    static FORKS: Mutex<()> = Mutex::new(());
    let _guard = FORKS.lock();
    work()
}

/// A forked child process, which is killed on drop unless it has ended.
pub struct ForkedChild {
    pid: libc::pid_t,
    reaped: bool,
}

impl ForkedChild {
    /// Forks. The parent gets the child. The child gets `None`, and must call [`exit_after`].
    pub fn fork() -> Option<Self> {
        // SAFETY: glibc keeps `malloc` usable in the child, which ends with `_exit`.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "{}", io::Error::last_os_error());
        // The child must not build a value for pid 0, whose drop would signal the process group.
        (pid != 0).then(|| Self { pid, reaped: false })
    }

    /// The child's process id.
    pub fn pid(&self) -> u32 {
        self.pid as u32
    }

    fn signal(&self, signal: c_int) {
        assert!(!self.reaped, "the child has ended");
        // SAFETY: the call takes only numbers, and the id is the child's until it is reaped.
        unsafe { libc::kill(self.pid, signal) };
    }

    /// Returns the status from `waitpid` with these options, or -1 if that call fails.
    fn wait(&mut self, options: c_int) -> c_int {
        let mut status = -1;
        // SAFETY: `status` is valid for writing.
        unsafe { libc::waitpid(self.pid, &mut status, options) };
        self.reaped = !libc::WIFSTOPPED(status);
        status
    }

    /// Stops the child, and waits until it has stopped.
    pub fn stop(&mut self) {
        self.signal(libc::SIGSTOP);
        assert!(libc::WIFSTOPPED(self.wait(libc::WUNTRACED)));
    }

    /// Lets a stopped child continue.
    pub fn resume(&mut self) {
        self.signal(libc::SIGCONT);
    }

    /// Kills the child, and asserts that it had not ended before.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(libc::SIGKILL);
        assert_eq!(self.wait(0), libc::SIGKILL, "the child had failed by itself");
    }

    /// Waits for the child to end, and asserts that it passed.
    #[track_caller]
    pub fn join(&mut self) {
        assert_eq!(self.wait(0), 0, "the child failed; --nocapture shows why");
    }
}

impl Drop for ForkedChild {
    fn drop(&mut self) {
        if !self.reaped {
            self.signal(libc::SIGKILL);
            self.wait(0);
        }
    }
}

/// Runs `work` and ends this process, a forked child, with a status that says whether it panicked.
pub fn exit_after(work: impl FnOnce()) -> ! {
    let failed = panic::catch_unwind(AssertUnwindSafe(work)).is_err();
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(failed.into()) }
}

/// Runs `test` in a forked child, and waits for it to pass.
pub fn in_child(test: impl FnOnce()) {
    let Some(mut child) = without_forks(ForkedChild::fork) else { exit_after(test) };
    child.join();
}

/// Runs `test`, the whole body of the calling test, in a new process that runs no other test.
/// Unlike a forked child, the new process inherits no lock, logger or other global state.
pub fn alone(test: impl FnOnce()) {
    const MARK: &str = "PINHOLD_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let name = thread::current().name().expect("the harness names a test's thread").to_owned();
    let mut again = Command::new("/proc/self/exe");
    again.args([&name, "--exact", "--include-ignored", "--nocapture"]).env(MARK, "1");
    let output = again.output().expect("the tests can be started again");
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains(" 1 passed"), "{}\n{said}", output.status);
    for skipped in said.lines().filter(|line| line.starts_with("SKIPPED ")) {
        writeln!(io::stderr(), "{skipped}").expect("stderr is open");
    }
}

/// Like [`alone`], but an alarm ends the process if the test deadlocks.
pub fn alone_with_alarm(test: impl FnOnce()) {
    alone(|| {
        // SAFETY: the call takes only a number.
        unsafe { libc::alarm(200) };
        test();
    });
}

/// How many descriptors this process has open, counting the one that lists them.
pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").expect("/proc is mounted").count()
}

/// Makes `uname` say Linux 2.6 on this thread.
pub fn pretend_an_old_kernel() {
    const UNAME26: c_ulong = 0x20000;
    // SAFETY: the call takes only a number.
    assert_ne!(unsafe { libc::personality(UNAME26) }, -1);
}

/// One of the sizes that the kernel lists for this process, such as `VmLck`, in bytes.
pub fn process_size(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let size = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let kib = size.and_then(|size| size.trim().strip_suffix(" kB")?.parse::<usize>().ok());
    kib.unwrap_or_else(|| panic!("no size {name} in: {status}")) << 10
}

/// Drops root and limits lockable memory to `bytes`. This process must be a child or [`alone`].
pub fn restrict_memlock(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as u64, rlim_max: bytes as u64 };
    // SAFETY: the calls touch no memory but `limit`. `setuid` fails harmlessly without root.
    unsafe {
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        libc::setuid(65534);
    }
}

/// Makes these system calls fail with `EPERM` from now on, on every thread of this process, which
/// must be a child or [`alone`].
pub fn refuse_system_calls(calls: &[c_long]) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let refuse = step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0);
    let number = mem::offset_of!(libc::seccomp_data, nr) as u32;
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, number, 0)];
    steps.extend(calls.iter().flat_map(|&call| [step(BPF_JMP | BPF_JEQ, call as u32, 1), refuse]));
    steps.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    install_filter(&mut steps);
}

/// Adds a seccomp filter to every thread of this process, which must be a child or [`alone`].
pub fn install_filter(steps: &mut [sock_filter]) {
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    let [on, unused]: [c_ulong; 2] = [1, 0];
    // SAFETY: the first call takes only numbers, and the second copies `program` and `steps`.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused), 0);
        assert_eq!(libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_calls_fail_on_every_thread() {
        alone(|| {
            thread::spawn(|| refuse_system_calls(&[libc::SYS_getpgid, libc::SYS_getsid]))
                .join()
                .unwrap();
            // SAFETY: these calls touch no memory.
            unsafe {
                assert_eq!((libc::getpgid(0), libc::getsid(0)), (-1, -1));
                assert!(libc::getpid() > 0);
            }
        });
    }

    #[test]
    fn a_failure_in_the_other_process_fails_the_test() {
        let failed = panic::catch_unwind(|| alone(|| panic!("on purpose")));
        // The new process runs these lines too. It fails here, since its payload is no `String`.
        let report = failed.unwrap_err().downcast::<String>().unwrap();
        assert!(report.contains("on purpose"));
    }
}
