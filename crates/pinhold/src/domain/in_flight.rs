//! Keeping memory from reuse while a device has it, whatever becomes of its owner.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::runtime::callback::say;

/// What the owner and the token share. A token knows only the first field.
#[repr(C)]
struct Loan<T> {
    /// Gives up the token's count.
    release: DropCount,
    value: T,
}

type DropCount = unsafe fn(NonNull<()>);

/// The token of one I/O. It keeps a buffer or a hold from reuse until [`InFlight::complete`], even
/// if the owner has timed out or was dropped. It goes to whoever will see the completion.
///
/// A token that is merely dropped logs a warning and keeps its memory for good, since the device
/// may still be using it.
///
/// ```
/// use pinhold::{Domain, InFlight, Pool, registrar::Mlock};
///
/// # let domain = Domain::builder(Mlock::new()).build()?;
/// let pool = Pool::builder(&domain).build()?;
/// let (lent, token) = pool.get(4096)?.in_flight();
/// let user_data = token.into_raw(); // Or the `wr_id` of a work request.
/// drop(lent); // The owner gives up.
/// assert_eq!(pool.stats().class_for(4096).used(), 1);
///
/// // SAFETY: the number is a token's, and comes back once, in the last completion of its I/O.
/// unsafe { InFlight::from_raw(user_data) }.unwrap().complete();
/// assert_eq!(pool.stats().class_for(4096).used(), 0);
/// # Ok::<(), pinhold::Error>(())
/// ```
#[must_use = "the memory is kept until the token is completed"]
pub struct InFlight(NonNull<()>);

// SAFETY: it stands for an `Arc` of a value that is `Send` and `Sync`.
unsafe impl Send for InFlight {}
// SAFETY: a shared reference does nothing.
unsafe impl Sync for InFlight {}

/// The owner's side of an [`InFlight`]. It gives no access to the value, which the device may be
/// writing. If it is dropped, the value ends when the token is completed.
pub struct Lent<T>(Arc<Loan<T>>);

impl InFlight {
    /// Puts any value in flight, such as the holds of a scatter list or an arena's block.
    pub fn new<T: Send + Sync + 'static>(value: T) -> (Lent<T>, Self) {
        unsafe fn release<T>(loan: NonNull<()>) {
            // SAFETY: the token's pointer came from `Arc::into_raw` below, and is used up.
            drop(unsafe { Arc::from_raw(loan.cast::<Loan<T>>().as_ptr()) });
        }
        let loan = Arc::new(Loan { release: release::<T>, value });
        let raw = Arc::into_raw(loan.clone()).cast_mut().cast();
        (Lent(loan), Self(NonNull::new(raw).expect("an `Arc` is not null")))
    }

    /// Says that the device is done. The owner can then take the value back. If the owner is gone,
    /// the value is dropped here.
    pub fn complete(self) {
        let loan = ManuallyDrop::new(self).0;
        // SAFETY: the token keeps the loan, which begins with the function for its own type.
        unsafe { loan.cast::<DropCount>().read()(loan) }
    }

    /// The token as a number that is never 0, for io_uring's `user_data` or the `wr_id` of verbs.
    #[must_use = "the memory is kept until the token is completed"]
    pub fn into_raw(self) -> u64 {
        ManuallyDrop::new(self).0.expose_provenance().get() as u64
    }

    /// Takes a token back from its number. It gives `None` for 0, so that can mark other requests.
    ///
    /// # Safety
    ///
    /// The number is 0, or it came from [`InFlight::into_raw`] and was not taken back since.
    pub unsafe fn from_raw(raw: u64) -> Option<Self> {
        NonNull::new(ptr::with_exposed_provenance_mut(raw as usize)).map(Self)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        say!(Warn, "an `InFlight` was dropped, not completed, so its memory is kept for good");
    }
}

impl<T> Lent<T> {
    /// Whether the token has been completed.
    pub fn is_complete(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// The value, if the token has been completed. Otherwise the error is `self`.
    pub fn take(self) -> Result<T, Self> {
        Arc::try_unwrap(self.0).map(|loan| loan.value).map_err(Self)
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InFlight").field(&self.0).finish()
    }
}

impl<T> fmt::Debug for Lent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lent").field("is_complete", &self.is_complete()).finish()
    }
}
