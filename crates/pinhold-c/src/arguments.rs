//! Checking what C passes in, and passing results out.

use std::ffi::{CStr, c_char, c_int};
use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::{ptr, slice};

use pinhold::Access;

use crate::ordering::Handoff;
use crate::status::{Outcome, Status};

/// A pointer to a result, which the caller need not have initialised.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[inline(always)]
pub(crate) fn required<T>(pointer: Option<T>, name: &'static str) -> Outcome<T> {
    #[cold]
    #[inline(never)]
    fn null(name: &str) -> Status {
        Status::InvalidInput.because(format_args!("`{name}` is NULL. Pass a valid pointer."))
    }
    pointer.ok_or_else(|| null(name))
}

/// Gives the caller the object that `make` makes, or else NULL.
pub(crate) fn create<T>(
    out: Out<'_, Option<Box<T>>>,
    name: &'static str,
    make: impl FnOnce() -> Outcome<T>,
) -> Outcome {
    let out = required(out, name)?.write(None);
    crate::logging::start();
    Handoff::Regions.release();
    *out = Some(Box::new(make()?));
    Ok(())
}

/// Gives the caller the number or the pointer that `find` finds, or else 0.
pub(crate) fn answer<T: Copy>(
    out: Out<'_, T>,
    name: &'static str,
    find: impl FnOnce() -> Outcome<T>,
) -> Outcome {
    let out = required(out, name)?;
    *out = MaybeUninit::zeroed();
    out.write(find()?);
    Ok(())
}

/// The flags, in the order of their bits in the header.
const ACCESS_FLAGS: [Access; 5] = [
    Access::LOCAL_WRITE,
    Access::REMOTE_READ,
    Access::REMOTE_WRITE,
    Access::REMOTE_ATOMIC,
    Access::RELAXED_ORDERING,
];

/// Every set of flags, by its bits.
pub(crate) const ACCESSES: [Access; 1 << ACCESS_FLAGS.len()] = {
    let (mut all, mut bits) = ([Access::LOCAL_READ; 1 << ACCESS_FLAGS.len()], 1usize);
    while bits < all.len() {
        all[bits] = all[bits & (bits - 1)].union(ACCESS_FLAGS[bits.trailing_zeros() as usize]);
        bits += 1;
    }
    all
};

#[inline(always)]
pub(crate) fn access(bits: u32) -> Outcome<Access> {
    ACCESSES.get(bits as usize).copied().ok_or_else(|| unknown_flags(bits.into(), "access"))
}

pub(crate) fn access_bits(access: Access) -> u32 {
    (0..).zip(ACCESS_FLAGS).map(|(bit, flag)| u32::from(access.contains(flag)) << bit).sum()
}

/// A limit from the caller, for whom 0 means that there is none.
pub(crate) fn or_unlimited(limit: usize) -> usize {
    if limit == 0 { usize::MAX } else { limit }
}

/// Splits out the lowest `N` bits, and refuses higher ones, which this release does not know.
pub(crate) fn flags<const N: usize>(bits: u64, name: &'static str) -> Outcome<[bool; N]> {
    match bits >> N {
        0 => Ok(std::array::from_fn(|bit| bits >> bit & 1 != 0)),
        _ => Err(unknown_flags(bits, name)),
    }
}

#[cold]
#[inline(never)]
fn unknown_flags(bits: u64, name: &str) -> Status {
    Status::InvalidInput.because(format_args!(
        "`{name}` is {bits:#x}, which has flags that this release does not know. Use the header's."
    ))
}

/// # Safety
///
/// `start` is NULL, or points to `len` values that do not change during the call.
#[inline]
pub(crate) unsafe fn array<'a, T>(
    start: *const T,
    len: usize,
    name: &'static str,
) -> Outcome<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    if len > isize::MAX as usize / size_of::<T>() {
        let message = format!("`{name}` cannot be {len} long. Check the length.");
        return Err(Status::InvalidInput.because(message));
    }
    required((!start.is_null()).then_some(()), name)?;
    // SAFETY: the caller guarantees `len` values at `start`, which is not NULL.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// The caller's array of results, zeroed.
///
/// # Safety
///
/// `start` is NULL, or points to room for `len` values that nothing else uses during the call.
pub(crate) unsafe fn results<'a, T>(
    start: *mut MaybeUninit<T>,
    len: usize,
    name: &'static str,
) -> Outcome<&'a mut [MaybeUninit<T>]> {
    // SAFETY: the caller guarantees the room, and `array` refuses NULL unless `len` is 0.
    unsafe {
        if array(start, len, name)?.is_empty() {
            return Ok(&mut []);
        }
        start.write_bytes(0, len);
        Ok(slice::from_raw_parts_mut(start, len))
    }
}

/// # Safety
///
/// `text` is NULL or a C string that does not change during the call.
pub(crate) unsafe fn string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller guarantees that a pointer other than NULL is a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// The name of a pool or a cache.
///
/// # Safety
///
/// As for [`string`].
pub(crate) unsafe fn name<'a>(text: *const c_char) -> Outcome<Option<&'a str>> {
    let message = "`options->name` is not UTF-8. Give it in that encoding.";
    // SAFETY: the caller keeps the same contract.
    let name = unsafe { string(text) }.map(CStr::to_str).transpose();
    name.map_err(|_| Status::InvalidInput.because(message))
}

/// A descriptor that the caller keeps open during the call.
pub(crate) fn descriptor(fd: &c_int) -> Outcome<BorrowedFd<'_>> {
    // SAFETY: the call changes nothing.
    if unsafe { libc::fcntl(*fd, libc::F_GETFD) } == -1 {
        let message = format!("{fd} is not an open descriptor. Check what made it.");
        return Err(Status::InvalidInput.because(message));
    }
    // SAFETY: the descriptor is open, and so is not -1.
    Ok(unsafe { BorrowedFd::borrow_raw(*fd) })
}

/// A struct that begins with its size, so that caller and library may be of different releases.
///
/// # Safety
///
/// The struct is `repr(C)`, begins with a `usize`, has no padding, and is valid when zeroed.
pub(crate) unsafe trait Growing: Sized {}

/// No struct will grow this large, so a larger size means that `struct_size` was never set.
const LARGEST: usize = 4096;

/// # Safety
///
/// `given` points to at least a `usize`.
unsafe fn stated_size<T>(given: *const T, name: &str) -> Outcome<usize> {
    // SAFETY: the caller guarantees a `usize` at `given`.
    match unsafe { given.cast::<usize>().read() } {
        size @ 16..=LARGEST if size % 8 == 0 => Ok(size),
        size => Err(Status::InvalidInput.because(format_args!(
            "`{name}->struct_size` is {size}. Zero the struct, and set that field to its sizeof, \
             not a pointer's."
        ))),
    }
}

/// Copies the caller's options. Fields that its struct lacks are zero, as all are for NULL.
///
/// # Safety
///
/// `given` is NULL, or points to as many bytes as it says, which are valid for their fields.
pub(crate) unsafe fn read_options<T: Growing>(given: *const T, name: &str) -> Outcome<T> {
    // SAFETY: `Growing` allows zeroes, and the caller guarantees the stated size. Only the bytes
    // that both structs have are copied.
    unsafe {
        let mut options: T = mem::zeroed();
        if !given.is_null() {
            let bytes = slice::from_raw_parts(given.cast::<u8>(), stated_size(given, name)?);
            let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
            if newer.iter().any(|&byte| byte != 0) {
                return Err(Status::Unsupported.because(format_args!(
                    "`{name}` sets a field that this release does not know. Use a newer libpinhold."
                )));
            }
            ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut options).cast(), known.len());
        }
        Ok(options)
    }
}

/// Fills a struct of statistics as far as it goes. Fields of a later release become 0.
///
/// # Safety
///
/// `stats` is NULL, or points to as many bytes as it says.
pub(crate) unsafe fn write_stats(stats: *mut usize, fields: &[u64]) -> Outcome {
    required((!stats.is_null()).then_some(()), "stats")?;
    // SAFETY: the caller guarantees the stated size. Every field has 8 bytes, as the size does.
    unsafe {
        for index in 1..stated_size(stats, "stats")? / 8 {
            stats.add(index).cast::<u64>().write(fields.get(index - 1).copied().unwrap_or(0));
        }
    }
    Ok(())
}
