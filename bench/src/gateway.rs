//! `gateway`: each method, one call at a time, over gRPC and as JSON, with few and with many requests stored.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, from_value, json};
use stagehost_testbed::{Kind, Setup, TOKEN};

use crate::daemon::Daemon;
use crate::{Figure, pipeline};

const CALLS: u32 = 101;
const WAVE: u32 = 250;
const SERVICE: &str = "uber.submitqueue.gateway.SubmitQueueGateway";

/// Calls a method by its name, with the generated client.
macro_rules! over_grpc {
    ($client:expr, $name:expr, $request:expr, $($own:literal => $method:ident,)*) => {
        match $name {
            $($own => drop($client.$method(tonic::Request::new(from_value($request)?)).await?),)*
            other => anyhow::bail!("there is no method {other}"),
        }
    };
}

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(setup, store, pipeline::CONFIG).await?;
    let http = reqwest::Client::builder().no_proxy().build()?;
    let (mut figures, mut landed, mut fresh) = (Vec::new(), 0, 1_000_000..);
    for stored in [WAVE, 100 * WAVE] {
        while landed < stored {
            pipeline::land_all(&daemon, (landed..landed + WAVE).map(|own| ("q", own))).await?;
            daemon.settled().await?;
            landed += WAVE;
        }
        for protocol in ["grpc", "json"] {
            // What was just written would all be in memory.
            daemon.host.stop().await?;
            daemon.host.run().await?;
            let mut times = requests(stored, 0).map(|(name, _)| (name, Vec::new()));
            for fresh in fresh.by_ref().take(CALLS as usize) {
                let requests = requests(stored, fresh);
                for ((name, request), (_, times)) in requests.into_iter().zip(&mut times) {
                    let started = Instant::now();
                    if protocol == "json" {
                        let url = format!("http://{}/{SERVICE}/{name}", daemon.host.address);
                        let sent = http.post(url).bearer_auth(TOKEN).json(&request).send().await?;
                        sent.error_for_status()?.json::<Value>().await?;
                    } else {
                        call(&daemon, name, request).await?;
                    }
                    times.push(started.elapsed().as_secs_f64() * 1000.0);
                }
                daemon.settled().await?;
            }
            let name = |method| format!("gateway-{stored}-{protocol} {method}");
            figures.extend(times.map(|(method, times)| Figure::new(&name(method), "ms", times)));
        }
    }
    Ok(figures)
}

/// Each asks about another request. Those that start work come last.
fn requests(stored: u32, fresh: u32) -> [(&'static str, Value); 9] {
    let any = || fastrand::u32(1..stored);
    let by_id = || json!({ "queue": "q", "sqid": format!("q/{}", any()) });
    let by_uri = || json!({ "queue": "q", "changeUri": pipeline::uri(any()) });
    [
        ("Ping", json!({})),
        ("ListQueues", json!({})),
        ("GetRequestSummaryByID", by_id()),
        ("GetRequestHistoryByID", by_id()),
        ("GetRequestSummaryByChangeURI", by_uri()),
        ("GetRequestHistoryByChangeURI", by_uri()),
        ("List", json!({ "queue": "q", "receivedBeforeMs": i64::MAX, "pageSize": 200 })),
        ("Cancel", by_id()),
        ("Land", json!({ "queue": "q", "change": { "uris": [pipeline::uri(fresh)] } })),
    ]
}

async fn call(daemon: &Daemon, name: &str, request: Value) -> Result<()> {
    over_grpc!(
        daemon.host.client.gateway(), name, request,
        "Ping" => ping,
        "ListQueues" => list_queues,
        "GetRequestSummaryByID" => get_request_summary_by_id,
        "GetRequestHistoryByID" => get_request_history_by_id,
        "GetRequestSummaryByChangeURI" => get_request_summary_by_change_uri,
        "GetRequestHistoryByChangeURI" => get_request_history_by_change_uri,
        "List" => list,
        "Cancel" => cancel,
        "Land" => land,
    );
    Ok(())
}
