//! An arena's keys and values.

use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};

use pinhold::{Arena, Block, View};

use crate::arguments::{self, Out, array, required, results};
use crate::carrier::Carrier;
use crate::ordering::{Handoff, in_program};
use crate::status::{Outcome, Status, guard};

fn no_value() -> Status {
    Status::NotFound.because("that key has no value in the arena.")
}

fn stored(was_absent: bool) -> Outcome {
    let taken = || Status::AlreadyExists.because("that key has a value already, which stays.");
    was_absent.then_some(()).ok_or_else(taken)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_put(
    arena: Option<&Arena>,
    key: *const u8,
    key_len: usize,
    value: *const u8,
    value_len: usize,
    flags: u32,
) -> Status {
    guard(|| {
        let arena = required(arena, "arena")?;
        // SAFETY: the caller keeps the header's rules.
        let (key, value) =
            unsafe { (array(key, key_len, "key")?, array(value, value_len, "value")?) };
        Handoff::Key(key).change(|| match arguments::flags(flags.into(), "flags")? {
            [false] => Ok(arena.put(key, value)?),
            [true] => stored(arena.put_if_absent(key, value)?),
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_publish(
    arena: Option<&Arena>,
    key: *const u8,
    key_len: usize,
    block: Option<&mut Carrier<Block>>,
    flags: u32,
) -> Status {
    guard(|| {
        let (arena, block) = (required(arena, "arena")?, required(block, "block")?);
        // SAFETY: the caller keeps the header's rules.
        let key = unsafe { array(key, key_len, "key") }?;
        Handoff::Key(key).change(|| match arguments::flags(flags.into(), "flags")? {
            [false] => block.hand_over(|block| arena.publish(key, block)),
            [true] => stored(block.hand_over(|block| arena.publish_if_absent(key, block))?),
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_get(
    arena: Option<&Arena>,
    key: *const u8,
    key_len: usize,
    view: Out<'_, Carrier<View>>,
) -> Status {
    let get = || {
        // SAFETY: the caller keeps the header's rules.
        let key = unsafe { array(key, key_len, "key") }?;
        let found = required(arena, "arena")?.get(key)?;
        Handoff::Key(key).acquire();
        found.ok_or_else(no_value)
    };
    guard(|| Carrier::give(view, get))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_get_many(
    arena: Option<&Arena>,
    keys: *const *const u8,
    key_lens: *const usize,
    count: usize,
    views: *mut MaybeUninit<Carrier<View>>,
) -> Status {
    guard(|| {
        // SAFETY: the caller keeps the header's rules.
        let (views, keys) = unsafe {
            let views = results(views, count, "views")?;
            let pairs = array(keys, count, "keys")?.iter().zip(array(key_lens, count, "key_lens")?);
            let keys = pairs.map(|(&key, &len)| array(key, len, "keys[i]"));
            (views, keys.collect::<Outcome<Vec<_>>>()?)
        };
        let found = required(arena, "arena")?.get_many(&keys)?;
        for ((key, found), view) in keys.iter().zip(found).zip(views) {
            Handoff::Key(key).acquire();
            found.map(|found| Carrier::give(Some(view), || Ok(found))).transpose()?;
        }
        Ok(())
    })
}

/// The result is a number, because `make` may return any.
#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_get_or_put(
    arena: Option<&Arena>,
    key: *const u8,
    key_len: usize,
    make: Option<unsafe extern "C" fn(*mut c_void, *mut Carrier<Block>) -> c_int>,
    context: *mut c_void,
    view: Out<'_, Carrier<View>>,
) -> c_int {
    let mut made = 0;
    let get = || {
        let (arena, make) = (required(arena, "arena")?, required(make, "make")?);
        // SAFETY: the caller keeps the header's rules.
        let key = unsafe { array(key, key_len, "key") }?;
        let fill = || {
            // SAFETY: a zeroed struct is an empty one.
            let mut block: Carrier<Block> = unsafe { mem::zeroed() };
            // SAFETY: the caller keeps the header's rules.
            made = in_program(|| unsafe { make(context, &raw mut block) });
            Handoff::Key(key).release();
            match (block.take_if_any(), made) {
                (Some(block), 0) => Ok(block),
                (None, 0) => Err(Status::InvalidInput.because(
                    "`make` returned PINHOLD_OK and left `value` empty. Allocate the block there.",
                )),
                // The thread's last error stays as `make` left it.
                _ => Err(Status::Internal),
            }
        };
        arena.get_or_publish(key, fill).inspect(|_| Handoff::Key(key).acquire())
    };
    let status = guard(|| Carrier::give(view, get));
    if made == 0 { status as c_int } else { made }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_remove_key(
    arena: Option<&Arena>,
    key: *const u8,
    key_len: usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller keeps the header's rules.
        let key = unsafe { array(key, key_len, "key") }?;
        let arena = required(arena, "arena")?;
        Handoff::Key(key).change(|| arena.remove_key(key))?.then_some(()).ok_or_else(no_value)
    })
}

#[unsafe(no_mangle)]
extern "C" fn pinhold_arena_clear(arena: Option<&Arena>) -> Status {
    guard(|| Handoff::AllKeys.change(|| Ok(required(arena, "arena")?.clear()?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pinhold_arena_each_key(
    arena: Option<&Arena>,
    visit: Option<unsafe extern "C" fn(*mut c_void, *const u8, usize) -> c_int>,
    context: *mut c_void,
) -> Status {
    guard(|| {
        let visit = required(visit, "visit")?;
        for key in required(arena, "arena")?.keys() {
            let key = key?;
            Handoff::Key(&key).acquire();
            // SAFETY: the caller keeps the header's rules.
            if in_program(|| unsafe { visit(context, key.as_ptr(), key.len()) }) != 0 {
                break;
            }
        }
        Handoff::AllKeys.acquire();
        Ok(())
    })
}
