//! Random numbers that a seed reproduces.

/// The SplitMix64 generator, made from its seed.
pub struct Random(pub u64);

impl Random {
    /// The next 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    /// A size from `least` to `most` whose logarithm is uniform.
    pub fn size(&mut self, least: usize, most: usize) -> usize {
        let share = self.bits() as f64 / u64::MAX as f64;
        (least as f64 * (most as f64 / least as f64).powf(share)) as usize
    }
}
