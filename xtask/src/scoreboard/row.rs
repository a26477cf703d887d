//! What a row of the scoreboard is made of.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::rig::Rig;

/// The contestant that is judged.
pub const WEFT: &str = "Weft";
/// The host's limit, which is shown but is not a peer. Any other name is a peer's.
pub const LIMIT: &str = "limit";

/// Measures some sizes once.
pub type Contestant = Box<dyn Fn(&Rig, &[usize]) -> Result<Vec<Figure>>>;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    Nanoseconds,
    PerSecond,
    BytesPerSecond,
    Bytes,
    /// A percentage of which less is better.
    Load,
    /// A percentage of which more is better.
    Share,
    /// A factor of which less is better.
    Factor,
}

impl Unit {
    /// How many times better `ours` is than `theirs`.
    pub fn ratio(self, ours: f64, theirs: f64) -> f64 {
        match self {
            Self::Nanoseconds | Self::Bytes | Self::Load | Self::Factor => theirs / ours,
            Self::PerSecond | Self::BytesPerSecond | Self::Share => ours / theirs,
        }
    }
}

/// One measurement. Those of a row with the same size and case make a cell.
#[derive(Clone)]
pub struct Figure {
    pub who: String,
    pub size: usize,
    pub case: String,
    pub value: f64,
    pub unit: Unit,
}

impl Figure {
    pub fn new(who: &str, size: usize, value: f64, unit: Unit) -> Self {
        Self { who: who.into(), size, case: String::new(), value, unit }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The figure is only reported.
    None,
    /// This many times the best peer.
    Ratio(f64),
    /// As `Ratio`, by how far apart the cores are.
    ByDistance { near: f64, far: f64 },
    /// No worse than the best peer, and this share of the limit.
    OfLimit(f64),
    /// No worse than this value.
    Value(f64),
    /// At most this much more than the best peer, in the figure's unit.
    Within(f64),
}

/// By size and case.
type Targets = Box<dyn Fn(usize, &str) -> Target>;

pub struct Row {
    /// Such as `shm/stream/touch`.
    pub name: String,
    pub sizes: Vec<usize>,
    pub contestants: Vec<Contestant>,
    pub target: Targets,
    /// The geometric mean that its cells count towards, and that mean's target.
    pub mean: Option<(String, f64)>,
}

impl Row {
    /// A row in which no cell may be slower than a peer.
    pub fn new(name: String, sizes: &[usize], contestants: Vec<Contestant>) -> Self {
        assert!(!sizes.is_empty(), "{name} needs a size, even if its test ignores it");
        let target = Box::new(|_, _: &str| Target::Ratio(1.0));
        Self { name, sizes: sizes.to_vec(), contestants, target, mean: None }
    }

    pub fn target(self, target: impl Fn(usize, &str) -> Target + 'static) -> Self {
        Self { target: Box::new(target), ..self }
    }

    pub fn in_mean(self, name: String, target: f64) -> Self {
        Self { mean: Some((name, target)), ..self }
    }
}

/// `contestant`, with `edit` applied to what it measures.
pub fn edited(contestant: Contestant, edit: impl Fn(&mut Vec<Figure>) + 'static) -> Contestant {
    Box::new(move |rig, sizes| {
        let mut figures = contestant(rig, sizes)?;
        edit(&mut figures);
        Ok(figures)
    })
}

/// `contestant`, under another name.
pub fn named(who: &'static str, contestant: Contestant) -> Contestant {
    edited(contestant, move |figures| figures.iter_mut().for_each(|figure| figure.who = who.into()))
}

pub fn comma_list(sizes: &[usize]) -> String {
    sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}
