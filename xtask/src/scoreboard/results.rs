//! Every figure of every round, and the medians that are drawn from them.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::row::{Figure, LIMIT, Unit, WEFT};

/// Cores are near if a cache line crosses in fewer nanoseconds than this.
pub const NEAR_NS: f64 = 150.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Distance {
    Near,
    Far,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Results(Vec<Cell>);

#[derive(Clone, Serialize, Deserialize)]
pub struct Cell {
    pub row: String,
    pub size: usize,
    pub case: String,
    pub unit: Unit,
    pub rounds: Vec<Round>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Round {
    /// By contestant.
    values: BTreeMap<String, f64>,
    /// The cache line's time before, between and after the contestants.
    pub cache_line_ns: Vec<f64>,
}

impl Results {
    pub fn load(file: &Path) -> Result<Self> {
        if !file.exists() {
            return Ok(Self::default());
        }
        serde_json::from_slice(&fs::read(file)?)
            .with_context(|| format!("remove {}", file.display()))
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        Ok(fs::write(file, serde_json::to_vec(self)?)?)
    }

    /// Adds a round to each cell for which Weft has a figure.
    pub fn add(&mut self, row: &str, figures: &[Figure], cache_line_ns: &[f64]) {
        for Figure { size, case, unit, .. } in figures.iter().filter(|figure| figure.who == WEFT) {
            let same = figures.iter().filter(|figure| (&figure.size, &figure.case) == (size, case));
            let values = same.map(|figure| (figure.who.clone(), figure.value)).collect();
            let round = Round { values, cache_line_ns: cache_line_ns.to_vec() };
            let (row, case) = (row.to_owned(), case.clone());
            let mut new = Cell { row, size: *size, case, unit: *unit, rounds: vec![round] };
            match self.0.iter_mut().find(|old| old.is(&new)) {
                Some(old) => old.rounds.append(&mut new.rounds),
                None => self.0.push(new),
            }
        }
    }

    /// Takes `fresh` in place of the same cells, or of their `whole_rows`.
    pub fn replace(&mut self, fresh: &Self, whole_rows: bool) {
        let stale = |old: &Cell, new: &Cell| old.is(new) || whole_rows && old.row == new.row;
        self.0.retain(|old| !fresh.0.iter().any(|new| stale(old, new)));
        self.0.extend_from_slice(&fresh.0);
        self.0.sort_by_key(|cell| cell.size);
    }

    /// The cells of a row, by size.
    pub fn row<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Cell> {
        self.0.iter().filter(move |cell| cell.row == name)
    }
}

impl Round {
    /// `None` if the cores moved during the round.
    pub fn distance(&self) -> Option<Distance> {
        match self.cache_line_ns.iter().filter(|time| **time < NEAR_NS).count() {
            0 => Some(Distance::Far),
            near => (near == self.cache_line_ns.len()).then_some(Distance::Near),
        }
    }

    fn peers(&self) -> impl Iterator<Item = (&String, f64)> {
        let peers = self.values.iter().filter(|(who, _)| *who != WEFT && *who != LIMIT);
        peers.map(|(who, value)| (who, *value))
    }
}

impl Cell {
    fn is(&self, other: &Self) -> bool {
        (&self.row, self.size, &self.case) == (&other.row, other.size, &other.case)
    }

    /// The rounds in which the cores stayed where they were, unless there are none. In the others,
    /// the contestants did not meet the same machine.
    fn steady(&self) -> impl Iterator<Item = &Round> {
        let any = self.rounds.iter().any(|round| round.distance().is_some());
        self.rounds.iter().filter(move |round| !any || round.distance().is_some())
    }

    /// A contestant's median.
    pub fn value(&self, who: &str) -> Option<f64> {
        median(self.steady().filter_map(|round| round.values.get(who).copied()))
    }

    /// The peer with the best median, and that median.
    pub fn best_peer(&self) -> Option<(&str, f64)> {
        let names = self.rounds.iter().flat_map(Round::peers).map(|(who, _)| who.as_str());
        let medians = names.filter_map(|who| Some((who, self.value(who)?)));
        medians.max_by(|one, other| self.unit.ratio(one.1, other.1).total_cmp(&1.0))
    }

    /// The median of how many times better Weft is than each round's best peer, over the rounds at
    /// `distance` or over all steady ones.
    pub fn ratio(&self, distance: Option<Distance>) -> Option<f64> {
        let rounds =
            self.steady().filter(|round| distance.is_none() || round.distance() == distance);
        median(rounds.filter_map(|round| {
            round
                .peers()
                .map(|(_, peer)| self.unit.ratio(round.values[WEFT], peer))
                .reduce(f64::min)
        }))
    }

    /// The median share of the limit.
    pub fn of_limit(&self) -> Option<f64> {
        let share =
            |round: &Round| Some(self.unit.ratio(round.values[WEFT], *round.values.get(LIMIT)?));
        median(self.steady().filter_map(share))
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(results: &mut Results, size: usize, [ours, one, other]: [f64; 3], lines: &[f64]) {
        let all = [(WEFT, ours), ("one", one), ("other", other), (LIMIT, 1.0)];
        let figures = all.map(|(who, value)| Figure::new(who, size, value, Unit::Nanoseconds));
        results.add("row", &figures, lines);
    }

    #[test]
    fn a_ratio_is_against_the_best_peer_of_each_round_and_split_by_distance() {
        let mut results = Results::default();
        round(&mut results, 8, [100.0, 200.0, 900.0], &[250.0, 260.0]);
        round(&mut results, 8, [100.0, 80.0, 50.0], &[60.0, 65.0]);
        round(&mut results, 8, [100.0, 150.0, 900.0], &[60.0, 260.0]);
        let cell = results.row("row").next().unwrap();
        let ratios = [None, Some(Distance::Near), Some(Distance::Far)].map(|at| cell.ratio(at));
        assert_eq!(
            ratios,
            [Some(1.25), Some(0.5), Some(2.0)],
            "the cores moved in the third round"
        );
        assert_eq!(cell.best_peer(), Some(("one", 140.0)));
    }

    #[test]
    fn a_run_of_one_size_replaces_that_cell_alone() {
        let (mut saved, mut fresh) = (Results::default(), Results::default());
        round(&mut saved, 8, [1.0; 3], &[]);
        round(&mut saved, 16, [2.0; 3], &[]);
        round(&mut fresh, 8, [3.0; 3], &[]);
        saved.replace(&fresh, false);
        let values: Vec<_> = saved.row("row").map(|cell| cell.value(WEFT)).collect();
        assert_eq!(values, [Some(3.0), Some(2.0)]);
    }
}
