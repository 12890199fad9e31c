//! Sends reminders, and then deletes them. Each bridge has one task for that, on each host.
//!
//! On the happy path a reminder goes from memory, straight after its commit and in the order of the
//! commits. One that is not sent while it is fresh is left to the [`super::sweeper`].

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::trace::SpanKind;
use parking_lot::Mutex;
use stagehost_brokers::{BATCH, BATCH_BYTES, Receipt};
use stagehost_store::{Batch, Change, Reminder, ReminderIds};
use tokio::sync::Notify;
use tokio::time::{sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::letters;
use super::link::{Link, Wired};
use super::sweeper::Sweeper;
use crate::Wiring;
use crate::clock::millis;
use crate::tenure::{Halt, Tenure};

/// What one bridge keeps in memory, besides a batch or two. The rest is swept.
const QUEUE_BYTES: usize = 64 << 20;

/// How long a shutdown, a reload or a hand-over waits for what is in memory to be sent.
const TO_FINISH: Duration = Duration::from_secs(5);

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

pub(crate) struct Outbox {
    pub(super) ids: ReminderIds,
    queues: HashMap<Arc<str>, Arc<Queue>>,
    /// No more reminders will come.
    closed: CancellationToken,
    /// The time to send the last ones is over.
    ended: CancellationToken,
    senders: TaskTracker,
}

struct Queue {
    wired: Wired,
    /// With their bytes.
    fresh: Mutex<(VecDeque<Arc<Reminder>>, usize)>,
    filled: Notify,
    /// When the first of those that are being sent was made.
    sending_from_ms: Mutex<Option<i64>>,
}

struct Sender {
    tenure: Arc<Tenure>,
    queue: Arc<Queue>,
    link: Link,
}

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Happy,
    Sweep,
}

impl Outbox {
    pub fn new(wiring: &Wiring) -> Self {
        let is_running = |name: &str| wiring.pipeline(name).is_ok_and(|own| own.is_running());
        let sending = wiring
            .wired_bridges()
            .filter(|own| !own.wiring.is_inbound && is_running(&own.registry.name));
        let queue = |wired: Wired| {
            (
                wired.wiring.name.clone(),
                Arc::new(Queue {
                    wired,
                    fresh: Mutex::default(),
                    filled: Notify::new(),
                    sending_from_ms: Mutex::default(),
                }),
            )
        };
        Self {
            ids: ReminderIds::default(),
            queues: sending.map(queue).collect(),
            closed: CancellationToken::new(),
            ended: CancellationToken::new(),
            senders: TaskTracker::new(),
        }
    }

    pub fn start(&self, tenure: &Arc<Tenure>) {
        for queue in self.queues.values() {
            let sender = Sender {
                tenure: tenure.clone(),
                queue: queue.clone(),
                link: Link::new(&queue.wired),
            };
            let run = self.ended.clone().run_until_cancelled_owned(sender.run());
            self.senders.spawn(tenure.bounded(async { run.await.unwrap_or(Ok(())) }));
        }
    }

    /// If not, a new reminder is stale from the start, and the sweeper need not wait for it.
    pub fn has_room(&self, class: &str, now_ms: i64) -> bool {
        self.queues.get(class).is_some_and(|queue| {
            let (fresh, bytes) = &mut *queue.fresh.lock();
            // While the broker is away nothing else takes these out.
            while let Some(stale) = fresh.pop_front_if(|own| own.fresh_until_ms < now_ms) {
                *bytes -= stale.size();
            }
            *bytes < QUEUE_BYTES
        })
    }

    /// Takes a committed batch's reminders.
    pub fn offer(&self, batch: &Batch) {
        for reminders in batch.reminders.chunk_by(|a, b| a.class == b.class) {
            let Some(queue) = self.queues.get(&reminders[0].class) else { continue };
            let (fresh, bytes) = &mut *queue.fresh.lock();
            for reminder in reminders.iter().filter(|own| own.fresh_until_ms > own.created_at_ms) {
                *bytes += reminder.size();
                fresh.push_back(reminder.clone());
            }
            queue.filled.notify_one();
        }
    }

    /// Waits a while for what is in memory by now to be sent, so that a scope's next owner does not overtake it.
    pub async fn catch_up(&self, now_ms: i64) {
        let caught_up = async {
            while self.queues.values().any(|queue| queue.is_behind(now_ms)) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(TO_FINISH, caught_up).await.ok();
    }

    /// Sends what is in memory, as far as the brokers take it soon, and stops.
    pub async fn finish(&self) {
        self.closed.cancel();
        self.senders.close();
        timeout(TO_FINISH, self.senders.wait()).await.ok();
        self.ended.cancel();
        self.senders.wait().await;
    }
}

impl Queue {
    fn take(&self, now_ms: i64) -> Vec<Arc<Reminder>> {
        let ((fresh, bytes), mut taken, mut room) =
            (&mut *self.fresh.lock(), Vec::new(), BATCH_BYTES);
        while let Some(reminder) = fresh.pop_front_if(|_| taken.len() < BATCH && room > 0) {
            *bytes -= reminder.size();
            if now_ms <= reminder.fresh_until_ms {
                room = room.saturating_sub(reminder.size());
                taken.push(reminder);
            }
        }
        *self.sending_from_ms.lock() = taken.first().map(|own| own.created_at_ms);
        taken
    }

    /// Whether it is sending, and has yet to get past this time.
    fn is_behind(&self, at_ms: i64) -> bool {
        let (fresh, _) = &*self.fresh.lock();
        let oldest = self.sending_from_ms.lock().or(fresh.front().map(|own| own.created_at_ms));
        oldest.is_some_and(|own| own <= at_ms) && self.wired.bridge.meter.lock().trouble.is_none()
    }

    fn put_back(&self, reminders: Vec<Arc<Reminder>>) {
        let (fresh, bytes) = &mut *self.fresh.lock();
        for reminder in reminders.into_iter().rev() {
            *bytes += reminder.size();
            fresh.push_front(reminder);
        }
    }
}

impl Sender {
    async fn run(mut self) -> Result<(), Halt> {
        let (tenure, queue) = (self.tenure.clone(), self.queue.clone());
        let (closed, mut sweeper) = (&tenure.outbox.closed, Sweeper::new(&queue.wired));
        while self.link.is_open() || closed.run_until_cancelled(self.link.open()).await.is_some() {
            // Read first: once it is closed, the queue has all that it ever will.
            let is_closed = closed.is_cancelled();
            let mut reminders = queue.take(tenure.shared.clock.now_ms());
            let mut path = Path::Happy;
            if sweeper.has_turn(reminders.len()) && !is_closed {
                queue.put_back(reminders);
                (reminders, path) = (sweeper.step(&tenure).await?, Path::Sweep);
            }
            match (reminders.is_empty(), path) {
                (false, _) => self.send(reminders, path).await?,
                (true, Path::Sweep) => {}
                (true, Path::Happy) if is_closed => break,
                (true, Path::Happy) => tokio::select! {
                    () = queue.filled.notified() => {}
                    () = sleep_until(sweeper.due) => {}
                    () = closed.cancelled() => {}
                },
            }
        }
        self.link.shut_down().await;
        Ok(())
    }

    async fn send(&mut self, reminders: Vec<Arc<Reminder>>, path: Path) -> Result<(), Halt> {
        let (wired, clock) = (&self.queue.wired, &self.tenure.shared.clock);
        let parcels: Vec<_> = reminders.iter().map(|reminder| letters::parcel(reminder)).collect();
        let spans: Vec<_> =
            parcels.iter().map(|own| wired.span("send", SpanKind::Producer, own)).collect();
        let mut receipts = self.link.submit(&parcels).await;
        receipts.resize(parcels.len(), Receipt::NotTried);
        for (span, receipt) in
            spans.into_iter().zip(&receipts).filter(|(_, own)| **own != Receipt::Taken)
        {
            span.iter().for_each(|span| span.fail(format!("{receipt:?}")));
        }

        let (mut changes, mut again, now_ms) = (Vec::new(), Vec::new(), clock.now_ms());
        let (mut taken, mut refusals, mut away) = (0, Vec::new(), None);
        let snooze = |reminder: Arc<Reminder>| {
            let backoff = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(reminder.failures));
            Change::Snooze {
                id: reminder.id.clone(),
                until_ms: now_ms + millis(backoff.min(LONGEST_BACKOFF)),
            }
        };
        let scope = reminders[0].scope.clone();
        for ((reminder, parcel), receipt) in reminders.into_iter().zip(parcels).zip(receipts) {
            match receipt {
                Receipt::Taken => {
                    taken += 1;
                    changes.push(Change::Forget(reminder.id.clone()));
                }
                Receipt::NotTried => again.push(reminder),
                Receipt::Away(cause) => {
                    away = Some(cause);
                    again.push(reminder);
                }
                Receipt::Transient(reason) => {
                    refusals.push(reason);
                    changes.push(snooze(reminder));
                }
                Receipt::Fatal(reason) => {
                    let (_, mut letters) =
                        wired.dead_letters(parcel, (&reason, reminder.failures + 1), clock);
                    letters.push(Change::Forget(reminder.id.clone()));
                    self.tenure.committer.submit(&reminder.scope, letters, None).await?;
                }
            }
        }
        match path {
            _ if changes.is_empty() => {}
            // If it waited behind the stages that fill its queue, it could never catch up with them.
            Path::Happy => drop(self.tenure.committer.add(&scope, changes, None)),
            Path::Sweep => drop(self.tenure.committer.submit(&scope, changes, None).await?),
        }
        {
            let mut meter = wired.bridge.meter.lock();
            *if path == Path::Happy { &mut meter.sent_happy } else { &mut meter.sent_by_sweep } +=
                taken;
            meter.refusals += refusals.len() as u64;
        }
        if path == Path::Happy {
            self.queue.put_back(again);
        }
        if taken > 0 {
            self.link.has_worked();
        }
        match away {
            Some(away) => self.link.fail(&away),
            None if taken == 0 && refusals.is_empty() => {}
            None => self.link.set_trouble(refusals.last().map(String::as_str)),
        }
        Ok(())
    }
}
