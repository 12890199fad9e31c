//! `GET /metrics`. Every label comes from the wiring or from a fixed list, but for the names of a stage's own
//! counters, which the engine caps. So the number of series does not grow with use.

use std::fmt::{self, Debug};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use stagehost_engine::Engine;
use stagehost_engine::cluster::SHARDS;
use stagehost_engine::meters::{self, Ending};
use tonic::Code;

use crate::access::Caller;
use crate::methods::Methods;
use crate::{admin, connect};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The rest is wanted most when the database does not answer.
const FOR_DATABASE: Duration = Duration::from_secs(4);

type Labels = Vec<(&'static str, String)>;

pub(crate) struct CallMeters {
    calls: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram>,
    turned_away: Family<Labels, Counter>,
}

/// One metric, as it is at the scrape.
#[derive(Debug)]
struct Series<M> {
    name: &'static str,
    help: &'static str,
    rows: Vec<(Labels, M)>,
}

struct Scrape(Registry);

pub(crate) async fn scrape(
    State(methods): State<Arc<Methods>>,
    Extension(caller): Extension<Caller>,
) -> Response {
    if caller.is_limited() {
        return (
            StatusCode::FORBIDDEN,
            "metrics need a token that is not limited to some queues\n",
        )
            .into_response();
    }
    let (engine, mut scrape) = (&methods.host.engine, Scrape(Registry::with_prefix("stagehost")));
    let CallMeters { calls, seconds, turned_away } = &methods.meters;
    scrape.0.register("calls", "Calls that were let in, by their status", calls.clone());
    scrape.0.register("call_seconds", "How long calls took", seconds.clone());
    scrape.0.register(
        "turned_away",
        "Requests without a good token or role, or past the rate",
        turned_away.clone(),
    );
    scrape.0.register("commit_seconds", "How long commits took", engine.commit_seconds());
    scrape.host(engine);
    let is_behind = f64::from(methods.host.is_behind_files.load(Relaxed));
    scrape.gauge(
        "reload_refused",
        "Whether the last reload was refused",
        [(Vec::new(), is_behind)],
    );
    scrape.stages(engine);
    scrape.bridges(engine);
    let is_counted =
        tokio::time::timeout(FOR_DATABASE, scrape.stored(engine)).await == Ok(Some(()));
    scrape.gauge(
        "database_up",
        "Whether this host can use its database",
        [(Vec::new(), f64::from(is_counted))],
    );

    let mut body = String::new();
    match text::encode(&mut body, &scrape.0) {
        Ok(()) => ([(CONTENT_TYPE, OPEN_METRICS)], body).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

impl Default for CallMeters {
    fn default() -> Self {
        Self {
            calls: Family::default(),
            seconds: Family::new_with_constructor(meters::seconds),
            turned_away: Family::default(),
        }
    }
}

impl CallMeters {
    pub fn add(&self, method: &str, code: Code, took: Duration) {
        let mut own = labels([("method", method)]);
        self.seconds.get_or_create(&own).observe(took.as_secs_f64());
        own.push(("code", connect::describe(code).0.to_owned()));
        self.calls.get_or_create(&own).inc();
    }

    pub fn turn_away(&self, code: Code) {
        self.turned_away.get_or_create(&labels([("code", connect::describe(code).0)])).inc();
    }
}

impl Scrape {
    fn host(&mut self, engine: &Engine) {
        let (view, wiring) = (engine.view().borrow().clone(), engine.wiring());
        self.gauge(
            "build_info",
            "The daemon's version",
            [(labels([("version", env!("CARGO_PKG_VERSION"))]), 1.0)],
        );
        self.gauge("hosts", "Hosts on this database", [(Vec::new(), view.hosts.len() as f64)]);
        let (mut own, mut free) = (Vec::new(), Vec::new());
        // One that declares its scopes and has none needs no host.
        let used = wiring
            .pipelines
            .iter()
            .filter(|own| own.settings.scopes.as_ref().is_none_or(|all| !all.is_empty()));
        for pipeline in used.map(|own| &own.registry.name) {
            let owners = || view.owners.iter().filter(|(shard, _)| shard.pipeline == *pipeline);
            let held = owners().filter(|(_, host)| host.name == engine.host().name).count();
            own.push((labels([("pipeline", pipeline)]), held as f64));
            free.push((
                labels([("pipeline", pipeline)]),
                f64::from(SHARDS) - owners().count() as f64,
            ));
        }
        self.gauge("shards", "Shards that this host has leased", own);
        self.gauge("unowned_shards", "Shards that no host has leased", free);
    }

    fn stages(&mut self, engine: &Engine) {
        let (wiring, pauses, mut stages) = (engine.wiring(), engine.pauses(), Vec::new());
        for pipeline in wiring.running() {
            for (stage, slot) in pipeline.registry.stages.iter().zip(&*pipeline.slots()) {
                let id = (&*pipeline.registry.name, &*stage.name);
                let is_paused = pauses.iter().any(|own| (&*own.pipeline, &*own.stage) == id);
                let standing = slot.standing();
                let flags = [is_paused, standing.is_held, !slot.versions.note.is_empty()];
                stages.push((labels([("pipeline", id.0), ("stage", id.1)]), standing, flags));
            }
        }
        let with =
            |own: &Labels, name, value: &str| [own.clone(), labels([(name, value)])].concat();
        let endings = stages.iter().flat_map(|(own, standing, _)| {
            Ending::ALL
                .map(|ending| (with(own, "outcome", ending.word()), standing.meter.count(ending)))
        });
        self.counter("deliveries", "Deliveries and calls that a stage has finished", endings);
        let seconds =
            stages.iter().map(|(own, standing, _)| (own.clone(), standing.meter.seconds.clone()));
        self.add(
            "delivery_seconds",
            "How long they took, with any wait on the outside world",
            seconds,
        );
        let counted = stages.iter().flat_map(|(own, standing, _)| {
            standing.counters.iter().map(move |(name, count)| (with(own, "name", name), *count))
        });
        self.counter("stage_counts", "What a stage counts itself", counted);
        let flags = [
            ("stage_paused", "Whether it is paused anywhere"),
            ("stage_held", "Whether it is held for rejecting message after message"),
            ("stage_rolled_back", "Whether its last new version failed and was taken back"),
        ];
        for (place, (name, help)) in flags.into_iter().enumerate() {
            self.gauge(
                name,
                help,
                stages.iter().map(|(own, _, flags)| (own.clone(), f64::from(flags[place]))),
            );
        }
    }

    fn bridges(&mut self, engine: &Engine) {
        let wiring = engine.wiring();
        let meters = wiring
            .bridges
            .iter()
            .map(|(name, own)| (labels([("bridge", name)]), own.meter.lock().clone()));
        let meters: Vec<_> = meters.collect();
        let all = || meters.iter().cloned();
        self.counter(
            "bridge_sent",
            "Messages that were confirmed",
            all().map(|(of, own)| (of, own.sent_happy + own.sent_by_sweep)),
        );
        self.counter(
            "bridge_received",
            "Messages that came in",
            all().map(|(of, own)| (of, own.received)),
        );
        self.counter(
            "bridge_dead_letters",
            "Messages that it gave up on",
            all().map(|(of, own)| (of, own.dead_letters)),
        );
        self.gauge(
            "bridge_up",
            "Whether the last thing that it tried worked",
            all().map(|(of, own)| (of, f64::from(own.trouble.is_none()))),
        );
    }

    /// These are the same on every host.
    async fn stored(&mut self, engine: &Engine) -> Option<()> {
        let (stages, outbox) = (
            admin::counted_stages(engine, None).await.ok()?.stages,
            engine.outstanding().await.ok()?,
        );
        let age = |at_ms: i64| {
            if at_ms > 0 { (engine.now_ms() - at_ms).max(0) as f64 / 1000.0 } else { 0.0 }
        };
        let rows = stages.iter().map(|own| {
            let [pending, held, retrying, dead] =
                [own.pending, own.held, own.retrying, own.dead_letters].map(|own| own as f64);
            (
                labels([("pipeline", &own.pipeline), ("stage", &own.name)]),
                [pending, held, retrying, dead, age(own.oldest_at_ms)],
            )
        });
        let rows: Vec<_> = rows.collect();
        let names = [
            ("pending_messages", "Messages that a stage has not settled"),
            ("held_messages", "Those of them that it holds"),
            ("retrying_messages", "Those of them that failed and wait for another attempt"),
            ("dead_letters", "Stored messages that it gave up on"),
            ("lag_seconds", "The age of its oldest unsettled message, unless that is held"),
        ];
        for (place, (name, help)) in names.into_iter().enumerate() {
            self.gauge(name, help, rows.iter().map(|(of, values)| (of.clone(), values[place])));
        }
        let outbox = || outbox.iter().map(|own| (labels([("bridge", &own.class)]), own));
        self.gauge(
            "outbox_messages",
            "Messages that are yet to be sent",
            outbox().map(|(of, own)| (of, own.count as f64)),
        );
        self.gauge(
            "outbox_lag_seconds",
            "The age of the oldest",
            outbox().map(|(of, own)| (of, age(own.oldest_created_at_ms))),
        );
        Some(())
    }

    fn gauge(
        &mut self,
        name: &'static str,
        help: &'static str,
        rows: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        self.add(
            name,
            help,
            rows.into_iter().map(|(labels, value)| (labels, ConstGauge::new(value))),
        );
    }

    fn counter(
        &mut self,
        name: &'static str,
        help: &'static str,
        rows: impl Iterator<Item = (Labels, u64)>,
    ) {
        self.add(name, help, rows.map(|(labels, value)| (labels, ConstCounter::new(value))));
    }

    fn add<M>(
        &mut self,
        name: &'static str,
        help: &'static str,
        rows: impl Iterator<Item = (Labels, M)>,
    ) where
        M: EncodeMetric + Debug + Send + Sync + 'static,
    {
        self.0.register_collector(Box::new(Series { name, help, rows: rows.collect() }));
    }
}

impl<M: EncodeMetric + Debug + Send + Sync + 'static> Collector for Series<M> {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some((_, first)) = self.rows.first() else { return Ok(()) };
        let mut encoder =
            encoder.encode_descriptor(self.name, self.help, None, first.metric_type())?;
        self.rows
            .iter()
            .try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?))
    }
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}
