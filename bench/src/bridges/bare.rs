//! Plain clients of each broker that lose nothing either: they wait for confirmations, and acknowledge.
//! They send the body and, where the broker has a place for one, an id.

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::future::try_join_all;
use lapin::options::*;
use redis::aio::MultiplexedConnection;
use redis::streams::StreamReadReply;
use redis::{cmd, pipe};
use stagehost_testbed::BrokerServer;

use super::{BATCH, MESSAGES, id};
use crate::chain::payload;

pub const NAME: &str = "bench";

#[derive(Clone, Copy, PartialEq)]
pub enum Queue {
    List,
    Stream,
    Amqp,
}

pub struct Bare {
    pub server: BrokerServer,
    pub queue: Queue,
}

impl Queue {
    pub fn name(self) -> &'static str {
        ["redis-list", "redis-stream", "rabbitmq"][self as usize]
    }
}

impl Bare {
    /// Those of a bridge to the same queue.
    pub fn keys(&self) -> String {
        let kind = ["list", "stream", "queue"][self.queue as usize];
        format!("url = {:?}\n{kind} = '{NAME}'\nencoding = 'json'", self.server.url())
    }

    pub async fn redis(&self) -> Result<MultiplexedConnection> {
        let (client, config) =
            (redis::Client::open(self.server.url())?, redis::AsyncConnectionConfig::new());
        Ok(client
            .get_multiplexed_async_connection_with_config(&config.set_response_timeout(None))
            .await?)
    }

    /// With the number of messages in the queue.
    async fn amqp(&self) -> Result<(lapin::Channel, usize)> {
        let channel = lapin::Connection::connect(&self.server.url(), Default::default())
            .await?
            .create_channel()
            .await?;
        let queue = channel
            .queue_declare(NAME.into(), QueueDeclareOptions::durable(), Default::default())
            .await?;
        Ok((channel, queue.message_count() as usize))
    }

    pub async fn empty(&self) -> Result<()> {
        match self.queue {
            Queue::Amqp => Ok(self
                .amqp()
                .await?
                .0
                .queue_delete(NAME.into(), Default::default())
                .await
                .map(drop)?),
            _ => Ok(cmd("FLUSHALL").exec_async(&mut self.redis().await?).await?),
        }
    }

    pub async fn count(&self) -> Result<usize> {
        match self.queue {
            Queue::Amqp => Ok(self.amqp().await?.1),
            own => Ok(cmd(["LLEN", "XLEN"][own as usize])
                .arg(NAME)
                .query_async(&mut self.redis().await?)
                .await?),
        }
    }

    pub async fn send(&self) -> Result<()> {
        let batches = (0..MESSAGES / BATCH).map(|_| Vec::from_iter((0..BATCH as u32).map(payload)));
        if self.queue == Queue::Amqp {
            let (channel, _) = self.amqp().await?;
            channel.confirm_select(Default::default()).await?;
            let publish = async |body: String| {
                let properties = lapin::BasicProperties::default()
                    .with_delivery_mode(2)
                    .with_message_id(id().into());
                let options = BasicPublishOptions { mandatory: true, immediate: false };
                channel
                    .basic_publish("".into(), NAME.into(), options, body.as_bytes(), properties)
                    .await?
                    .await
            };
            for bodies in batches {
                try_join_all(bodies.into_iter().map(publish)).await?;
            }
            return Ok(());
        }
        let mut redis = self.redis().await?;
        for bodies in batches {
            let mut commands = pipe();
            match self.queue {
                Queue::List => _ = commands.cmd("LPUSH").arg(NAME).arg(bodies),
                _ => bodies.iter().for_each(|body| {
                    _ = commands.atomic().cmd("XADD").arg((NAME, "*", "body", body, "id", id()))
                }),
            }
            commands.exec_async(&mut redis).await?;
        }
        Ok(())
    }

    pub async fn receive(&self) -> Result<()> {
        if self.queue == Queue::Amqp {
            let (channel, _) = self.amqp().await?;
            channel.basic_qos(BATCH as u16, Default::default()).await?;
            let mut consumer = channel
                .basic_consume(NAME.into(), "".into(), Default::default(), Default::default())
                .await?;
            for count in 1..=MESSAGES {
                let delivery = consumer.next().await.context("the consumer was cancelled")??;
                if count % (BATCH / 4) == 0 {
                    delivery.ack(BasicAckOptions { multiple: true }).await?;
                }
            }
            return Ok(channel.close(200, "done".into()).await?);
        }
        let mut redis = self.redis().await?;
        if self.queue == Queue::Stream {
            cmd("XGROUP").arg(("CREATE", NAME, "bare", 0)).exec_async(&mut redis).await?;
        }
        for _ in 0..MESSAGES / BATCH {
            let (mut take, mut settle) = (pipe(), pipe());
            if self.queue == Queue::List {
                (0..BATCH)
                    .for_each(|_| _ = take.cmd("LMOVE").arg((NAME, "taken", "RIGHT", "LEFT")));
                let items: Vec<String> = take.query_async(&mut redis).await?;
                items.iter().for_each(|item| _ = settle.cmd("LREM").arg(("taken", -1, item)));
            } else {
                take.cmd("XREADGROUP")
                    .arg(("GROUP", "bare", "bare", "COUNT", BATCH, "STREAMS", NAME, ">"));
                let (reply,): (StreamReadReply,) = take.query_async(&mut redis).await?;
                let ids = reply.keys.iter().flat_map(|own| &own.ids).map(|own| &own.id);
                settle.cmd("XACK").arg((NAME, "bare", Vec::from_iter(ids)));
            }
            settle.exec_async(&mut redis).await?;
        }
        Ok(())
    }
}
