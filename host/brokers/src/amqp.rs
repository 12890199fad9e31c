//! RabbitMQ. What is sent is persistent, mandatory and confirmed.

use std::collections::HashSet;

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::*;
use lapin::tcp::OwnedTLSConfig;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{
    BasicProperties, Confirmation, ConnectionProperties, Consumer, ErrorKind, ExchangeKind,
};
use stagehost_contract::ExchangeType;

use crate::{Away, BATCH, Broker, Parcel, Receipt, Transport, async_trait, for_all, label};

/// Seconds, unless the URL says otherwise. The server's own 60 leaves a dead link unnoticed for minutes.
const HEARTBEAT: u16 = 10;

const PERSISTENT: u8 = 2;

#[derive(Clone)]
pub struct Amqp {
    pub server: Server,
    /// Without one, messages go straight to the queue.
    pub exchange: Option<(String, ExchangeType)>,
    pub queue: Option<String>,
    /// The keys that bind the queue to the exchange.
    pub bindings: Vec<String>,
    /// `classic` or `quorum`, unless the server is to choose.
    pub queue_type: Option<String>,
    /// Whether it declares and binds them. If not, they only have to exist.
    pub declares: bool,
    /// In place of each message's topic key.
    pub routing_key: Option<String>,
    /// The consumer's tag and its prefetch, if it is to receive.
    pub consumer: Option<(String, u16)>,
}

#[derive(Clone)]
pub struct Server {
    uri: AMQPUri,
    ca: Option<String>,
}

struct Connection {
    amqp: Amqp,
    connection: lapin::Connection,
    channel: lapin::Channel,
    consumer: Option<Consumer>,
    last_tag: u64,
}

impl Server {
    /// `ca` holds PEM certificates to trust besides the system's.
    pub fn new(url: &str, ca: Option<String>) -> Result<Self, String> {
        let mut uri: AMQPUri = url.parse()?;
        // Strictly, a URL that ends in a slash names a host with no name, which nobody means.
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT);
        Ok(Self { uri, ca })
    }
}

impl From<lapin::Error> for Away {
    fn from(error: lapin::Error) -> Self {
        Self::of(error)
    }
}

#[async_trait]
impl Transport for Amqp {
    async fn connect(&self) -> Result<Box<dyn Broker>, Away> {
        let connection = lapin::Connection::connect_uri_with_config(
            self.server.uri.clone(),
            ConnectionProperties::default().with_connection_name("stagehost".into()),
            OwnedTLSConfig { identity: None, cert_chain: self.server.ca.clone() },
            lapin::runtime::default_runtime()?,
        );
        let connection = connection.await?;
        let (channel, mut consumer) = (connection.create_channel().await?, None);
        self.declare(&channel).await?;
        if let Some(((tag, prefetch), queue)) = self.consumer.as_ref().zip(self.queue.as_ref()) {
            channel.basic_qos(*prefetch, BasicQosOptions::default()).await?;
            let (options, none) = (BasicConsumeOptions::default(), FieldTable::default());
            consumer =
                Some(channel.basic_consume(short(queue)?, short(tag)?, options, none).await?);
        } else {
            channel.confirm_select(ConfirmSelectOptions::default()).await?;
        }
        Ok(Box::new(Connection { amqp: self.clone(), connection, channel, consumer, last_tag: 0 }))
    }
}

impl Amqp {
    async fn declare(&self, channel: &lapin::Channel) -> Result<(), Away> {
        let (durable, passive, none) = (true, !self.declares, FieldTable::default);
        if let Some((name, kind)) = &self.exchange {
            let options = ExchangeDeclareOptions { durable, passive, ..Default::default() };
            let kind = ExchangeKind::Custom(kind.to_string());
            channel.exchange_declare(short(name)?, kind, options, none()).await?;
        }
        let Some(queue) = &self.queue else { return Ok(()) };
        let mut arguments = none();
        if let Some(kind) = &self.queue_type {
            arguments.insert("x-queue-type".into(), text(kind));
        }
        let options = QueueDeclareOptions { durable, passive, ..Default::default() };
        channel.queue_declare(short(queue)?, options, arguments).await?;
        let Some((exchange, _)) = self.exchange.as_ref().filter(|_| self.declares) else {
            return Ok(());
        };
        for key in &self.bindings {
            let options = QueueBindOptions::default();
            channel
                .queue_bind(short(queue)?, short(exchange)?, short(key)?, options, none())
                .await?;
        }
        Ok(())
    }

    fn route<'a>(&'a self, parcel: &'a Parcel) -> (&'a str, &'a str) {
        let key = self.routing_key.as_deref().or(parcel.label(label::TOPIC));
        match &self.exchange {
            Some((exchange, _)) => (exchange, key.unwrap_or_default()),
            None => ("", self.queue.as_deref().unwrap_or_default()),
        }
    }
}

#[async_trait]
impl Broker for Connection {
    async fn submit(&mut self, parcels: &[Parcel]) -> Vec<Receipt> {
        let confirmations = match self.publish(parcels).await {
            Ok(confirmations) => confirmations,
            Err(away) => {
                let mut receipts = for_all(parcels, Err(away.clone()));
                // That closes the channel, and the server does not say which message it was.
                let largest =
                    parcels.iter().zip(&mut receipts).max_by_key(|(own, _)| own.body.len());
                if let Some((_, receipt)) = largest.filter(|_| away.0.contains("message size")) {
                    *receipt = Receipt::Fatal(away.0);
                }
                return receipts;
            }
        };
        // A returned message is acked too, and lapin hands it to whichever confirmation comes next.
        let acks: Vec<_> = confirmations.iter().map(Confirmation::is_ack).collect();
        let returned = confirmations.into_iter().filter_map(Confirmation::take_message);
        let returned: HashSet<_> = returned.map(|own| id_of(&own.delivery)).collect();
        if !returned.is_empty() {
            // The queue may have been deleted. If this fails, so will the next submit.
            self.amqp.declare(&self.channel).await.ok();
        }
        let receipt = |(parcel, is_ack): (&Parcel, bool)| match self.amqp.route(parcel) {
            ("", queue) if returned.contains(&parcel.id) => {
                Receipt::Transient(format!("there is no queue `{queue}`"))
            }
            (exchange, key) if returned.contains(&parcel.id) => Receipt::Transient(format!(
                "no queue is bound to {exchange:?} for `{key}`; bind one"
            )),
            _ if is_ack => Receipt::Taken,
            _ => Receipt::Transient("RabbitMQ refused it, as a full queue does".to_owned()),
        };
        parcels.iter().zip(acks).map(receipt).collect()
    }

    async fn receive(&mut self) -> Result<Vec<Parcel>, Away> {
        let ended = || Away("the server cancelled the consumer".to_owned());
        let consumer = self.consumer.as_mut().ok_or_else(ended)?;
        let first = consumer.next().await.ok_or_else(ended)?;
        let rest = std::iter::from_fn(|| consumer.next().now_or_never().flatten());
        let mut parcels = Vec::new();
        for delivery in [first].into_iter().chain(rest).take(BATCH) {
            let delivery = delivery?;
            self.last_tag = delivery.delivery_tag;
            parcels.push(parcel(delivery));
        }
        Ok(parcels)
    }

    async fn acknowledge(&mut self) -> Result<(), Away> {
        Ok(self.channel.basic_ack(self.last_tag, BasicAckOptions { multiple: true }).await?)
    }

    async fn shut_down(self: Box<Self>) {
        // An ack has no answer, but the channel handles it before it closes.
        self.channel.close(200, "stopping".into()).await.ok();
        self.connection.close(200, "stopping".into()).await.ok();
    }
}

impl Connection {
    /// It fails as a whole, since a return may still be missing when only some are confirmed.
    async fn publish(&self, parcels: &[Parcel]) -> Result<Vec<Confirmation>, Away> {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let mut publishes = Vec::new();
        for parcel in parcels {
            let (exchange, key) = self.amqp.route(parcel);
            let (exchange, key, properties) = (short(exchange)?, short(key)?, properties(parcel)?);
            let publish =
                self.channel.basic_publish(exchange, key, options, &parcel.body, properties);
            // The first poll queues its frames. Polled here, they keep their order, and share writes.
            let mut publish = Box::pin(futures::future::maybe_done(publish));
            (&mut publish).now_or_never();
            publishes.push(async move {
                (&mut publish).await;
                publish.as_mut().take_output().ok_or(ErrorKind::FutureCompleted)??.await
            });
        }
        let mut results = join_all(publishes).await;
        // The server's own words go to some, and the rest only learn that the channel is closed.
        let has_words = |own: &lapin::Result<_>| {
            own.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::ProtocolError(_)))
        };
        if let Some(place) = results.iter().position(has_words) {
            results.swap(0, place);
        }
        Ok(results.into_iter().collect::<lapin::Result<_>>()?)
    }
}

fn properties(parcel: &Parcel) -> Result<BasicProperties, Away> {
    let mut headers = FieldTable::default();
    for (name, value) in &parcel.labels {
        // RabbitMQ would route by these two, and the `x-` ones are its own.
        let is_plain = !matches!(&**name, "CC" | "BCC") && !name.starts_with("x-");
        if let Some(name) = short(name).ok().filter(|_| is_plain) {
            headers.insert(name, text(value));
        }
    }
    let properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_content_type(short(&parcel.content_type)?)
        .with_timestamp(parcel.created_at_ms.unsigned_abs() / 1000)
        .with_headers(headers);
    let Some(id) = &parcel.id else { return Ok(properties) };
    let correlation_id = parcel.label("correlation_id").and_then(|own| short(own).ok());
    Ok(properties
        .with_message_id(short(id)?)
        .with_correlation_id(correlation_id.unwrap_or(short(id)?)))
}

fn parcel(delivery: Delivery) -> Parcel {
    let headers = delivery.properties.headers().iter().flat_map(FieldTable::inner);
    let labels = headers
        .filter_map(|(name, own)| Some((name.to_string(), own.as_long_string()?.to_string())));
    // A header of ours wins, since the key may only name the queue.
    let key = (label::TOPIC.to_owned(), delivery.routing_key.to_string());
    let labels = [key].into_iter().chain(labels).collect();
    Parcel { id: id_of(&delivery), labels, ..Parcel::of(delivery.data) }
}

fn id_of(delivery: &Delivery) -> Option<String> {
    delivery.properties.message_id().as_ref().map(ToString::to_string).filter(|id| !id.is_empty())
}

fn short(text: &str) -> Result<ShortString, Away> {
    ShortString::try_new(text).map_err(Away::of)
}

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}
