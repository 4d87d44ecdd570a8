//! Measuring in pairs, and the result of it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

/// What a ratio should be.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// This or more.
    AtLeast(f64),
    /// This or less.
    AtMost(f64),
}

/// A result. Its fields are the keys of `uvm bench --json`.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    /// The case's name, with a suffix if it has several results.
    pub case: String,
    /// The median of the case's samples.
    pub value: f64,
    /// The unit of `value` and `baseline_value`.
    pub unit: &'static str,
    /// What it is compared with.
    pub baseline: String,
    /// The median of the baseline's samples.
    pub baseline_value: f64,
    /// `value` over `baseline_value`.
    pub ratio: f64,
    /// The lowest and the highest ratio within one pair.
    pub spread: [f64; 2],
    /// How many pairs were measured.
    pub pairs: usize,
    /// What `ratio` should be.
    pub target: Option<Target>,
    /// Whether it is.
    pub met: Option<bool>,
    /// How long the whole case took.
    pub seconds: f64,
    /// Other figures of the case.
    pub details: BTreeMap<&'static str, f64>,
}

impl Row {
    /// The column titles that go above displayed rows.
    pub const HEADING: &str = "case                          value     baseline unit   ratio  spread       target         compared with";

    /// Calls `pair` once to warm up and then `pairs` times. It returns a value and its baseline.
    pub fn measure(
        unit: &'static str,
        baseline: impl Into<String>,
        pairs: usize,
        mut pair: impl FnMut() -> Result<(f64, f64)>,
    ) -> Result<Self> {
        pair()?;
        let samples: Vec<(f64, f64)> = (0..pairs).map(|_| pair()).collect::<Result<_>>()?;
        Ok(Self::of(unit, baseline, &samples, |figures| quantile(figures, 0.5)))
    }

    /// The row for `samples` of a value and its baseline, each of which is summed up by `middle`.
    pub(super) fn of(
        unit: &'static str,
        baseline: impl Into<String>,
        samples: &[(f64, f64)],
        middle: fn(&mut [f64]) -> f64,
    ) -> Self {
        let column =
            |figure: fn(&(f64, f64)) -> f64| samples.iter().map(figure).collect::<Vec<f64>>();
        let (value, baseline_value) = (middle(&mut column(|s| s.0)), middle(&mut column(|s| s.1)));
        Self {
            case: String::new(),
            value,
            unit,
            baseline: baseline.into(),
            baseline_value,
            ratio: value / baseline_value,
            spread: [0.0, 1.0].map(|end| quantile(&mut column(|s| s.0 / s.1), end)),
            pairs: samples.len(),
            target: None,
            met: None,
            seconds: 0.0,
            details: BTreeMap::new(),
        }
    }

    /// Names the row, and judges its ratio by `target`.
    pub fn finish(&mut self, name: &str, target: Option<Target>, took: Duration) {
        self.seconds = took.as_secs_f64();
        self.case.insert_str(0, name);
        self.target = target;
        self.met = target.map(|target| match target {
            Target::AtLeast(least) => self.ratio >= least,
            Target::AtMost(most) => self.ratio <= most,
        });
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            case, value, baseline_value, unit, ratio, spread: [low, high], baseline, ..
        } = self;
        let verdict = if self.met == Some(true) { "met" } else { "MISSED" };
        let target = match self.target {
            Some(Target::AtLeast(least)) => format!(">= {least:.2} {verdict}"),
            Some(Target::AtMost(most)) => format!("<= {most:.2} {verdict}"),
            None => String::new(),
        };
        let spread = format!("{low:.2}-{high:.2}");
        write!(
            f,
            "{case:<24} {value:>10.2} {baseline_value:>12.2} {unit:<5} {ratio:>6.2}  {spread:<12} {target:<14} {baseline}"
        )?;
        self.details.iter().try_for_each(|(name, figure)| write!(f, "; {name} {figure:.0}"))
    }
}

/// The sample below which `fraction` of the others lie.
pub(super) fn quantile(samples: &mut [f64], fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * fraction).round() as usize]
}

/// How long `work` takes.
pub(super) fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let started = Instant::now();
    work().map(|_| started.elapsed())
}

pub(super) fn gigabytes_per_second(bytes: usize, took: Duration) -> f64 {
    bytes as f64 / took.as_secs_f64() / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_the_medians_of_all_pairs_but_the_first() {
        let mut pairs = [(99.0, 1.0), (3.0, 4.0), (1.0, 4.0), (2.0, 2.0)].into_iter();
        let mut row = Row::measure("x", "y", 3, || Ok(pairs.next().unwrap())).unwrap();
        assert_eq!(
            (row.value, row.baseline_value, row.ratio, row.spread),
            (2.0, 4.0, 0.5, [0.25, 1.0])
        );
        row.finish("case", Some(Target::AtLeast(0.6)), Duration::ZERO);
        assert_eq!(row.met, Some(false));
        assert!(row.to_string().contains("MISSED"));
    }
}
