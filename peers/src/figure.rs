//! What a row reports.

use serde_json::{Value, json};

use crate::Pairs;

/// A row's result, and its target if it has one.
pub struct Figure(pub(crate) Value);

impl Figure {
    /// A result that is not a comparison.
    pub fn value(result: f64, unit: &str) -> Self {
        Self(json!({ "measure": "value", "result": result, "unit": unit }))
    }

    /// How far `ours` lies above `theirs`, where neither is a time.
    pub fn excess(ours: f64, against: &str, theirs: f64, unit: &str) -> Self {
        Self::between("excess", ours - theirs, [ours, theirs], against, unit)
    }

    /// How many times as much `ours` costs as `theirs`, where the row has measured both itself.
    pub fn ratio(ours: f64, against: &str, theirs: f64, unit: &str) -> Self {
        Self::between("cost", ours / theirs, [ours, theirs], against, unit)
    }

    /// How many times as fast `ours` is, for work that is too long to be timed in windows.
    pub fn speedup(ours: f64, against: &str, theirs: f64, unit: &str) -> Self {
        Self::between("speedup", theirs / ours, [ours, theirs], against, unit)
    }

    /// Sets the target.
    pub fn at_least(self, target: f64) -> Self {
        self.with("at_least", target)
    }

    /// Sets the target.
    pub fn at_most(self, target: f64) -> Self {
        self.with("at_most", target)
    }

    fn between(measure: &str, result: f64, sides: [f64; 2], against: &str, unit: &str) -> Self {
        let figure = Self::value(result, unit).with("measure", measure).with("against", against);
        figure.with("ours", sides[0]).with("theirs", sides[1])
    }

    fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0[field] = value.into();
        self
    }
}

impl Pairs {
    /// How many times as fast the first side is.
    pub fn speedup(&self) -> Figure {
        self.figure("speedup", |[ours, theirs]| theirs / ours)
    }

    /// How many times as much the first side costs.
    pub fn cost(&self) -> Figure {
        self.figure("cost", |[ours, theirs]| ours / theirs)
    }

    /// How many nanoseconds more the first side costs.
    pub fn excess(&self) -> Figure {
        self.figure("excess", |[ours, theirs]| ours - theirs)
    }

    fn figure(&self, measure: &str, relate: fn([f64; 2]) -> f64) -> Figure {
        let sides = [self.median(|pair| pair[0]), self.median(|pair| pair[1])];
        Figure::between(measure, self.median(relate), sides, &self.against, "ns")
            .with("pairs", self.times.len())
    }

    fn median(&self, of: fn([f64; 2]) -> f64) -> f64 {
        median(self.times.iter().copied().map(of).collect())
    }
}

/// The middle one of some measurements.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_is_the_median_over_pairs_and_not_a_ratio_of_medians() {
        let times = vec![[1.0, 4.0], [10.0, 40.0], [5.0, 5.0]];
        let pairs = Pairs { against: "peer".into(), times };
        let speedup = pairs.speedup().0;
        assert_eq!([&speedup["ours"], &speedup["theirs"], &speedup["result"]], [5.0, 5.0, 4.0]);
        assert_eq!(pairs.cost().0["result"], 0.25);
        assert_eq!(pairs.excess().0["result"], -3.0);
    }
}
