//! pgmq, driven as fast as it goes: a transaction takes a batch, and writes all that follows from it.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::Value;
use sqlx::{Connection, PgConnection};
use stagehost_testbed::Database;

use super::Work;
use crate::chain::{self, STAGES};

const WORKERS: usize = 2;
const BATCH: i32 = 1000;

const POP: &str = "SELECT message::text FROM pgmq.pop('jobs', $1)";
const SEND: &str = "SELECT COUNT(*) FROM pgmq.send_batch('jobs', $1::text[]::jsonb[])";
const WRITE: &str =
    "INSERT INTO state SELECT *, '1790000000000' FROM UNNEST($1::text[], $2::text[])
    ON CONFLICT (scope, key) DO UPDATE SET value = excluded.value";

/// Returns the seconds that it took.
pub async fn run(database: &Database, script: &Path, work: Work, count: u32) -> Result<f64> {
    database.sql(&(std::fs::read_to_string(script)? + ";SELECT pgmq.create('jobs')")).await?;
    let url = database.url();
    let mut workers = try_join_all((0..=WORKERS).map(|_| PgConnection::connect(&url))).await?;
    let (mut publisher, hops) =
        (workers.remove(0), if work == Work::Chain { STAGES.len() } else { 1 });
    let publish = async {
        for numbers in chain::by_scope(0..count).chunks(chain::AT_ONCE) {
            let payload = |&number: &u32| match work {
                Work::Chain => chain::payload(number),
                Work::Drain => format!("{{\"number\":{number}}}"),
            };
            let payloads: Vec<_> = numbers.iter().map(payload).collect();
            sqlx::query(SEND).bind(payloads).execute(&mut publisher).await?;
        }
        anyhow::Ok(())
    };
    let left = Cell::new(count as usize * hops);
    let working = try_join_all(workers.iter_mut().map(|own| work_off(own, work, &left)));
    let mut started = Instant::now();
    if work == Work::Chain {
        tokio::try_join!(publish, working)?;
    } else {
        publish.await?;
        started = Instant::now();
        working.await?;
    }
    Ok(started.elapsed().as_secs_f64())
}

async fn work_off(connection: &mut PgConnection, work: Work, left: &Cell<usize>) -> Result<()> {
    while left.get() > 0 {
        let mut transaction = connection.begin().await?;
        let taken: Vec<String> =
            sqlx::query_scalar(POP).bind(BATCH).fetch_all(&mut *transaction).await?;
        let (mut scopes, mut keys, mut next) = (Vec::new(), Vec::new(), Vec::new());
        for text in &taken {
            let mut job: Value = text.parse()?;
            let [number, hop] =
                ["number", "hop"].map(|field| job[field].as_u64().unwrap_or(0) as usize);
            if work == Work::Chain {
                scopes.push(format!("scope-{}", number % chain::SCOPES as usize));
                keys.push(format!("{}/{number:08}", STAGES[hop]));
                job["hop"] = (hop + 1).into();
                next.extend((hop + 1 < STAGES.len()).then(|| job.to_string()));
            }
        }
        if !keys.is_empty() {
            sqlx::query(WRITE).bind(scopes).bind(keys).execute(&mut *transaction).await?;
        }
        if !next.is_empty() {
            sqlx::query(SEND).bind(next).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        left.set(left.get() - taken.len());
        if taken.is_empty() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
    Ok(())
}
