//! Webhooks that go out: one at a time within a partition, and many partitions at once.
//!
//! A request that is slow goes on in the background, and a later submit of its parcel collects the receipt.
//! So it holds up only its own partition.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Secrets;
use super::post::{Answer, Endpoint};
use crate::{Away, BATCH, Broker, Parcel, Receipt, Transport, async_trait, label};

const AT_ONCE: usize = 64;
const FOR_ANSWER: Duration = Duration::from_secs(20);

/// How long a submit lasts at most.
const FOR_BATCH: Duration = Duration::from_millis(250);

/// How long it lasts if it can only wait for slow requests.
const WHILE_SLOW: Duration = Duration::from_millis(20);

/// A parcel that fails this often, with others taken in between, is itself the cause.
const STRIKES: u32 = 3;

#[derive(Clone)]
pub struct Outlet(Arc<Shared>);

struct Shared {
    endpoint: Endpoint,
    /// By the parcel's id.
    slow: Mutex<HashMap<Option<String>, Slow>>,
    taken: AtomicU64,
    /// By the parcel's id: its strikes, and how many had been taken at the last.
    suspects: Mutex<HashMap<Option<String>, (u32, u64)>>,
}

struct Slow {
    partition: [String; 3],
    since: Instant,
    request: JoinHandle<Answer>,
}

impl Outlet {
    /// `ca` holds PEM certificates to trust in place of the system's.
    pub fn new(url: &str, ca: Option<&[u8]>, secrets: Secrets) -> Result<Self, String> {
        let endpoint = Endpoint::new(url, ca, secrets)?;
        Ok(Self(Arc::new(Shared {
            endpoint,
            slow: Mutex::default(),
            taken: 0.into(),
            suspects: Mutex::default(),
        })))
    }
}

fn partition_of(parcel: &Parcel) -> [&str; 3] {
    [label::TOPIC, label::SCOPE, label::PARTITION]
        .map(|name| parcel.label(name).unwrap_or_default())
}

impl Shared {
    /// `None` if the request is slow.
    async fn post(&self, parcel: &Parcel, deadline: Instant) -> Option<Receipt> {
        let mut request = Box::pin(self.endpoint.post(parcel));
        if let Ok(answer) = timeout_at(deadline, &mut request).await {
            return Some(self.judge(parcel, answer));
        }
        let silence =
            |_| Answer::Doubtful(Away(format!("the receiver gave no answer for {FOR_ANSWER:?}")));
        let request =
            tokio::spawn(timeout(FOR_ANSWER, request).map(move |own| own.unwrap_or_else(silence)));
        let partition = partition_of(parcel).map(str::to_owned);
        self.slow
            .lock()
            .insert(parcel.id.clone(), Slow { partition, since: Instant::now(), request });
        None
    }

    /// Fills in the receipts of slow requests that have ended. Returns the partitions of the rest.
    fn collect(&self, parcels: &[Parcel], receipts: &mut [Receipt]) -> Vec<[String; 3]> {
        let mut slow = self.slow.lock();
        // A parcel may never come again, as when another host has sent it.
        slow.retain(|_, own| own.since.elapsed() < 3 * FOR_ANSWER);
        for (parcel, receipt) in parcels.iter().zip(receipts) {
            let ended = slow.get_mut(&parcel.id).and_then(|own| (&mut own.request).now_or_never());
            if let Some(answer) = ended {
                slow.remove(&parcel.id);
                *receipt = answer.map_or(Receipt::NotTried, |answer| self.judge(parcel, answer));
            }
        }
        let is_open = |(id, own): &(&Option<String>, &Slow)| {
            !own.request.is_finished() || parcels.iter().any(|own| own.id == **id)
        };
        slow.iter().filter(is_open).map(|(_, own)| own.partition.clone()).collect()
    }

    fn judge(&self, parcel: &Parcel, answer: Answer) -> Receipt {
        let away = match answer {
            Answer::Doubtful(away) => away,
            Answer::Sure(receipt) => {
                self.taken.fetch_add(u64::from(receipt == Receipt::Taken), Relaxed);
                return receipt;
            }
        };
        let (mut suspects, taken) = (self.suspects.lock(), self.taken.load(Relaxed));
        if suspects.len() > BATCH {
            suspects.clear();
        }
        let (strikes, taken_before) = suspects.entry(parcel.id.clone()).or_insert((1, taken));
        *strikes += u32::from(std::mem::replace(taken_before, taken) < taken);
        if *strikes < STRIKES { Receipt::Away(away) } else { Receipt::Transient(away.0) }
    }
}

#[async_trait]
impl Transport for Outlet {
    async fn connect(&self) -> Result<Box<dyn Broker>, Away> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait]
impl Broker for Outlet {
    async fn submit(&mut self, parcels: &[Parcel]) -> Vec<Receipt> {
        let (shared, mut receipts) = (&*self.0, vec![Receipt::NotTried; parcels.len()]);
        let busy = shared.collect(parcels, &mut receipts);
        let mut closed: HashSet<_> =
            busy.iter().map(|own| own.each_ref().map(String::as_str)).collect();
        let mut partitions = HashMap::<_, Vec<_>>::with_capacity(parcels.len());
        for (place, (partition, receipt)) in
            parcels.iter().map(partition_of).zip(&receipts).enumerate()
        {
            match receipt {
                Receipt::NotTried if !closed.contains(&partition) => {
                    partitions.entry(partition).or_default().push(place)
                }
                Receipt::Away(_) => drop(closed.insert(partition)),
                _ => {}
            }
        }
        // Oldest first, so that none is passed over for ever.
        let mut partitions: Vec<_> = partitions.into_values().collect();
        partitions.sort_unstable();
        let room = AT_ONCE.saturating_sub(busy.len());
        if partitions.is_empty() || room == 0 {
            sleep(WHILE_SLOW).await;
            return receipts;
        }
        let (is_away, deadline) = (&AtomicBool::new(false), Instant::now() + FOR_BATCH);
        let post_all = |places: Vec<usize>| async move {
            let mut receipts = Vec::new();
            for place in places
                .into_iter()
                .take_while(|_| !is_away.load(Relaxed) && Instant::now() < deadline)
            {
                let Some(receipt) = shared.post(&parcels[place], deadline).await else { break };
                is_away.fetch_or(matches!(receipt, Receipt::Away(_)), Relaxed);
                receipts.push((place, receipt));
            }
            receipts
        };
        for (place, receipt) in
            stream::iter(partitions).map(post_all).buffer_unordered(room).concat().await
        {
            receipts[place] = receipt;
        }
        receipts
    }

    async fn receive(&mut self) -> Result<Vec<Parcel>, Away> {
        Err(Away("a URL can only be sent to".to_owned()))
    }

    async fn acknowledge(&mut self) -> Result<(), Away> {
        Ok(())
    }

    async fn shut_down(self: Box<Self>) {}
}
