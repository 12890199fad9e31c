//! `scheduler`: the report set on virtual time. `planning` and `fidelity` check it on a real daemon.

pub mod fidelity;
pub mod planning;

use stagehost_simulator::grid::{self, Score};
use stagehost_simulator::{Estimate, Row};

use crate::Figure;

const SEEDS: u64 = 20;

/// Prints a line for each cell to standard error, as it takes a while.
pub fn measure() -> Vec<Figure> {
    eprintln!(
        "| Cell | Workers | Best rival | Ratio | All-knowing | p95 delay | Landed/h | Worker-minutes | Good rejected, % |"
    );
    let score = |cell: &grid::Cell| {
        let score = cell.score(SEEDS);
        eprintln!("| {cell} | {} | {} |", cell.workers(), columns(&score));
        score
    };
    let scores: Vec<_> = grid::reported().iter().map(score).collect();
    let figure = |name: &str, unit, samples| Figure {
        name: format!("scheduler{name}"),
        unit,
        samples,
        limits: Vec::new(),
    };
    let mean = |own: &dyn Fn(&Score) -> f64| Estimate::of(scores.iter().map(own)).value;
    let count = |is_so: &dyn Fn(&Score) -> bool| {
        vec![scores.iter().filter(|score| is_so(score)).count() as f64]
    };
    // The geometric mean over some cells, with the interval that the seeds give it.
    let ratio = |counts: &dyn Fn(&Score) -> bool| {
        let of_seed = |seed| {
            Estimate::of(
                scores.iter().filter(|score| counts(score)).map(|score| score.log_ratios[seed]),
            )
            .value
        };
        let Estimate { value, low, high } = Estimate::of((0..SEEDS as usize).map(of_seed)).exp();
        vec![low, value, high]
    };
    let all = ratio(&|_| true);
    let worker_minutes = |score: &Score| {
        (score.own.worker_minutes_per_landed / score.rival.worker_minutes_per_landed).ln()
    };
    vec![
        Figure {
            limits: vec![("the best rival's", vec![1.0])],
            ..figure("", "times", all.iter().map(|ratio| 1.0 / ratio).collect())
        },
        figure("-delay", "of rival", all),
        figure("-by-delay", "of rival", ratio(&|score| !score.rival.is_unbounded)),
        figure("-by-throughput", "of rival", ratio(&|score| score.rival.is_unbounded)),
        figure("-all-knowing", "of rival", vec![mean(&|score| score.all_knowing.ln()).exp()]),
        figure("-worker-minutes", "of rival", vec![mean(&worker_minutes).exp()]),
        figure("-cells-lost", "cells", count(&|score| score.ratio().value > 1.0)),
        figure("-cells-lost-by-a-tenth", "cells", count(&|score| score.ratio().value > 1.1)),
        figure("-good-rejected", "%", vec![100.0 * mean(&|score| score.own.good_rejected)]),
        figure(
            "-good-rejected-by-rival",
            "%",
            vec![100.0 * mean(&|score| score.rival.good_rejected)],
        ),
        figure(
            "-cells-rejecting-more",
            "cells",
            count(&|score| score.own.good_rejected > score.rival.good_rejected),
        ),
        figure(
            "-red-tips",
            "tips",
            vec![scores.iter().map(|score| score.own.red_tips * SEEDS as f64).sum()],
        ),
    ]
}

/// Ours comes first in each pair.
fn columns(score: &Score) -> String {
    let Estimate { value, low, high } = score.ratio();
    let both =
        |show: &dyn Fn(&Row) -> String| format!("{} / {}", show(&score.own), show(&score.rival));
    [
        score.rival.policy.to_owned(),
        format!("{value:.2} ({low:.2} to {high:.2})"),
        format!("{:.2}", score.all_knowing),
        both(&|row| {
            if row.is_unbounded { "∞".to_owned() } else { format!("{:.0}", row.delay_p95.value) }
        }),
        both(&|row| format!("{:.1}", row.landed_per_hour)),
        both(&|row| format!("{:.0}", row.worker_minutes_per_landed)),
        both(&|row| format!("{:.2}", 100.0 * row.good_rejected)),
    ]
    .join(" | ")
}
