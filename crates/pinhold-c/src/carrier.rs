//! Rust values in structs of the caller's, so that a hot path allocates nothing.

use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::ptr;
use std::sync::Arc;

use pinhold::InFlight;

use crate::arguments::{Out, answer, required};
use crate::ordering::{Handoff, is_watched};
use crate::status::{Outcome, Status, guard, unwatched};

/// A value that C can own.
pub(crate) trait Carried: Sized {
    /// The argument's name in the header.
    const NAME: &str;
    /// The fields that C may read, and change without harm. They are valid when zeroed.
    type Public;
    /// The array of opaque words.
    type Room: Copy;

    fn public(&mut self) -> Self::Public;

    /// What the value's last owner hands to its next, as ThreadSanitizer must see it.
    #[inline(always)]
    fn handoff(&self) -> Handoff<'static> {
        Handoff::Nothing
    }
}

/// The struct in the header. It is empty when zeroed.
#[repr(C)]
pub(crate) struct Carrier<T: Carried> {
    public: T::Public,
    opaque: Opaque<T>,
}

#[repr(C)]
union Opaque<T: Carried> {
    state: ManuallyDrop<State<T>>,
    shared: ManuallyDrop<State<Arc<T>>>,
    _room: T::Room,
}

#[repr(C)]
struct State<T> {
    /// 0 when the struct is empty. `pinhold.hpp` compiles that fact into programs.
    mark: usize,
    value: MaybeUninit<T>,
}

/// The mark of a full struct: unlikely in garbage, and short enough for an instruction to hold.
const FULL: usize = 0x70_69_6e_68;
/// The mark of a struct that shares its value with tokens. The hot paths take it for empty.
const SHARED: usize = FULL + 1;

/// A token's share of a value.
struct Kept<T: Carried>(Arc<T>);

impl<T: Carried> Drop for Kept<T> {
    fn drop(&mut self) {
        self.0.handoff().release();
    }
}

impl<T: Carried> Carrier<T> {
    /// Gives the caller the value that `make` makes, or else an empty struct.
    #[inline(always)]
    pub(crate) fn give(out: Out<'_, Self>, make: impl FnOnce() -> Outcome<T>) -> Outcome {
        let out = required(out, T::NAME)?;
        match make() {
            Ok(value) => {
                value.handoff().acquire();
                Self::fill(out, value);
            }
            Err(status) => {
                *out = MaybeUninit::zeroed();
                return Err(status);
            }
        }
        Ok(())
    }

    /// Puts `value` in the struct, and writes only the words that it uses.
    #[inline(always)]
    pub(crate) fn fill(out: &mut MaybeUninit<Self>, mut value: T) {
        let place = out.as_mut_ptr();
        const { assert!(size_of::<State<T>>() <= size_of::<T::Room>() && align_of::<T>() <= 8) };
        // SAFETY: the place is valid, and a union's fields are at its start.
        unsafe {
            (&raw mut (*place).public).write(value.public());
            let state = State { mark: FULL, value: MaybeUninit::new(value) };
            (&raw mut (*place).opaque).cast::<State<T>>().write(state);
        }
    }

    /// Takes the value out, and leaves the struct empty.
    pub(crate) fn take(&mut self) -> Outcome<T> {
        self.unshare()?;
        self.take_if_any().ok_or_else(|| empty(T::NAME))
    }

    /// The value, which stays in the struct.
    pub(crate) fn peek(&self) -> Outcome<&T> {
        // SAFETY: the mark is a plain word, and says which kind of value has been written.
        unsafe {
            match self.opaque.state.mark {
                FULL => Ok(self.opaque.state.value.assume_init_ref()),
                SHARED => Ok(self.opaque.shared.value.assume_init_ref()),
                _ => Err(empty(T::NAME)),
            }
        }
    }

    /// Runs `change` on the value, and shows the caller the result.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut T) -> Outcome) -> Outcome {
        let mut value = self.take()?;
        let outcome = change(&mut value);
        self.refill(value);
        outcome
    }

    /// Puts `value` in the struct, which is empty.
    fn refill(&mut self, value: T) {
        // SAFETY: `fill` leaves the struct valid.
        Self::fill(unsafe { &mut *ptr::from_mut(self).cast() }, value);
    }

    fn take_if_shared(&mut self) -> Option<Arc<T>> {
        // SAFETY: as in `take_if_full`.
        unsafe {
            let state = &mut *self.opaque.shared;
            (state.mark == SHARED).then(|| {
                state.mark = 0;
                state.value.assume_init_read()
            })
        }
    }

    fn share(&mut self, value: Arc<T>) {
        const { assert!(size_of::<State<Arc<T>>>() <= size_of::<T::Room>()) };
        self.opaque.shared =
            ManuallyDrop::new(State { mark: SHARED, value: MaybeUninit::new(value) });
    }

    /// Makes the value the struct's alone again, if all its tokens are complete.
    fn unshare(&mut self) -> Outcome {
        match self.take_if_shared().map(Arc::try_unwrap) {
            Some(Ok(value)) => self.refill(value),
            Some(Err(shared)) => {
                self.share(shared);
                let message = format!("`{}` is in flight. Complete its tokens first.", T::NAME);
                return Err(Status::Busy.because(message));
            }
            None => {}
        }
        Ok(())
    }

    /// The body of a function that gives a token for the value.
    pub(crate) fn in_flight(carrier: Option<&mut Self>, token: Out<'_, u64>) -> Status
    where
        T: Send + Sync + 'static,
    {
        let lend = || {
            let carrier = required(carrier, T::NAME)?;
            let shared = match carrier.take_if_shared() {
                Some(shared) => shared,
                None => {
                    let mut value = carrier.take()?;
                    carrier.public = value.public();
                    Arc::new(value)
                }
            };
            carrier.share(shared.clone());
            Ok(InFlight::new(Kept(shared)).1.into_raw())
        };
        guard(|| answer(token, "token", lend))
    }

    /// The same, where an empty struct is no error.
    pub(crate) fn take_if_any(&mut self) -> Option<T> {
        self.take_if_full().inspect(|value| value.handoff().release())
    }

    #[inline(always)]
    fn take_if_full(&mut self) -> Option<T> {
        // SAFETY: the mark is a plain word, and says that `fill` has written the value. Clearing
        // the mark keeps the value from being read twice.
        unsafe {
            let state = &mut *self.opaque.state;
            if state.mark != FULL {
                return None;
            }
            state.mark = 0;
            self.public = mem::zeroed();
            Some(state.value.assume_init_read())
        }
    }

    /// Gives the value to `step`, which may refuse it. A refused value stays the caller's.
    pub(crate) fn hand_over<U>(
        &mut self,
        step: impl FnOnce(T) -> Result<U, pinhold::Rejected<T>>,
    ) -> Outcome<U> {
        step(self.take()?).map_err(|rejected| {
            let status = rejected.error().into();
            self.refill(rejected.into_inner());
            status
        })
    }

    /// The body of a function that ends the value.
    #[inline(always)]
    pub(crate) fn end(mut carrier: Option<&mut Self>) -> Status {
        #[cold]
        #[inline(never)]
        extern "C" fn in_full<T: Carried>(carrier: Option<&mut Carrier<T>>) -> Status {
            guard(|| {
                let carrier = required(carrier, T::NAME)?;
                let Some(shared) = carrier.take_if_shared() else {
                    return carrier.take().map(drop);
                };
                // SAFETY: the public fields are valid when zeroed.
                carrier.public = unsafe { mem::zeroed() };
                drop(Kept(shared));
                Ok(())
            })
        }
        let Some(value) =
            carrier.as_mut().filter(|_| !is_watched()).and_then(|it| it.take_if_full())
        else {
            return in_full(carrier);
        };
        unwatched(|| {
            drop(value);
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_in_flight_complete(token: u64) -> Status {
    guard(|| {
        // SAFETY: the header asks the same of the caller.
        unsafe { InFlight::from_raw(token) }.map(InFlight::complete).ok_or_else(|| {
            Status::InvalidInput.because("0 is no token. Check the call that was to give one.")
        })
    })
}

#[cold]
#[inline(never)]
fn empty(name: &str) -> Status {
    Status::InvalidInput.because(format_args!(
        "`{name}` is empty: it was ended already, or the call that was to fill it failed."
    ))
}
