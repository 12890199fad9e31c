//! Seeded runs of the engine, against a model that handles one message at a time.
//!
//! The host gets so little memory that messages, partitions and scopes all have to take turns in it.
//! Crashes, pauses and deploys come in between, and must make no difference.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};
use stagehost_api::admin::PublishRequest;
use stagehost_testbed::Kind;

use crate::support::*;

const ROUNDS: usize = 4;
const MESSAGES_PER_ROUND: usize = 700;

/// The names that each stage saw, in order, by stage, scope, partition and whether they were dead letters.
type Journals = BTreeMap<(String, String, String, bool), Vec<String>>;

#[derive(Default)]
struct Model {
    journals: Journals,
    /// By topic, scope and partition.
    ids: HashSet<[String; 4]>,
}

impl Model {
    fn publish(&mut self, PublishRequest { scope, partition, id, payload, .. }: &PublishRequest) {
        let task: Value = payload.parse().unwrap();
        let mut is_new = |topic: &str, scope: &str, id: Option<&str>| {
            id.is_none_or(|id| self.ids.insert([topic, scope, partition, id].map(str::to_owned)))
        };
        let mut see = |stage: &str, scope: &str, is_dead| {
            let journal =
                self.journals.entry((stage.into(), scope.into(), partition.clone(), is_dead));
            journal.or_default().push(task["name"].as_str().unwrap().into());
        };
        if !is_new("work", scope, Some(id)) {
            return;
        } else if task["reject_in"].is_string() {
            return see("second", scope, true);
        }
        (0..=task["hold"]["times"].as_u64().unwrap_or(0)).for_each(|_| see("first", scope, false));
        let (forward, to) = (&task["forward"], task["forward"]["scope"].as_str().unwrap_or(scope));
        for _ in 0..forward["count"].as_u64().unwrap_or(0) {
            if is_new("work.next", to, forward["id"].as_str()) {
                see("second", to, false);
            }
        }
    }
}

fn any_message(random: &mut fastrand::Rng, name: String) -> PublishRequest {
    // A few long partitions, one scope with many, and many scopes.
    let (scope, partition) = match random.u8(..10) {
        0..2 => ("deep".to_owned(), random.u32(..3)),
        2..8 => ("wide".to_owned(), random.u32(..1500)),
        _ => (format!("s{}", random.u32(..120)), 0),
    };
    let (id, far) = (
        random.bool().then(|| random.u8(..40).to_string()),
        random.bool().then(|| format!("{scope}.far")),
    );
    let payload = match random.u8(..20) {
        0 => json!({ "name": name, "reject_in": "first" }),
        1..4 => {
            json!({ "name": name, "hold": { "times": random.u8(1..3), "delay_ms": random.u8(..) } })
        }
        4..12 => {
            json!({ "name": name, "forward": { "count": random.u8(1..3), "scope": far, "id": id } })
        }
        _ => json!({ "name": name }),
    };
    let (pipeline, topic, id) = ("probe".into(), "work".into(), random.u16(..200).to_string());
    PublishRequest {
        pipeline,
        scope,
        topic,
        partition: partition.to_string(),
        id,
        payload: payload.to_string(),
        delay_ms: 0,
    }
}

async fn behaves_as_the_model(kind: Kind, hosts: usize, seed: u64) {
    let (probe, mut random) = (Probe::new(), fastrand::Rng::with_seed(seed));
    let Some(mut cluster) =
        Cluster::of_probe(kind, &probe, hosts, "memory_mib = 1\nlease = '1m'\n").await
    else {
        return;
    };
    let mut model = Model::default();
    for round in 0..ROUNDS {
        let (host, paused) = (
            &cluster.hosts[random.usize(..hosts)],
            ["first", "first", "second"][random.usize(..3)],
        );
        let mut by_partition = BTreeMap::<_, Vec<_>>::new();
        for number in 0..MESSAGES_PER_ROUND {
            let message = any_message(&mut random, format!("{round}-{number}"));
            model.publish(&message);
            by_partition
                .entry((message.scope.clone(), message.partition.clone()))
                .or_default()
                .push(message);
        }
        host.pause(paused).await;
        futures::future::join_all(by_partition.into_values().map(async |messages| {
            for message in messages {
                host.client.admin().publish(message).await.unwrap();
            }
        }))
        .await;
        if round % 2 == 1 {
            host.ok("stage resume first").await;
            host.ok("stage resume second").await;
            host.deploy(&format!("n{round}"), "").await;
        }
        if random.bool() {
            let victim = &mut cluster.hosts[random.usize(..hosts)];
            victim.kill();
            victim.run().await;
        }
    }
    let is_empty = async || {
        cluster.hosts[0]
            .sql("SELECT seq FROM deliveries UNION SELECT seq FROM inbox")
            .await
            .is_empty()
    };
    until("every message to be settled", is_empty).await;

    let query =
        "SELECT state_key, scope, value FROM state WHERE state_key LIKE '%/journal/%' ORDER BY 1";
    let mut journals = Journals::new();
    for row in cluster.database.connect().await.unwrap().rows(query).await.unwrap() {
        let (stage, entry) = (row[0].split_once('/').unwrap().0, row[2].parse::<Value>().unwrap());
        let key = (
            stage.into(),
            row[1].clone(),
            entry["partition"].as_str().unwrap().into(),
            entry["failure"].is_object(),
        );
        journals.entry(key).or_default().push(entry["name"].as_str().unwrap().into());
    }
    for key in journals.keys().chain(model.journals.keys()) {
        assert_eq!(journals.get(key), model.journals.get(key), "seed {seed}: {key:?}");
    }
}

#[tokio::test]
async fn one_host_on_sqlite() {
    for seed in 1..=2 {
        behaves_as_the_model(Kind::Sqlite, 1, seed).await;
    }
}

#[tokio::test]
async fn two_hosts_on_mariadb() {
    behaves_as_the_model(Kind::MariaDb, 2, 3).await;
}

#[tokio::test]
async fn two_hosts_on_postgres() {
    behaves_as_the_model(Kind::Postgres, 2, 4).await;
}
