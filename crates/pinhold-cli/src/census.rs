//! Counting the keys that start alike. The command and the Python package both list datasets so.

use std::collections::BTreeMap;

use pinhold::Arena;

/// The keys of one group, and the total length of their values.
#[derive(Default)]
pub struct Group {
    /// How many keys it has.
    pub keys: usize,
    /// Zero unless the values were weighed.
    pub bytes: usize,
}

/// Groups the keys that start with `prefix` by what follows it, up to the next `/` or the end.
///
/// With `weighs` it looks up each value's length.
pub fn census(
    arena: &Arena,
    prefix: &[u8],
    weighs: bool,
) -> pinhold::Result<BTreeMap<Vec<u8>, Group>> {
    let mut groups = BTreeMap::<_, Group>::new();
    for key in arena.keys() {
        let key = key?;
        let Some(rest) = key.strip_prefix(prefix) else { continue };
        let bytes = if weighs { arena.value_len(&key)? } else { Some(0) };
        // A key that has gone since it was listed is left out.
        let Some(bytes) = bytes else { continue };
        let label = rest.split(|&byte| byte == b'/').next().unwrap_or(rest);
        let group = groups.entry(label.to_vec()).or_default();
        group.keys += 1;
        group.bytes += bytes;
    }
    Ok(groups)
}
