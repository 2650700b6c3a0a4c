//! Draws a sweep as SVG: the hit ratio against the capacity, which is on a logarithmic axis.

use super::sweep::{Row, Sweep};
use std::fmt;

const WIDTH: f64 = 680.0;
const HEIGHT: f64 = 380.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = WIDTH - 44.0;
const TOP: f64 = 56.0;
const BOTTOM: f64 = HEIGHT - 52.0;
/// A capacity gets no label if it is closer than this to the previous label.
const LABEL_WIDTH: f64 = 64.0;

struct Series {
    name: &'static str,
    colour: &'static str,
    dashes: &'static str,
    ratio: fn(&Row) -> f64,
}

const SERIES: [Series; 3] = [
    Series { name: "optimum", colour: "#777777", dashes: "5 4", ratio: |row| row.optimum },
    Series { name: "lru", colour: "#d55e00", dashes: "none", ratio: |row| row.lru },
    Series { name: "adaptive", colour: "#0072b2", dashes: "none", ratio: |row| row.adaptive },
];

pub struct Plot<'a>(pub &'a Sweep);

impl Plot<'_> {
    fn x(&self, row: &Row) -> f64 {
        let position = |row: &Row| f64::from(row.capacity_blocks).ln();
        let rows = &self.0.rows;
        let first = position(&rows[0]);
        let last = position(&rows[rows.len() - 1]);
        let share = if last > first { (position(row) - first) / (last - first) } else { 0.5 };
        LEFT + share * (RIGHT - LEFT)
    }

    /// Returns the distance between grid lines and the value of the top line, both in percent.
    fn grid(&self) -> (u32, u32) {
        let highest = self.0.rows.iter().map(|row| (100.0 * row.optimum).ceil() as u32).max();
        let highest = highest.unwrap_or(0).max(1);
        let step = [1, 2, 5, 10].into_iter().find(|step| 6 * step >= highest).unwrap_or(20);
        (step, highest.next_multiple_of(step))
    }

    fn y(&self, percent: f64) -> f64 {
        BOTTOM - percent / f64::from(self.grid().1) * (BOTTOM - TOP)
    }

    fn axes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (step, top) = self.grid();
        for percent in (0..=top).step_by(step as usize) {
            let y = self.y(percent.into());
            writeln!(f, r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#dddddd"/>"##)?;
            text(f, (LEFT - 10.0, y + 4.0), "end", format_args!("{percent}%"))?;
        }
        let mut labelled = f64::MIN;
        for (row, x) in self.0.rows.iter().map(|row| (row, self.x(row))) {
            if x - labelled >= LABEL_WIDTH {
                writeln!(f, r##"<path d="M{x:.1} {BOTTOM}v5" stroke="#777777"/>"##)?;
                text(f, (x, BOTTOM + 20.0), "middle", row.capacity_blocks)?;
                labelled = x;
            }
        }
        let nodes =
            if self.0.nodes > 1 { format!(", over {} nodes", self.0.nodes) } else { "".into() };
        let below = ((LEFT + RIGHT) / 2.0, HEIGHT - 10.0);
        text(f, below, "middle", format_args!("Capacity in blocks{nodes}"))?;
        text(f, (16.0, 28.0), "start", "Hit ratio")
    }

    fn line(&self, f: &mut fmt::Formatter<'_>, series: &Series, legend: f64) -> fmt::Result {
        let Series { name, colour, dashes, ratio } = series;
        let mut path = String::new();
        for row in &self.0.rows {
            let x = self.x(row);
            let y = self.y(100.0 * ratio(row));
            path += &format!("{}{x:.1} {y:.1}", if path.is_empty() { 'M' } else { 'L' });
            writeln!(f, r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)?;
        }
        write!(f, r#"<path d="{path}M{legend} 24h24" fill="none" stroke="{colour}" "#)?;
        writeln!(f, r#"stroke-width="2" stroke-dasharray="{dashes}"/>"#)?;
        text(f, (legend + 30.0, 28.0), "start", name)
    }
}

fn text(
    f: &mut fmt::Formatter<'_>,
    (x, y): (f64, f64),
    anchor: &str,
    words: impl fmt::Display,
) -> fmt::Result {
    writeln!(f, r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

impl fmt::Display for Plot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" "#)?;
        writeln!(f, r#"viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">"#)?;
        writeln!(f, "<title>Hit ratio by capacity</title>")?;
        writeln!(f, r#"<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>"#)?;
        self.axes(f)?;
        for (at, series) in (0..).zip(&SERIES) {
            self.line(f, series, RIGHT - 300.0 + 106.0 * f64::from(at))?;
        }
        writeln!(f, "</svg>")
    }
}
