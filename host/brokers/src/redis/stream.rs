//! A stream, read through a consumer group. An entry has the body in one field, the id in `id`, and a
//! field for each label.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use redis::aio::MultiplexedConnection;
use redis::streams::{StreamId, StreamReadReply};
use redis::{Value, cmd, from_redis_value, pipe};

use super::{BLOCK, Server};
use crate::{Away, BATCH, BATCH_BYTES, Broker, Parcel, Receipt, Transport, async_trait, for_all};

const ID: &str = "id";

#[derive(Clone)]
pub struct Stream {
    pub server: Server,
    pub key: String,
    /// The field that holds the body.
    pub field: String,
    /// The group to receive in, and the consumer's name in it.
    pub reader: Option<(String, String)>,
    /// How long another consumer of the group may sit on an entry before it is taken over.
    pub claim_after: Duration,
}

struct Connection {
    stream: Stream,
    redis: MultiplexedConnection,
    /// Entries may be pending under this consumer's name.
    is_behind: bool,
    claimed_at: Option<Instant>,
    /// How many entries to read. Redis cannot limit their bytes, so this goes by the last ones.
    count: usize,
    taken: Vec<String>,
}

#[async_trait]
impl Transport for Stream {
    async fn connect(&self) -> Result<Box<dyn Broker>, Away> {
        let mut redis = self.server.connect().await?;
        let first = match &self.reader {
            // From 0, or what is there already would be skipped.
            Some((group, _)) => {
                cmd("XGROUP").arg(&["CREATE", &self.key, group, "0", "MKSTREAM"]).clone()
            }
            None => cmd("XLEN").arg(&self.key).clone(),
        };
        let done = first.exec_async(&mut redis).await;
        // A full server refuses to make the group without looking whether it is there.
        done.or_else(|error| {
            if matches!(error.code(), Some("BUSYGROUP" | "OOM")) { Ok(()) } else { Err(error) }
        })?;
        let (stream, taken) = (self.clone(), Vec::new());
        Ok(Box::new(Connection {
            stream,
            redis,
            is_behind: true,
            claimed_at: None,
            count: 4,
            taken,
        }))
    }
}

#[async_trait]
impl Broker for Connection {
    async fn submit(&mut self, parcels: &[Parcel]) -> Vec<Receipt> {
        let (Stream { key, field, .. }, mut adds) = (&self.stream, pipe());
        // Otherwise Redis syncs its file after each few kilobytes that it reads.
        adds.atomic();
        for Parcel { id, body, labels, .. } in parcels {
            let labels = labels.iter().filter(|(name, _)| *name != field && *name != ID);
            adds.cmd("XADD")
                .arg(key)
                .arg("*")
                .arg(field)
                .arg(body)
                .arg(id.as_ref().map(|id| (ID, id)));
            adds.arg(labels.collect::<Vec<_>>()).ignore();
        }
        for_all(parcels, adds.exec_async(&mut self.redis).await.map_err(Away::from))
    }

    async fn receive(&mut self) -> Result<Vec<Parcel>, Away> {
        let mut entries = Vec::new();
        while entries.is_empty() {
            entries = match self.claimed_at {
                Some(at) if at.elapsed() < self.stream.claim_after / 2 => self.read().await?,
                _ => self.claim().await?,
            };
        }
        self.taken = entries.iter().map(|entry| entry.id.clone()).collect();
        let parcels: Vec<_> = entries.into_iter().map(|entry| self.parcel(entry)).collect();
        let largest = parcels.iter().map(|own| own.body.len()).fold(1, usize::max);
        self.count = (BATCH_BYTES / largest).clamp(1, BATCH.min(4 * self.count));
        Ok(parcels)
    }

    async fn acknowledge(&mut self) -> Result<(), Away> {
        let mut ack = cmd("XACK");
        ack.arg(&self.stream.key).arg(self.reader()?.0).arg(&self.taken);
        Ok(ack.exec_async(&mut self.redis).await?)
    }

    /// Redis has no way to give an entry back. It stays pending, for the next connection.
    async fn shut_down(self: Box<Self>) {}
}

impl Connection {
    fn reader(&self) -> Result<(&str, &str), Away> {
        let reader = self.stream.reader.as_ref().map(|(group, name)| (&**group, &**name));
        reader.ok_or_else(|| Away("the stream was opened with no group".to_owned()))
    }

    async fn read(&mut self) -> Result<Vec<StreamId>, Away> {
        let mut read = cmd("XREADGROUP");
        read.arg("GROUP").arg(self.reader()?).arg((
            "COUNT",
            self.count,
            "BLOCK",
            BLOCK.as_millis() as u64,
        ));
        read.arg(("STREAMS", &self.stream.key, if self.is_behind { "0" } else { ">" }));
        let reply: Option<StreamReadReply> = read.query_async(&mut self.redis).await?;
        let entries: Vec<_> =
            reply.into_iter().flat_map(|own| own.keys).flat_map(|own| own.ids).collect();
        // When idle it looks back, since a dead receiver's last read can be served at any time.
        self.is_behind ^= entries.is_empty();
        Ok(entries)
    }

    /// Takes over abandoned entries. Returns those of them that were trimmed away.
    async fn claim(&mut self) -> Result<Vec<StreamId>, Away> {
        let (mut cursor, mut lost) = ("0-0".to_owned(), Vec::new());
        loop {
            let mut claim = cmd("XAUTOCLAIM");
            claim
                .arg(&self.stream.key)
                .arg(self.reader()?)
                .arg(self.stream.claim_after.as_millis() as u64);
            claim.arg((&cursor, "COUNT", BATCH, "JUSTID"));
            let reply: Vec<Value> = claim.query_async(&mut self.redis).await?;
            let ids = |place| from_redis_value::<Vec<String>>(reply.get(place).cloned()?).ok();
            lost.extend(
                ids(2).into_iter().flatten().map(|id| StreamId { id, ..StreamId::default() }),
            );
            match ids(0).and_then(|mut own| own.pop()).filter(|next| next != "0-0") {
                Some(next) => cursor = next,
                None => break,
            }
        }
        (self.claimed_at, self.is_behind) = (Some(Instant::now()), true);
        Ok(lost)
    }

    fn parcel(&self, StreamId { id: entry, map, .. }: StreamId) -> Parcel {
        let Stream { key, field, .. } = &self.stream;
        let fields =
            map.into_iter().map(|(name, own)| (name, from_redis_value(own).unwrap_or_default()));
        let mut fields: BTreeMap<String, Vec<u8>> = fields.collect();
        let body = fields.remove(field);
        let text =
            |(name, bytes): (_, Vec<u8>)| (name, String::from_utf8_lossy(&bytes).into_owned());
        let mut labels: BTreeMap<_, _> = fields.into_iter().map(text).collect();
        let (body, defect) = match body {
            Some(body) => (body, None),
            None if labels.is_empty() => (
                Vec::new(),
                Some(format!("the entry {entry} was trimmed before it was read, and is lost")),
            ),
            None => (
                serde_json::json!(labels).to_string().into(),
                Some(format!(
                    "the entry {entry} has no field `{field}`; name the right one in `field`"
                )),
            ),
        };
        let id = labels
            .remove(ID)
            .filter(|id| !id.is_empty())
            .or_else(|| Some(format!("{key}/{entry}")));
        Parcel { id, labels, defect, ..Parcel::of(body) }
    }
}
