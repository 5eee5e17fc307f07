//! Which buffer sizes to sweep.

use anyhow::{Result, bail};
use pinhold::ByteSize;

use super::options::{Choice, Options};
use crate::limits::{budget, page_size};
use crate::output::counted;

const DEFAULTS: [usize; 7] = [1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20];
/// The most that one buffer for each thread may come to, by default and on request. A run needs
/// about four times as much memory.
const MOST_BY_DEFAULT: usize = 64 << 20;
const MOST: usize = 256 << 20;

/// The sizes, in rising order. A size that does not fit is left out with a note if it is a default,
/// and is an error if it was asked for.
pub(super) fn choose(
    options: &Options,
    choice: Choice,
    notes: &mut Vec<String>,
) -> Result<Vec<usize>> {
    let (threads, budget) = (usize::from(options.threads), budget());
    let by_default = options.sizes.is_empty();
    let obstacle = |size: usize| {
        let most = if by_default { MOST_BY_DEFAULT } else { MOST };
        if size > most / threads {
            let most = ByteSize::new(most);
            return Some(format!(
                "the buffers would come to more than {most}. Use fewer threads or smaller sizes."
            ));
        }
        // Verbs also pins the receiving buffer. Default sizes leave room for one more buffer,
        // because the kernel counts the user's other rings against the same limit.
        let buffers = 1 + usize::from(choice == Choice::Verbs) + usize::from(by_default);
        let queues = if choice == Choice::Mlock { 0 } else { 4 * page_size() };
        let needed = threads * (buffers * size.next_multiple_of(page_size()) + queues);
        (needed > budget).then(|| {
            format!(
                "that takes room to pin {}, and this process may pin {}. Raise the memlock limit \
                 (ulimit -l; in Docker, --ulimit memlock=-1), or use fewer threads or smaller sizes.",
                ByteSize::new(needed),
                ByteSize::new(budget)
            )
        })
    };
    let mut sizes = if by_default { DEFAULTS.to_vec() } else { options.sizes.clone() };
    sizes.sort_unstable();
    sizes.dedup();
    let first_misfit = sizes.iter().enumerate().find_map(|(at, &size)| Some((at, obstacle(size)?)));
    if let Some((at, why)) = first_misfit {
        let (size, threads) = (ByteSize::new(sizes[at]), counted(threads, "thread"));
        if at == 0 || !by_default {
            bail!("cannot use buffers of {size} on {threads}: {why}");
        }
        notes.push(format!("Left out sizes from {size} up on {threads}: {why}"));
        sizes.truncate(at);
    }
    Ok(sizes)
}
