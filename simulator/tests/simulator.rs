//! The simulator against theory, and the rivals against what their algorithms must do.

use merge_queue_model::Settings;
use stagehost_simulator::*;

const PLAIN: Synthetic = Synthetic {
    arrivals: Arrivals::Steady(3.0),
    median_minutes: 10.0,
    batch_time: BatchTime::Slowest,
    bad: 0.0,
    flaky: 0.0,
    pairs: 0.0,
    has_lanes: false,
};

fn workloads(synthetic: Synthetic, seeds: u64) -> Vec<Workload> {
    (0..seeds).map(|seed| Workload { tick_ms: 0, ..synthetic.workload(seed) }).collect()
}

#[test]
fn the_report_set_stays_as_it_was_drawn() {
    let cells: String = grid::reported().iter().map(|cell| format!("{cell}\n")).collect();
    expect_test::expect_file!["../report-set.txt"].assert_eq(&cells);
    assert!(grid::for_tuning().iter().all(|cell| !grid::reported().contains(cell)));
}

/// Pollaczek and Khinchine's formula for one server with Poisson arrivals.
#[test]
fn the_serial_queue_waits_as_queueing_theory_says() {
    for per_hour in [1.0, 3.0, 4.0] {
        let synthetic = Synthetic { arrivals: Arrivals::Steady(per_hour), ..PLAIN };
        let (mean, mean_square) = (10.0 * 0.125_f64.exp(), 100.0 * 0.5_f64.exp());
        let expected =
            mean + per_hour / 60.0 * mean_square / (2.0 * (1.0 - synthetic.offered_load()));
        let (_, runs, _) = Rival::best_of(&[Rival::Serial], &workloads(synthetic, 400), 1);
        let found = runs.mean(|run| run.turnaround_mean).value;
        assert!(
            (found / expected - 1.0).abs() < 0.03,
            "{per_hour} an hour: {found}, not {expected}"
        );
        assert!(!runs.is_unbounded());
    }
}

#[test]
fn an_overloaded_serial_queue_is_unbounded_and_lands_one_change_per_build() {
    let (_, runs, _) = Rival::best_of(
        &[Rival::Serial],
        &workloads(Synthetic { arrivals: Arrivals::Steady(6.0), ..PLAIN }, 20),
        1,
    );
    let landed = runs.mean(|run| run.landed_per_hour).value;
    assert!(
        runs.is_unbounded() && (landed / (6.0 / 0.125_f64.exp()) - 1.0).abs() < 0.02,
        "{landed}"
    );
}

#[test]
fn about_half_the_changes_overlap_one_in_flight() {
    for per_hour in [15.0, 60.0, 300.0] {
        let Workload { changes, .. } =
            Synthetic { arrivals: Arrivals::Steady(per_hour), has_lanes: true, ..PLAIN }
                .workload(1);
        let later: std::collections::BTreeSet<_> =
            pairs_in_flight(&changes).into_iter().map(|(_, later)| later).collect();
        let share = later.len() as f64 / changes.len() as f64;
        assert!((0.42..0.56).contains(&share), "{per_hour} an hour: {share}");
    }
}

#[test]
fn without_flakes_no_rival_rejects_a_good_change_or_lands_a_bad_one() {
    for has_lanes in [false, true] {
        let workloads = workloads(Synthetic { bad: 0.1, pairs: 0.2, has_lanes, ..PLAIN }, 3);
        for rival in Rival::ALL {
            let (_, runs, settings) = Rival::best_of(&[rival], &workloads, 4);
            assert!(
                runs.0.iter().all(|run| run.good_rejected + run.red_tips == 0.0),
                "{rival:?} {settings}"
            );
            assert!(!runs.is_unbounded(), "{rival:?} {settings}");
        }
    }
}

fn ours(workloads: &[Workload], workers: usize) -> Runs {
    let (max_batch, retries) = (Settings::GOOD_MAX_BATCH, Settings::GOOD_RETRIES);
    Runs::of(workloads, workers, |workload| {
        Box::new(Stagehost::new(workload, workers, max_batch, retries))
    })
}

#[test]
fn with_one_worker_and_no_batches_ours_is_the_serial_queue() {
    let workloads = workloads(PLAIN, 5);
    let own = Runs::of(&workloads, 1, |workload| Box::new(Stagehost::new(workload, 1, 1, 0)));
    assert_eq!(own.against(&Rival::best_of(&[Rival::Serial], &workloads, 1).1), [0.0; 5]);
}

#[test]
fn ours_lands_nothing_bad_and_seldom_rejects_a_good_change() {
    for (flaky, has_lanes, workers) in
        [(0.0, false, 2), (0.0, true, 9), (0.1, false, 9), (0.1, true, 2)]
    {
        let synthetic = Synthetic {
            arrivals: Arrivals::Steady(8.0),
            bad: 0.1,
            pairs: 0.04,
            flaky,
            has_lanes,
            ..PLAIN
        };
        let runs = ours(&workloads(synthetic, 4), workers);
        assert_eq!(runs.mean(|run| run.red_tips).value, 0.0);
        assert!(runs.mean(|run| run.good_rejected).value <= flaky / 20.0, "{runs:?}");
    }
}

#[test]
fn batches_carry_a_load_that_the_workers_could_not_build_singly() {
    for has_lanes in [false, true] {
        let synthetic =
            Synthetic { arrivals: Arrivals::Steady(30.0), bad: 0.01, has_lanes, ..PLAIN };
        assert!(
            synthetic.offered_load() > 5.0 && !ours(&workloads(synthetic, 4), 4).is_unbounded()
        );
    }
}

#[test]
fn one_lanes_backlog_does_not_hold_up_the_others() {
    let change = |number: i64| Change {
        arrival_ms: number,
        build_ms: 600_000,
        is_bad: number % 2 == 0,
        lanes: vec![u32::from(number == 999)],
        foes: Vec::new(),
    };
    let changes = (0..1000).map(change).collect();
    let workload = Workload {
        changes,
        measured_ms: 999..1000,
        end_ms: 6_000_000,
        tick_ms: 1000,
        ..Workload::default()
    };
    assert!(ours(&[workload], 4).0[0].turnaround_p95 < 45.0);
}

/// Among flakes and pairs, results can add up to a front that every plan takes for settled.
#[test]
fn the_queue_never_stands_still() {
    struct Watched(Stagehost, usize, i64);
    impl Policy for Watched {
        fn react(&mut self, world: &mut World) {
            self.0.react(world);
            let ended = (0..world.arrived).filter(|&change| world.has_ended(change)).count();
            if ended > self.1 || ended == world.arrived {
                (self.1, self.2) = (ended, world.now_ms);
            }
            assert!(world.now_ms - self.2 < 6 * HOUR_MS as i64, "nothing has ended for hours");
        }
    }
    let synthetic =
        Synthetic { arrivals: Arrivals::Steady(40.0), bad: 0.1, flaky: 0.1, pairs: 0.04, ..PLAIN };
    Runs::of(&workloads(synthetic, 6), 24, |workload| {
        Box::new(Watched(Stagehost::new(workload, 24, 32, 2), 0, 0))
    });
}
