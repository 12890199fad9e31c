//! `bridges`: each bridge in each direction, beside a bare client of its broker and the store alone.

mod bare;
mod http;
mod limits;
mod running;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use stagehost::brokers::channel::Channel;
use stagehost::brokers::{Broker, Parcel};
use stagehost_testbed::{BrokerKind, BrokerServer, Database, Kind, Setup};

use self::bare::{Bare, Queue};
use self::running::Running;
use crate::{Figure, RUNS, STORE_ALONE, chain};

const MESSAGES: usize = 100_000;

/// What every party handles at once.
const BATCH: usize = 1000;

const SCOPES: usize = 16;

const BARE_CLIENT: &str = "a bare client";

/// Each run's rates: through the bridge, and of the bare client.
type Rates = (f64, Option<f64>);

struct Bench<'a> {
    setup: &'a Setup,
    database: Database,
    /// Only the figures whose names start with this.
    only: &'a str,
    /// Each is reported as soon as it is known, since all of them take minutes.
    report: &'a dyn Fn(Figure),
}

pub async fn measure(
    setup: &Setup,
    store: Kind,
    only: &str,
    report: &dyn Fn(Figure),
) -> Result<()> {
    // A batch of webhooks is as many connections.
    setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(4 * BATCH as u64), ..getrlimit(Resource::Nofile) },
    )?;
    let bench = Bench { setup, database: Database::start(store).await?, only, report };
    bench.add("channel-out", async |own| own.channel(false).await).await?;
    bench.add("channel-in", async |own| own.channel(true).await).await?;
    bench.add("webhook-out", Bench::webhooks_out).await?;
    bench.add("webhook-in", Bench::webhooks_in).await?;
    for (kind, queue) in [
        (BrokerKind::Redis, Queue::List),
        (BrokerKind::Redis, Queue::Stream),
        (BrokerKind::RabbitMq, Queue::Amqp),
    ] {
        let is_wanted = |name: &str| name.starts_with(only) || only.starts_with(name);
        let is_wanted = is_wanted(queue.name()) || queue == Queue::List && is_wanted("outbox");
        if is_wanted && kind.is_installed("its benchmarks") {
            let bare = Bare { server: BrokerServer::start(kind).await?, queue };
            bench.add(&format!("{}-out", queue.name()), async |own| own.send(&bare).await).await?;
            bench
                .add(&format!("{}-in", queue.name()), async |own| own.receive(&bare).await)
                .await?;
            if queue == Queue::List && "outbox-latency".starts_with(only) {
                bench.latency(&bare).await?;
            }
        }
    }
    Ok(())
}

async fn rate(work: impl Future<Output = Result<()>>) -> Result<f64> {
    let started = Instant::now();
    work.await.map(|()| MESSAGES as f64 / started.elapsed().as_secs_f64())
}

fn id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

impl Bench<'_> {
    async fn add(&self, name: &str, run: impl AsyncFn(&Self) -> Result<Rates>) -> Result<()> {
        if !name.starts_with(self.only) {
            return Ok(());
        }
        let (mut samples, mut bare, mut store) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..RUNS {
            self.database.reset().await?;
            let rates = run(self).await?;
            samples.push(rates.0);
            bare.extend(rates.1);
            self.database.reset().await?;

            store.push(limits::store_alone(&self.database, name.ends_with("-in")).await?);
        }
        let mut limits = vec![(BARE_CLIENT, bare), (STORE_ALONE, store)];
        limits.retain(|(_, samples)| !samples.is_empty());
        (self.report)(Figure { limits, ..Figure::new(name, "messages/s", samples) });
        Ok(())
    }

    async fn send(&self, bare: &Bare) -> Result<Rates> {
        bare.empty().await?;
        let own = Running::apart(self, false, &bare.keys()).await?.send_all(async {}).await?;
        ensure!(bare.count().await? == MESSAGES, "the broker does not have each message once");
        bare.empty().await?;
        Ok((own, Some(rate(bare.send()).await?)))
    }

    async fn receive(&self, bare: &Bare) -> Result<Rates> {
        bare.empty().await.and(bare.send().await)?;
        let own =
            Running::apart(self, true, &bare.keys()).await?.receive_all(async { Ok(()) }).await?;
        bare.empty().await.and(bare.send().await)?;
        Ok((own, Some(rate(bare.receive()).await?)))
    }

    async fn channel(&self, is_inbound: bool) -> Result<Rates> {
        let channel = Channel::new((2 * BATCH as u32).try_into()?);
        let (running, mut end) =
            (Running::embedded(self, is_inbound, &channel).await?, channel.end());
        if is_inbound {
            let submit = async {
                for _ in 0..MESSAGES / BATCH {
                    let parcel =
                        |number| Parcel { id: Some(id()), ..Parcel::of(chain::payload(number)) };
                    end.submit(&Vec::from_iter((0..BATCH as u32).map(parcel))).await;
                }
                Ok(())
            };
            return Ok((running.receive_all(submit).await?, None));
        }
        let read = async {
            let mut count = 0;
            while count < MESSAGES {
                count += end.receive().await?.len();
                end.acknowledge().await?;
            }
            Ok(())
        };
        Ok((tokio::try_join!(running.send_all(async {}), read)?.0, None))
    }

    async fn webhooks_out(&self) -> Result<Rates> {
        let sink = http::Sink::start(false).await?;
        let keys = format!("url = {:?}\nsecret_env = 'SECRET'", sink.url);
        let arrival = async {
            while sink.count() < MESSAGES {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let own = Running::apart(self, false, &keys).await?.send_all(arrival).await?;
        Ok((own, Some(rate(http::post_all(&sink.url, 64)).await?)))
    }

    async fn webhooks_in(&self) -> Result<Rates> {
        let running = Running::apart(self, true, "secret_env = 'SECRET'").await?;
        let url = format!("http://{}/webhooks/bridge", running.address);
        let own = running.receive_all(http::post_all(&url, BATCH)).await?;
        Ok((own, Some(rate(http::post_all(&http::Sink::start(true).await?.url, BATCH)).await?)))
    }

    /// From calling `Publish` until the call has returned, and until a blocked consumer has the message.
    async fn latency(&self, bare: &Bare) -> Result<()> {
        self.database.reset().await.and(bare.empty().await)?;
        let (running, mut consumer) =
            (Running::apart(self, false, &bare.keys()).await?, bare.redis().await?);
        let (mut whole, mut added) = (Vec::new(), Vec::new());
        for number in 0..501 {
            let started = Instant::now();
            let pop = async {
                redis::cmd("BRPOP").arg((bare::NAME, 0)).exec_async(&mut consumer).await?;
                anyhow::Ok(started.elapsed())
            };
            let publish = async {
                running
                    .publish("second", 0, chain::payload(number))
                    .await
                    .map(|()| started.elapsed())
            };
            let [popped, committed] = <[_; 2]>::from(tokio::try_join!(pop, publish)?)
                .map(|own| own.as_secs_f64() * 1000.0);
            whole.push(popped);
            added.push(popped - committed);
        }
        let figure = |(name, samples)| Figure::new(name, "ms", samples);
        [("outbox-latency", whole), ("outbox-latency-added", added)]
            .into_iter()
            .map(figure)
            .for_each(self.report);
        Ok(())
    }
}
