//! A list that producers `LPUSH` to and consumers `BRPOP` from. It carries bodies alone.
//!
//! What is received moves to a second list, and is removed from that once it is acknowledged.

use redis::aio::MultiplexedConnection;
use redis::{cmd, pipe};

use super::{BLOCK, Server};
use crate::{Away, BATCH, BATCH_BYTES, Broker, Parcel, Receipt, Transport, async_trait, for_all};

/// Returns the oldest items, up to a count and a size. Those that were taken before come first, since a
/// dead receiver's last command can arrive at any time. A full server refuses `LMOVE`, but lets a script
/// that has popped go on to push.
const TAKE: &str = "
    local left, items, bytes = redis.call('LLEN', KEYS[2]), {}, 0
    while #items < tonumber(ARGV[1]) and bytes < tonumber(ARGV[2]) do
        local item
        if left > 0 then
            item = redis.call('LINDEX', KEYS[2], -1 - #items)
        else
            item = redis.call('RPOP', KEYS[1])
            if item then redis.call('LPUSH', KEYS[2], item) end
        end
        if not item then break end
        items[#items + 1], bytes = item, bytes + #item
    end
    return items";

#[derive(Clone)]
pub struct List {
    pub server: Server,
    pub key: String,
    /// The second list, which is this receiver's alone.
    pub taken_key: String,
}

struct Connection {
    list: List,
    redis: MultiplexedConnection,
    /// `None` for a sender.
    taken: Option<Vec<Vec<u8>>>,
}

#[async_trait]
impl Transport for List {
    async fn connect(&self) -> Result<Box<dyn Broker>, Away> {
        let mut redis = self.server.connect().await?;
        // So that a missing password or a key of another type shows before there is a message.
        cmd("LLEN").arg(&self.key).exec_async(&mut redis).await?;
        Ok(Box::new(Connection { list: self.clone(), redis, taken: None }))
    }
}

#[async_trait]
impl Broker for Connection {
    async fn submit(&mut self, parcels: &[Parcel]) -> Vec<Receipt> {
        let bodies: Vec<_> = parcels.iter().map(|parcel| &parcel.body[..]).collect();
        let pushed = cmd("LPUSH").arg(&self.list.key).arg(bodies).exec_async(&mut self.redis).await;
        for_all(parcels, pushed.map_err(Away::from))
    }

    async fn receive(&mut self) -> Result<Vec<Parcel>, Away> {
        let mut items = self.taken.insert(Vec::new()).clone();
        while items.is_empty() {
            items = self.take().await?;
        }
        Ok(self.taken.insert(items).iter().cloned().map(Parcel::of).collect())
    }

    async fn acknowledge(&mut self) -> Result<(), Away> {
        let mut removals = pipe();
        for body in self.taken.replace(Vec::new()).into_iter().flatten() {
            // One copy, from the old end. An equal item may be another message.
            removals.cmd("LREM").arg(&self.list.taken_key).arg(-1).arg(body).ignore();
        }
        Ok(removals.exec_async(&mut self.redis).await?)
    }

    async fn shut_down(mut self: Box<Self>) {
        let (List { key, taken_key, .. }, Some(_)) = (&self.list, &self.taken) else { return };
        let count = cmd("LLEN").arg(taken_key).query_async(&mut self.redis).await.unwrap_or(0);
        let mut moves = pipe();
        for _ in 0..count {
            moves.cmd("LMOVE").arg((taken_key, key, "LEFT", "RIGHT"));
        }
        // If this fails, the next connection finds them where they are.
        moves.exec_async(&mut self.redis).await.ok();
    }
}

impl Connection {
    /// The oldest items, if there are any soon.
    async fn take(&mut self) -> Result<Vec<Vec<u8>>, Away> {
        let List { key, taken_key, .. } = &self.list;
        let mut take = cmd("EVAL");
        take.arg((TAKE, 2, key, taken_key, BATCH, BATCH_BYTES));
        let mut items: Vec<Vec<u8>> = take.query_async(&mut self.redis).await?;
        if items.is_empty() {
            let mut wait = cmd("BLMOVE");
            wait.arg((key, taken_key, "RIGHT", "LEFT", BLOCK.as_secs_f64()));
            items.extend(wait.query_async::<Option<Vec<u8>>>(&mut self.redis).await?);
        }
        Ok(items)
    }
}
