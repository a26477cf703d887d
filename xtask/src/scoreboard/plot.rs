//! Latency and throughput by size, as SVG with logarithmic axes.

use super::{
    results::{Cell, Results},
    rig::Transport,
    row::{LIMIT, Unit, WEFT},
    table,
};

const WIDTH: f64 = 370.0;
const HEIGHT: f64 = 220.0;
/// The axis of sizes, in powers of two.
const BITS: (f64, f64) = (3.0, 26.0);
const LINES: [(&str, &str); 4] = [
    (LIMIT, r##"stroke="#777" stroke-dasharray="5 4""##),
    ("MPICH/libfabric", r##"stroke="#009e73" stroke-width="1.5""##),
    ("UCX", r##"stroke="#d55e00" stroke-width="1.5""##),
    (WEFT, r##"stroke="#0072b2" stroke-width="2.5""##),
];

pub fn render(results: &Results) -> String {
    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 610" font-family="sans-serif" font-size="12">
<rect width="960" height="610" fill="white"/>
"#,
    );
    for (index, (who, style)) in LINES.iter().rev().enumerate() {
        let x = 230 + 140 * index;
        svg += &format!(
            "<path d=\"M{x} 18h26\" {style}/><text x=\"{}\" y=\"22\">{who}</text>\n",
            x + 32
        );
    }
    let tests = [
        ("latency", "one-way time (lower is better)", Unit::Nanoseconds),
        ("stream", "stream throughput (higher is better)", Unit::BytesPerSecond),
    ];
    for (down, transport) in Transport::ALL.map(Transport::name).into_iter().enumerate() {
        for (across, (test, title, unit)) in tests.into_iter().enumerate() {
            let row = format!("{transport}/{test}");
            let cells: Vec<_> = results.row(&row).filter(|cell| cell.size >= 8).collect();
            svg += &format!(
                "<g transform=\"translate({} {})\">\n<text y=\"-10\" font-weight=\"bold\">{transport}: {title}</text>\n{}</g>\n",
                85 + 475 * across,
                65 + 285 * down,
                panel(&cells, unit)
            );
        }
    }
    svg + "</svg>\n"
}

fn panel(cells: &[&Cell], unit: Unit) -> String {
    let points = |who: &'static str| {
        cells.iter().filter_map(move |cell| {
            let scale = if unit == Unit::BytesPerSecond { cell.size as f64 } else { 1.0 };
            Some(((cell.size as f64).log2(), (cell.value(who)? * scale).log10()))
        })
    };
    let values = || LINES.iter().flat_map(|(who, _)| points(who)).map(|(_, value)| value);
    let Some((low, high)) = values().reduce(f64::min).zip(values().reduce(f64::max)) else {
        return "<text y=\"20\">not measured</text>\n".into();
    };
    let (low, high) = (low.floor(), high.floor() + 1.0);
    let x = |bits: f64| (bits - BITS.0) / (BITS.1 - BITS.0) * WIDTH;
    let y = |decade: f64| (high - decade) / (high - low) * HEIGHT;
    let mut svg = String::new();
    for decade in low as i32..=high as i32 {
        let label =
            table::quantity(10_f64.powi(decade), unit, 0).replace(".00", "").replace(".0", "");
        let y = y(decade.into());
        svg += &format!("<path d=\"M0 {y:.1}h{WIDTH}\" stroke=\"#ddd\"/>");
        svg += &format!("<text x=\"-6\" y=\"{:.1}\" text-anchor=\"end\">{label}</text>\n", y + 4.0);
    }
    for bits in [3, 8, 12, 16, 20, 26] {
        let (x, label) = (x(bits.into()), table::size(1 << bits));
        svg += &format!("<path d=\"M{x:.1} 0v{HEIGHT}\" stroke=\"#ddd\"/>");
        svg += &format!(
            "<text x=\"{x:.1}\" y=\"{}\" text-anchor=\"middle\">{label}</text>\n",
            HEIGHT + 17.0
        );
    }
    for (who, style) in LINES {
        let line: Vec<_> =
            points(who).map(|(bits, value)| format!("{:.1},{:.1}", x(bits), y(value))).collect();
        svg += &format!("<polyline points=\"{}\" fill=\"none\" {style}/>\n", line.join(" "));
    }
    svg
}
