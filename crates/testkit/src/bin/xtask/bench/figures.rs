//! Medians, spreads and Markdown tables.

use std::fmt;

/// One figure's value in each run.
#[derive(Clone, Default)]
pub struct Runs(Vec<f64>);

impl Runs {
    pub fn push(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|other| *other < value), value);
    }

    pub fn median(&self) -> f64 {
        let count = self.0.len();
        if count == 0 { f64::NAN } else { (self.0[(count - 1) / 2] + self.0[count / 2]) / 2.0 }
    }

    pub fn ratio_to(&self, base: &Self) -> String {
        format!("{:.2}", self.median() / base.median())
    }
}

impl FromIterator<f64> for Runs {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut runs = Self::default();
        values.into_iter().for_each(|value| runs.push(value));
        runs
    }
}

impl fmt::Display for Runs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&rounded(self.median()))?;
        match self.0[..] {
            [lowest, .., highest] => write!(f, " ({}–{})", rounded(lowest), rounded(highest)),
            _ => Ok(()),
        }
    }
}

/// Three digits, or as many as stand before the point.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 0.1].iter().filter(|limit| value < **limit).count();
    format!("{value:.decimals$}")
}

pub struct Table(String);

impl Table {
    pub fn new(title: &str, columns: &[&str]) -> Self {
        let rule = "--:|".repeat(columns.len() - 1);
        Self(format!("## {title}\n\n| {} |\n|---|{rule}", columns.join(" | ")))
    }

    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        self.0.push_str("\n|");
        self.0.extend(cells.iter().map(|cell| format!(" {cell} |")));
    }

    pub fn finish(self) -> String {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_show_their_median_and_spread() {
        let mut runs = Runs::default();
        [352.4, 0.0512, 3.0].into_iter().for_each(|value| runs.push(value));
        assert_eq!(runs.to_string(), "3.00 (0.051–352)");
        runs.push(21.0);
        assert_eq!(runs.to_string(), "12.0 (0.051–352)");
    }
}
