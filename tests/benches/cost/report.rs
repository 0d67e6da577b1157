//! Medians with their spread, as Markdown.

use std::fmt::{self, Display};

/// One value from each round.
#[derive(Clone)]
pub struct Figure(Vec<f64>);

impl Figure {
    pub fn of<T>(rounds: &[T], value: impl Fn(&T) -> f64) -> Self {
        Self(rounds.iter().map(value).collect())
    }

    /// Round by round, so that a slow spell weighs on both sides.
    pub fn over(&self, base: &Self) -> Self {
        Self(self.0.iter().zip(&base.0).map(|(value, base)| value / base).collect())
    }

    pub fn minus(&self, base: &Self) -> Self {
        Self(self.0.iter().zip(&base.0).map(|(value, base)| value - base).collect())
    }

    pub fn map(&self, change: impl Fn(f64) -> f64) -> Self {
        Self::of(&self.0, |value| change(*value))
    }

    /// The lowest, the median and the highest.
    fn summary(&self) -> [f64; 3] {
        let mut values = self.0.clone();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        [values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]]
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [lowest, median, highest] = self.summary();
        let decimals = [100.0, 10.0].into_iter().filter(|bound| median.abs() < *bound).count();
        write!(f, "{median:.decimals$}")?;
        if self.0.len() > 1 { write!(f, " ({lowest:.decimals$} to {highest:.decimals$})") } else { Ok(()) }
    }
}

pub struct Table(String);

impl Table {
    pub fn new(title: &str, columns: &[&str]) -> Self {
        Self(format!("{title}\n\n| {} |\n|{}\n", columns.join(" | "), " --- |".repeat(columns.len())))
    }

    pub fn row(&mut self, name: &str, cells: impl IntoIterator<Item = impl Display>) {
        let cells: Vec<_> = cells.into_iter().map(|cell| cell.to_string()).collect();
        self.0 += &format!("| {name} | {} |\n", cells.join(" | "));
    }

    pub fn print(self) {
        println!("{}", self.0);
    }
}

#[derive(Clone, Copy)]
pub enum Bound {
    None,
    AtMost(f64),
    AtLeast(f64),
}

pub struct Target {
    pub name: String,
    pub figure: Figure,
    pub must: Bound,
    pub aim: Bound,
}

impl Target {
    pub fn new(name: impl Into<String>, figure: Figure, must: Bound, aim: Bound) -> Self {
        Self { name: name.into(), figure, must, aim }
    }

    fn judge(&self, bound: Bound) -> String {
        let [lowest, median, highest] = self.figure.summary();
        let (sign, limit, is_met, was_ever_met) = match bound {
            Bound::None => return String::new(),
            Bound::AtMost(limit) => ('≤', limit, median <= limit, lowest <= limit),
            Bound::AtLeast(limit) => ('≥', limit, median >= limit, highest >= limit),
        };
        let verdict = match (is_met, was_ever_met) {
            (true, _) => "met",
            (false, true) => "**not met**, but within the spread",
            (false, false) => "**not met**",
        };
        format!("{sign} {limit}: {verdict}")
    }
}

pub fn print_targets(targets: &[Target]) {
    let mut table = Table::new("## Targets", &["Measure", "damper", "Must", "Aim"]);
    for target in targets {
        table.row(&target.name, [target.figure.to_string(), target.judge(target.must), target.judge(target.aim)]);
    }
    table.print();
}
