//! The measurements of one strategy at one size.

use super::pass::Outcome;

pub(super) struct Row {
    pub(super) strategy: &'static str,
    pub(super) size: usize,
    /// Bytes per second, for each pass. Rows of one size have their passes side by side.
    pub(super) rates: Vec<f64>,
    pub(super) bytes: usize,
    pub(super) wrong_bytes: usize,
}

impl Row {
    pub(super) fn new(strategy: &'static str, size: usize) -> Self {
        Self { strategy, size, rates: Vec::new(), bytes: 0, wrong_bytes: 0 }
    }

    pub(super) fn record(&mut self, bytes: usize, outcome: &Outcome) {
        self.rates.push(bytes as f64 / outcome.time.as_secs_f64().max(1e-9));
        self.bytes += bytes;
        self.wrong_bytes += outcome.wrong_bytes;
    }

    pub(super) fn bytes_per_second(&self) -> usize {
        median(self.rates.clone()) as usize
    }

    /// How far the passes' rates typically lie from their median, as a fraction of the median.
    pub(super) fn scatter(&self) -> f64 {
        let middle = median(self.rates.clone());
        median(self.rates.iter().map(|rate| (rate / middle - 1.0).abs()).collect())
    }
}

pub(super) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
