//! Where messages go: `stagehost topic bindings`, `consumers` and `route`, and `stagehost bridges`.

use anyhow::Result;
use clap::Subcommand;
use stagehost_api::admin::{
    Bridge, ListBridgesRequest, ListRoutesRequest, ListRoutesResponse, Route,
};

use super::Connection;
use crate::terminal::{elapsed, line, now_ms, report, table};

#[derive(Subcommand)]
pub enum Command {
    /// Show each exchange's bindings, and the topics that they match.
    Bindings { pipeline: Option<String> },
    /// Show each stage's queues, tags and topics.
    Consumers { pipeline: Option<String> },
    /// Show where a routing key would go.
    Route {
        key: String,
        #[arg(long)]
        pipeline: Option<String>,
    },
}

impl Command {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        let (Self::Bindings { pipeline }
        | Self::Consumers { pipeline }
        | Self::Route { pipeline, .. }) = &self;
        let (mut pipeline, mut key) = (pipeline.as_deref(), None);
        if let Self::Route { key: given, .. } = &self {
            // As `publish` and `peek` take it.
            let parts = given.split_once('/').filter(|_| pipeline.is_none());
            (pipeline, key) =
                parts.map_or((pipeline, Some(&**given)), |(own, key)| (Some(own), Some(key)));
        }
        let request = ListRoutesRequest {
            pipeline: pipeline.unwrap_or_default().into(),
            key: key.map(Into::into),
        };
        let mut routes = daemon.client.admin().list_routes(request).await?.into_inner().routes;
        match self {
            Self::Bindings { .. } => {
                routes.retain(|route| !route.exchange.is_empty());
                routes.sort_by_key(|own| {
                    [own.pipeline.clone(), own.exchange.clone(), own.queue.clone()]
                });
            }
            Self::Consumers { .. } => routes.retain(|route| route.kind == "stage"),
            Self::Route { .. } => {}
        }
        let listed = ListRoutesResponse { routes };
        report(daemon.as_json, &listed, || match (&self, &listed.routes[..]) {
            (Self::Bindings { .. }, []) => "No queue is bound to an exchange.".to_owned(),
            (Self::Bindings { .. }, routes) => bindings(routes),
            (Self::Consumers { .. }, routes) => consumers(routes),
            (Self::Route { .. }, routes) => destinations(key.unwrap_or_default(), routes),
        })
    }
}

fn bindings(routes: &[Route]) -> String {
    let row = |own: &Route| {
        cells([
            &own.pipeline,
            &own.exchange,
            &own.exchange_type,
            &own.binding,
            &own.queue,
            &own.topics.join(" "),
        ])
    };
    table(["PIPELINE", "EXCHANGE", "TYPE", "BINDING", "QUEUE", "TOPICS"], routes.iter().map(row))
}

fn consumers(routes: &[Route]) -> String {
    let queues =
        routes.chunk_by(|a, b| [&a.pipeline, &a.to, &a.queue] == [&b.pipeline, &b.to, &b.queue]);
    let row = |routes: &[Route]| {
        let topics =
            std::collections::BTreeSet::from_iter(routes.iter().flat_map(|own| own.topics.clone()));
        let Route { pipeline, to, queue, tag, .. } = &routes[0];
        cells([pipeline, to, queue, tag, &Vec::from_iter(topics).join(" ")])
    };
    table(["PIPELINE", "STAGE", "QUEUE", "TAG", "TOPICS"], queues.map(row))
}

fn destinations(key: &str, routes: &[Route]) -> String {
    if routes.is_empty() {
        return format!("Nothing takes `{}`.", line(key));
    }
    let row = |own: &Route| {
        let to = format!("{} {}", own.kind, own.to);
        cells([&own.pipeline, &own.exchange, &own.binding, &own.queue, to.trim_end()])
    };
    let text = table(["PIPELINE", "EXCHANGE", "BINDING", "QUEUE", "TO"], routes.iter().map(row));
    match routes.iter().any(|own| own.topics.iter().any(|own| own == key)) {
        true => text,
        false => format!(
            "{text}\nThat is if `{}` were a topic of those exchanges. It is none yet.",
            line(key)
        ),
    }
}

fn cells<const N: usize>(texts: [&str; N]) -> [String; N] {
    texts.map(|text| if text.is_empty() { "-".to_owned() } else { line(text) })
}

pub async fn bridges(daemon: &Connection) -> Result<()> {
    let listed = daemon.client.admin().list_bridges(ListBridgesRequest {}).await?.into_inner();
    let row = |own: &Bridge| {
        let moved = match own.receive.is_empty() {
            true => format!(
                "{} sent, {} of them swept",
                own.sent_happy + own.sent_by_sweep,
                own.sent_by_sweep
            ),
            false => format!("{} received", own.received),
        };
        let waiting = match own.pending {
            0 => "0".to_owned(),
            count => format!("{count}, for {}", elapsed(own.oldest_created_at_ms, now_ms())),
        };
        cells([
            &own.name,
            &own.pipeline,
            &moved,
            &waiting,
            &own.dead_letters.to_string(),
            &own.trouble,
        ])
    };
    report(daemon.as_json, &listed, || match listed.bridges.is_empty() {
        true => "There are no bridges; add one as [bridges.NAME] in stagehost.toml.".to_owned(),
        false => table(
            ["BRIDGE", "PIPELINE", "MOVED", "WAITING", "DEAD", "TROUBLE"],
            listed.bridges.iter().map(row),
        ),
    })
}
