//! The results as Markdown.

use super::{
    results::{Cell, Distance, NEAR_NS, Results, median},
    row::{LIMIT, Row, Target, Unit, WEFT},
};

const HEADING: [&str; 10] =
    ["Row", "Size", "Weft", "Best peer", "Limit", "Ratio", "Near", "Far", "Target", "Met"];

/// The geometric means, then every cell of `rows`.
pub fn render(rows: &[&Row], results: &Results) -> String {
    let (mut lines, mut verdicts, mut absent) = (Vec::new(), Vec::new(), Vec::new());
    for row in rows {
        if results.row(&row.name).next().is_none() {
            absent.push(&*row.name);
        }
        for cell in results.row(&row.name) {
            let (target, met) = judge(cell, (row.target)(cell.size, &cell.case));
            verdicts.extend(met);
            lines.push(line(cell, target, met));
        }
    }
    let met = verdicts.iter().filter(|met| **met).count();
    let mut text = means(rows, results);
    text += &format!("{met} of {} cells meet their targets. ", verdicts.len());
    text += "A ratio is the median, over the rounds, of how many times better Weft is than the best peer.\n";
    text += &cache_lines(rows, results);
    if !absent.is_empty() {
        text += &format!("Not measured: {}.\n", absent.join(", "));
    }
    text + "\n" + &markdown(&HEADING, &lines)
}

fn line(cell: &Cell, target: String, met: Option<bool>) -> Vec<String> {
    let show = |value| quantity(value, cell.unit, cell.size);
    let ratio = |distance| cell.ratio(distance).map(times).unwrap_or_default();
    vec![
        format!("{} {}", cell.row, cell.case).trim_end().to_owned(),
        size(cell.size),
        cell.value(WEFT).map(show).unwrap_or_default(),
        cell.best_peer().map(|(who, value)| format!("{} ({who})", show(value))).unwrap_or_default(),
        cell.value(LIMIT).map(show).unwrap_or_default(),
        ratio(None),
        ratio(Some(Distance::Near)),
        ratio(Some(Distance::Far)),
        target,
        met.map(verdict).unwrap_or_default(),
    ]
}

/// The target as text, and whether it is met if there are figures to tell.
fn judge(cell: &Cell, target: Target) -> (String, Option<bool>) {
    let reaches = |distance, least| cell.ratio(distance).map(|ratio| ratio >= least);
    let both = |all: [Option<bool>; 2]| all.into_iter().flatten().reduce(|one, other| one && other);
    let show = |value| quantity(value, cell.unit, cell.size);
    match target {
        Target::None => (String::new(), None),
        Target::Ratio(least) => (times(least), reaches(None, least)),
        Target::ByDistance { near, far } => (
            format!("{} near, {} far", times(near), times(far)),
            both([reaches(Some(Distance::Near), near), reaches(Some(Distance::Far), far)])
                .or(reaches(None, near.max(far))),
        ),
        Target::OfLimit(share) => (
            format!("{}, {:.0}% of the limit", times(1.0), share * 100.0),
            both([reaches(None, 1.0), cell.of_limit().map(|ours| ours >= share)]),
        ),
        Target::Value(value) => {
            (show(value), cell.value(WEFT).map(|ours| cell.unit.ratio(ours, value) >= 1.0))
        }
        Target::Within(margin) => (
            format!("within {}", show(margin)),
            cell.value(WEFT).zip(cell.best_peer()).map(|(ours, peer)| ours - peer.1 <= margin),
        ),
    }
}

fn means(rows: &[&Row], results: &Results) -> String {
    let mut lines: Vec<Vec<String>> = Vec::new();
    for mean @ (name, target) in rows.iter().filter_map(|row| row.mean.as_ref()) {
        let members = || rows.iter().filter(|row| row.mean.as_ref() == Some(mean));
        let ratios = |distance| -> Vec<f64> {
            let cells = members().flat_map(|row| results.row(&row.name));
            cells.filter_map(|cell| cell.ratio(distance)).collect()
        };
        let all = ratios(None);
        if all.is_empty() || lines.iter().any(|line| line[0] == *name) {
            continue;
        }
        let of = |ratios: &[f64]| {
            (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
        };
        let [near, far] = [Distance::Near, Distance::Far].map(|at| match ratios(Some(at)) {
            none if none.is_empty() => String::new(),
            some => format!("{} ({} cells)", times(of(&some)), some.len()),
        });
        let (count, met) = (all.len().to_string(), verdict(of(&all) >= *target));
        lines.push(vec![name.clone(), count, times(of(&all)), near, far, times(*target), met]);
    }
    let heading = ["Geometric mean", "Cells", "Ratio", "Near", "Far", "Target", "Met"];
    if lines.is_empty() { String::new() } else { markdown(&heading, &lines) + "\n" }
}

fn cache_lines(rows: &[&Row], results: &Results) -> String {
    let cells = rows.iter().flat_map(|row| results.row(&row.name));
    let rounds: Vec<_> = cells.flat_map(|cell| &cell.rounds).collect();
    let state = |name, distance| {
        let some: Vec<_> =
            rounds.iter().filter(|round| round.distance() == Some(distance)).collect();
        match median(some.iter().flat_map(|round| round.cache_line_ns.iter().copied())) {
            Some(time) => format!("{name} ({time:.0} ns) in {}", some.len()),
            None => format!("{name} in none"),
        }
    };
    format!(
        "The cores are near when a cache line crosses in under {NEAR_NS} ns. Of {} comparisons they \
         were {} and {}, and moved during the rest.\n",
        rounds.len(),
        state("near", Distance::Near),
        state("far", Distance::Far),
    )
}

fn markdown(heading: &[&str], lines: &[Vec<String>]) -> String {
    let width = |column: usize| {
        lines.iter().map(|line| line[column].len()).fold(heading[column].len(), usize::max)
    };
    let widths: Vec<_> = (0..heading.len()).map(width).collect();
    let heading = heading.iter().map(|name| (*name).to_owned()).collect();
    let rule = widths.iter().map(|width| "-".repeat(*width)).collect();
    let pad = |line: &Vec<String>| {
        let columns = line.iter().zip(&widths).map(|(text, width)| format!("| {text:<width$} "));
        columns.collect::<String>() + "|\n"
    };
    [&heading, &rule].into_iter().chain(lines).map(pad).collect()
}

fn verdict(met: bool) -> String {
    if met { "yes" } else { "**no**" }.into()
}

fn times(ratio: f64) -> String {
    scaled(ratio, &["x"])
}

pub fn size(bytes: usize) -> String {
    let unit = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(2) };
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB"][unit])
}

/// A rate of large messages reads best in bytes.
pub fn quantity(value: f64, unit: Unit, size: usize) -> String {
    match unit {
        Unit::Nanoseconds => scaled(value, &[" ns", " us", " ms", " s"]),
        Unit::PerSecond if size >= 1024 => quantity(value * size as f64, Unit::BytesPerSecond, 0),
        Unit::PerSecond => scaled(value, &["/s", " k/s", " M/s"]),
        Unit::BytesPerSecond => scaled(value, &[" B/s", " kB/s", " MB/s", " GB/s", " TB/s"]),
        Unit::Bytes => scaled(value, &[" B", " kB", " MB", " GB"]),
        Unit::Load | Unit::Share => scaled(value, &["%"]),
        Unit::Factor => times(value),
    }
}

fn scaled(value: f64, units: &[&str]) -> String {
    let steps = ((value.log10() / 3.0) as usize).min(units.len() - 1);
    let value = value / 1000_f64.powi(steps as i32);
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}{}", units[steps])
}
