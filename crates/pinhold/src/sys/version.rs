//! The kernel's version, for behaviour that cannot be tried out.

use std::ffi::CStr;
use std::mem;

/// Whether this is Linux `major.minor` or later. An unreadable version counts as old.
pub(crate) fn is_at_least(major: u32, minor: u32) -> bool {
    // SAFETY: zeroes are a `utsname`, and the call fills it with strings that end in NUL.
    unsafe {
        let mut name: libc::utsname = mem::zeroed();
        libc::uname(&mut name);
        parse(&CStr::from_ptr(name.release.as_ptr()).to_string_lossy()) >= (major, minor)
    }
}

fn parse(release: &str) -> (u32, u32) {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse().ok());
    numbers.next().zip(numbers.next()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_release_is_read_whatever_follows_its_numbers() {
        let releases = ["5.15.0-91-generic", "6.4-rc1", "6.12+deb13", "10.0", "unknown", ""];
        assert_eq!(releases.map(super::parse), [(5, 15), (6, 4), (6, 12), (10, 0), (0, 0), (0, 0)]);
    }
}
