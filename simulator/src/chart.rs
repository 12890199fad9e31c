//! Delay against workers, as SVG.

use std::io::Error;

use plotters::prelude::*;

use crate::{OURS, Rival, Row};

/// Okabe and Ito's, which people with any common colour blindness can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 0, 0),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
];

const FONT: (&str, u32) = ("sans-serif", 16);

/// A budget at which a queue grows without bound has no point.
pub fn chart(rows: &[Row]) -> Result<String, Error> {
    let mut svg = String::new();
    draw(rows, &SVGBackend::with_string(&mut svg, (760, 460)).into_drawing_area())
        .map_err(Error::other)?;
    Ok(svg)
}

fn draw(
    rows: &[Row],
    area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
) -> Result<(), DrawingAreaErrorKind<Error>> {
    let bounded = || rows.iter().filter(|row| !row.is_unbounded);
    let span = |values: &mut dyn Iterator<Item = f64>| {
        values.fold((f64::MAX, 1.0), |(low, high), own| (low.min(own), own.max(high)))
    };
    let (fewest, most) = span(&mut rows.iter().map(|row| row.workers as f64));
    let (shortest, longest) = span(&mut bounded().map(|row| row.delay_p95.value));
    let workers = (fewest / 1.1..most * 1.1).log_scale().with_key_points(
        rows.iter().filter(|row| row.policy == OURS).map(|row| row.workers as f64).collect(),
    );
    let (low, high) = (shortest.min(longest) / 1.5, longest * 1.5);
    let marks = (0..6).flat_map(|power| [1.0, 2.0, 5.0].map(|own| own * 10_f64.powi(power)));
    let delays = (low..high)
        .log_scale()
        .with_key_points(marks.filter(|mark| (low..high).contains(mark)).collect());
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(workers, delays)?;
    let whole = |value: &f64| format!("{value:.0}");
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("workers")
        .y_desc("p95 delay, in minutes")
        .label_style(FONT)
        .bold_line_style(BLACK.mix(0.1));
    mesh.x_label_formatter(&whole).y_label_formatter(&whole).draw()?;
    for (policy, colour) in [OURS].into_iter().chain(Rival::ALL.map(Rival::name)).zip(COLOURS) {
        let points: Vec<_> = bounded()
            .filter(|row| row.policy == policy)
            .map(|row| (row.workers as f64, row.delay_p95.value))
            .collect();
        let style = colour.filled().stroke_width(if policy == OURS { 3 } else { 2 });
        let label =
            if points.is_empty() { format!("{policy} (unbounded)") } else { policy.to_owned() };
        let line = chart.draw_series(LineSeries::new(points, style).point_size(3))?;
        line.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(FONT)
        .background_style(WHITE.mix(0.85))
        .draw()?;
    area.present()
}
