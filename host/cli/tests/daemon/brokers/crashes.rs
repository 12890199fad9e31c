//! Killing the daemon at each step of each direction, and the broker in the middle of a flood.

use std::collections::HashSet;

use serde_json::{Value, json};
use stagehost_testbed::{BrokerKind, BrokerServer, Proxy, Session, Way};

use super::{broker, receiving, sending, tool};
use crate::support::*;

const FLOOD: usize = 100_000;

/// A queue of some kind, as the broker's own tools reach it.
struct Far {
    server: BrokerServer,
    /// The key of a bridge that names it.
    kind: &'static str,
}

async fn survives(broker_kind: BrokerKind, kind: &'static str) {
    let Some(server) = broker(broker_kind).await else { return };
    let far = Far { server, kind };
    each_step_out(&far).await;
    each_step_in(&far).await;
    a_flood(&far).await;
}

#[tokio::test]
async fn redis_lists() {
    survives(BrokerKind::Redis, "list").await;
}

#[tokio::test]
async fn redis_streams() {
    survives(BrokerKind::Redis, "stream").await;
}

#[tokio::test]
async fn rabbitmq() {
    survives(BrokerKind::RabbitMq, "queue").await;
}

impl Far {
    fn keys(&self, name: &str, port: u16) -> String {
        format!(
            "url = {:?}\n{} = '{name}'\nencoding = 'envelope'\n",
            self.server.url_at(port),
            self.kind
        )
    }

    async fn push(&self, number: u32, data: &str) {
        let line = match self.kind {
            "list" => "redis-cli -x LPUSH in",
            "stream" => "redis-cli -x XADD in * body",
            _ => {
                tool(&self.server, "amqp-declare-queue -d -q in", b"").await.unwrap();
                "amqp-publish -p -r in"
            }
        };
        let envelope = json!({ "message_id": data, "payload": { "number": number, "data": data } });
        tool(&self.server, line, envelope.to_string().as_bytes()).await;
    }

    async fn pop(&self) -> Option<Value> {
        let run = async |line: &str| {
            serde_json::from_slice::<Value>(&tool(&self.server, line, b"").await?).ok()
        };
        match self.kind {
            "list" => run("redis-cli RPOP out").await,
            "stream" => {
                let entry = run("redis-cli --json XRANGE out - + COUNT 1").await?;
                run(&format!("redis-cli XDEL out {}", entry[0][0].as_str()?)).await;
                entry[0][1][1].as_str()?.parse().ok()
            }
            _ => run("amqp-get -q out").await,
        }
    }

    /// What an acknowledgement has in it.
    fn ack(&self) -> &'static [u8] {
        match self.kind {
            "list" => b"LREM",
            "stream" => b"XACK",
            _ => b"\0\0\0\x0d\0\x3c\0\x50",
        }
    }
}

async fn each_step_out(far: &Far) {
    let proxy = Proxy::to(far.server.port).await.unwrap();
    let mut daemon =
        Daemon::relaying(&sending(&(far.keys("out", proxy.port) + "fresh = '2s'"))).await;
    let mut all = Vec::new();
    for step in ["uncommitted", "unsent", "unconfirmed", "undeleted"] {
        // This shows that it is connected.
        daemon.emit("p", 1, "before").await;
        daemon.sent().await;
        daemon.pause("relay").await;
        daemon.emit("p", 1, step).await;
        let refuse = |what| {
            format!(
                "CREATE TRIGGER refuse BEFORE {what} ON reminders BEGIN SELECT RAISE(ABORT, 'no'); END"
            )
        };
        let swallowed = match step {
            "uncommitted" | "undeleted" => {
                daemon.sql(&refuse(if step == "undeleted" { "DELETE" } else { "INSERT" })).await;
                None
            }
            "unsent" => Some(proxy.look_for(Way::ToServer, step.as_bytes(), true)),
            _ => Some(proxy.look_for(Way::ToHost, b"", true)),
        };
        let refusals = daemon.log().matches("the database failed").count();
        daemon.resume("relay").await;
        match swallowed {
            Some(swallowed) => swallowed.await.unwrap(),
            None => {
                until("a refusal", async || {
                    daemon.log().matches("the database failed").count() > refusals
                })
                .await
            }
        }
        if step == "unconfirmed" {
            until("it to arrive", async || {
                all.extend(far.pop().await);
                all.iter().any(|own: &Value| own["payload"]["data"] == step)
            })
            .await;
        }
        daemon.kill();
        proxy.cut();
        daemon.sql("DROP TRIGGER IF EXISTS refuse").await;
        daemon.run().await;
        daemon.sent().await;

        while let Some(envelope) = far.pop().await {
            all.push(envelope);
        }
        let ids: Vec<_> = all
            .iter()
            .filter(|own| own["payload"]["data"] == step)
            .map(|own| &own["message_id"])
            .collect();
        assert_eq!(HashSet::<&&Value>::from_iter(&ids).len(), 1, "{step}: {all:#?}");
        assert!(
            ids.len() > 1 || ["uncommitted", "unsent"].contains(&step),
            "{step} was not the step"
        );
    }
}

async fn each_step_in(far: &Far) {
    let proxy = Proxy::to(far.server.port).await.unwrap();
    let mut daemon = Daemon::relaying(&receiving("fourth", &far.keys("in", proxy.port))).await;
    for (number, step) in (1..).zip(["unreceived", "uncommitted", "unacknowledged"]) {
        let mut writer =
            Session::open(&format!("sqlite:{}", daemon.path(".stagehost/stagehost.db").display()))
                .await
                .unwrap();
        let reached = match step {
            "unreceived" => proxy.look_for(Way::ToHost, step.as_bytes(), true),
            "uncommitted" => {
                writer.sql("BEGIN IMMEDIATE").await.unwrap();
                proxy.look_for(Way::ToHost, step.as_bytes(), false)
            }
            _ => proxy.look_for(Way::ToServer, far.ack(), true),
        };
        far.push(number, step).await;
        reached.await.unwrap();
        daemon.kill();
        proxy.cut();
        writer.close().await.unwrap();
        let stored = daemon.sql(&format!("SELECT id FROM messages WHERE id = '{step}'")).await;
        assert_eq!(stored.len(), usize::from(step == "unacknowledged"), "{step} was not the step");

        let acknowledged = proxy.look_for(Way::ToServer, far.ack(), false);
        daemon.run().await;
        acknowledged.await.unwrap();
        daemon.received(1).await;
    }
    assert_eq!(daemon.state("count/").await, ["count/1=1", "count/2=1", "count/3=1"]);
}

/// One bridge sends into the queue that another receives from.
async fn a_flood(far: &Far) {
    let keys = far.keys("loop", far.server.port);
    let mut daemon =
        Daemon::relaying(&(sending(&(keys.clone() + "fresh = '2s'")) + &receiving("third", &keys)))
            .await;
    let arrived = async |daemon: &Daemon| {
        daemon.sql("SELECT COUNT(*) FROM messages WHERE kind = 1").await[0]
            .parse::<usize>()
            .unwrap()
    };
    for round in 0..20 {
        daemon.emit(&format!("p{round}"), FLOOD / 20, "x").await;
        if round == 7 || round == 14 {
            until("both directions to be busy", async || {
                arrived(&daemon).await > (round - 3) * FLOOD / 20
            })
            .await;
            daemon.emit(&format!("more{round}"), 5000, "x").await;
            daemon.bridge_when("out", |own| own.pending > 0).await;
        }
        if round == 7 {
            far.server.crash();
            daemon.bridge_when("in", |own| !own.trouble.is_empty()).await;
            far.server.run().await.unwrap();
        } else if round == 14 {
            daemon.kill();
            daemon.run().await;
        }
    }
    daemon.sent().await;
    daemon.emit("last", 1, "x").await;
    until("the last", async || {
        !daemon
            .sql("SELECT id FROM messages WHERE kind = 1 AND partition_key = 'last'")
            .await
            .is_empty()
    })
    .await;
    let counts = "SELECT COUNT(*) || ' ' || COUNT(DISTINCT partition_key || payload) FROM messages WHERE topic = 'third'";
    assert_eq!(daemon.sql(counts).await, [format!("{0} {0}", FLOOD + 10_001)]);
    assert!(daemon.dead_letters().await.is_empty());
}
