//! Copying with non-temporal stores, which do not read the target into the CPU's caches first.
//!
//! `memcpy` does that for one large copy. A batch is as large, but is copied row by row.

/// Copies `source` to `target`, which has the same length.
pub fn copy(source: &[u8], target: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        return unsafe { with_avx2(source, target) };
    }
    target.copy_from_slice(source);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn with_avx2(source: &[u8], target: &mut [u8]) {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };

    const LINE: usize = 64;
    /// The CPU's prefetcher starts anew in each page. Several streams keep more reads under way.
    const STREAMS: usize = 4;
    const AHEAD: usize = 8 * LINE;

    assert_eq!(source.len(), target.len());
    let head = (target.as_ptr().addr().wrapping_neg() % LINE).min(target.len());
    let part = (target.len() - head) / (STREAMS * LINE) * LINE;
    let tail = head + STREAMS * part;
    target[..head].copy_from_slice(&source[..head]);
    target[tail..].copy_from_slice(&source[tail..]);
    for line in (head..head + part).step_by(LINE) {
        for at in (0..STREAMS).map(|stream| line + stream * part) {
            // SAFETY: the line at `at` lies in `head..tail` of both slices, and is aligned in the
            // target. A prefetch never faults. Nothing touches the line again before the fence.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(source.as_ptr().wrapping_add(at + AHEAD).cast());
                let from = source.as_ptr().add(at).cast::<__m256i>();
                let to = target.as_mut_ptr().add(at).cast::<__m256i>();
                let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
                _mm256_stream_si256(to, halves[0]);
                _mm256_stream_si256(to.add(1), halves[1]);
            }
        }
    }
    // These stores are weakly ordered. The fence puts them before whatever hands the batch over.
    _mm_sfence();
}
