//! One job's view of its scope: what it has read and been told, and what it means to write.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use stagehost_contract::StageWiring;
use stagehost_runtime::{Answer, OutsideCall, Wake};

use crate::message::check_size;
use crate::state::{LARGEST_SCAN, RESERVED, State};

// A key has to fit in a MySQL index beside its pipeline and scope.
const LONGEST_KEY: usize = 1024;
const LARGEST_VALUE: usize = 4 << 20;

// These are held in the host's memory, outside the guest's own limit.
const MOST_READS: usize = 100_000;
const MOST_COUNTS: usize = 1000;

pub(crate) type Writes = BTreeMap<String, Option<Arc<str>>>;

pub(crate) struct Transaction {
    pub state: Arc<State>,
    pub record: Mutex<Record>,
    stage: Arc<StageWiring>,
    wake: Option<Wake>,
}

#[derive(Default)]
pub(crate) struct Record {
    pub writes: Writes,
    /// The capability calls that have not been started.
    calls: VecDeque<OutsideCall>,
    callers: Vec<Waker>,
    scope_waker: Option<Waker>,
    /// What the outside world has said to this job, in this round and earlier ones.
    pub answers: Vec<Answered>,
    pub store_error: Option<stagehost_store::Error>,
    pub counts: Vec<(String, u64)>,
    written_bytes: usize,
    keys_read: HashSet<String>,
    ranges_read: Vec<Range>,
}

pub(crate) struct Answered {
    signature: String,
    answer: Answer,
    /// Each answer serves once a round, so that a guest which polls asks anew.
    is_used: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Range {
    pub prefix: String,
    pub start: String,
    pub limit: usize,
    /// Set if the scan stopped at its limit, so that keys after this one did not matter.
    last: Option<String>,
}

impl Answered {
    pub fn new(signature: String, answer: Answer) -> Self {
        Self { signature, answer, is_used: false }
    }
}

impl Range {
    /// The first key after it.
    pub fn end(&self) -> String {
        let end = self
            .last
            .as_ref()
            .map_or(format!("{}{}", self.prefix, char::MAX), |last| format!("{last}\u{1}"));
        end.max(self.start.clone())
    }
}

impl Transaction {
    pub fn new(
        state: &Arc<State>,
        stage: &Arc<StageWiring>,
        wake: Option<Wake>,
        mut answers: Vec<Answered>,
    ) -> Arc<Self> {
        answers.iter_mut().for_each(|answered| answered.is_used = false);
        let record = Mutex::new(Record { answers, ..Record::default() });
        Arc::new(Self { state: state.clone(), stage: stage.clone(), wake, record })
    }

    /// The keys, the ranges, and the calls with their answers.
    pub fn reads(&self) -> (Vec<String>, Vec<Range>, Vec<(String, Answer)>) {
        let record = self.record.lock();
        let answers = record.answers.iter().filter(|answered| answered.is_used);
        let answers =
            answers.map(|answered| (answered.signature.clone(), answered.answer.clone())).collect();
        (record.keys_read.iter().cloned().collect(), record.ranges_read.clone(), answers)
    }

    pub fn has_read_any(&self, writes: &Writes) -> bool {
        let record = self.record.lock();
        writes.keys().any(|key| {
            record.keys_read.contains(key)
                || record.ranges_read.iter().any(|Range { prefix, start, last, .. }| {
                    key.starts_with(prefix)
                        && key >= start
                        && last.as_ref().is_none_or(|last| key <= last)
                })
        })
    }

    fn fail(&self, error: stagehost_store::Error) -> String {
        self.record.lock().store_error = Some(error);
        "the store is unavailable".to_owned()
    }

    fn check_read(&self, key: &str) -> Result<(), String> {
        let record = self.record.lock();
        if record.keys_read.len() + record.ranges_read.len() >= MOST_READS {
            return Err(format!("one delivery may read at most {MOST_READS} keys and ranges"));
        }
        check_size("the key", key, LONGEST_KEY + 1)
    }

    /// The next call that the guest is blocked on.
    pub fn take_call(&self, context: &Context) -> Poll<OutsideCall> {
        let mut record = self.record.lock();
        record.scope_waker = Some(context.waker().clone());
        record.calls.pop_front().map_or(Poll::Pending, Poll::Ready)
    }

    pub fn give(&self, signature: String, answer: Answer) {
        let mut record = self.record.lock();
        record.answers.push(Answered::new(signature, answer));
        record.callers.drain(..).for_each(Waker::wake);
    }

    fn check_write(&self, key: &str, value: Option<&str>) -> Result<(), String> {
        if key.is_empty() || key.contains('\0') || key.starts_with(RESERVED) {
            return Err(format!("a key must not be empty, hold NUL or start with `{RESERVED}`"));
        }
        check_size("the key", key, LONGEST_KEY)?;
        let stage = &self.stage;
        if !stage.manifest.writes.iter().any(|prefix| key.starts_with(prefix)) {
            let name = &stage.name;
            return Err(format!(
                "`{name}` may not write {key:?}; add a prefix to its `writes` in pipeline.toml"
            ));
        }
        let Some(value) = value else { return Ok(()) };
        check_size("the value", value, LARGEST_VALUE)?;
        let parsed = serde_json::from_str::<IgnoredAny>(value);
        parsed.map(drop).map_err(|error| format!("the value for {key:?} is not JSON: {error}"))
    }
}

impl stagehost_runtime::Transaction for Transaction {
    fn scope(&self) -> &Arc<str> {
        &self.state.scope.scope
    }

    fn id_floor(&self) -> u64 {
        self.state.id_floor()
    }

    fn get<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Arc<str>>, String>> {
        Box::pin(async move {
            self.check_read(key)?;
            {
                let mut record = self.record.lock();
                if let Some(written) = record.writes.get(key) {
                    return Ok(written.clone());
                }
                record.keys_read.insert(key.to_owned());
            }
            self.state.get(key).await.map_err(|error| self.fail(error))
        })
    }

    fn scan<'a>(
        &'a self,
        prefix: &'a str,
        start: &'a str,
        limit: usize,
    ) -> BoxFuture<'a, Result<Vec<(String, String)>, String>> {
        Box::pin(async move {
            self.check_read(prefix).and(self.check_read(start))?;
            let start = start.max(prefix);
            let own: Vec<_> = {
                let record = self.record.lock();
                let own = record.writes.range::<str, _>((Included(start), Unbounded));
                own.take_while(|(key, _)| key.starts_with(prefix))
                    .map(|(k, v)| (k.clone(), v.clone()))
                    .collect()
            };
            // Each of the job's own writes may hide a stored entry.
            let reach = limit + own.len();
            let stored =
                self.state.scan(prefix, start, reach).await.map_err(|error| self.fail(error))?;
            let stored = stored.ok_or_else(|| {
                format!("a scan returns at most {LARGEST_SCAN} bytes; use a lower limit")
            })?;
            let merged: Writes =
                stored.into_iter().map(|(key, value)| (key, Some(value))).chain(own).collect();
            let present =
                merged.into_iter().filter_map(|(key, value)| Some((key, value?.to_string())));
            let found: Vec<_> = present.take(limit).collect();
            let last = found.last().filter(|_| found.len() == limit).map(|(key, _)| key.clone());
            self.record.lock().ranges_read.push(Range {
                prefix: prefix.into(),
                start: start.into(),
                limit: reach,
                last,
            });
            Ok(found)
        })
    }

    fn write(&self, key: String, value: Option<String>) -> Result<(), String> {
        self.check_write(&key, value.as_deref())?;
        let mut record = self.record.lock();
        let replaced = record.writes.get(&key).map(|old| old.as_deref().map_or(0, str::len));
        let bytes =
            record.written_bytes - replaced.unwrap_or(0) + value.as_ref().map_or(0, String::len);
        let (most, mib) = (self.stage.manifest.most_writes, self.stage.manifest.state_mib);
        if bytes > (mib as usize) << 20
            || (replaced.is_none() && record.writes.len() >= most as usize)
        {
            let fix = "raise `most_writes` or `state_mib` if that is right";
            return Err(format!("one delivery may write at most {most} keys and {mib} MiB; {fix}"));
        }
        record.written_bytes = bytes;
        record.writes.insert(key, value.map(Arc::from));
        Ok(())
    }

    fn outside(&self, call: OutsideCall) -> BoxFuture<'_, Answer> {
        let signature = call.signature.clone();
        let mut call = Some(call);
        Box::pin(std::future::poll_fn(move |context| {
            let mut record = self.record.lock();
            let mut unused = record.answers.iter_mut().filter(|answered| !answered.is_used);
            if let Some(answered) = unused.find(|answered| answered.signature == signature) {
                answered.is_used = true;
                return Poll::Ready(answered.answer.clone());
            }
            if let Some(call) = call.take() {
                record.calls.push_back(call);
                record.scope_waker.take().into_iter().for_each(Waker::wake);
            }
            record.callers.push(context.waker().clone());
            Poll::Pending
        }))
    }

    fn look_up(&self, signature: String, answer: Answer) -> Answer {
        let answers = &mut self.record.lock().answers;
        let known = answers
            .iter()
            .position(|answered| answered.signature == signature)
            .unwrap_or_else(|| {
                answers.push(Answered::new(signature, answer));
                answers.len() - 1
            });
        answers[known].is_used = true;
        answers[known].answer.clone()
    }

    fn count(&self, mut name: String, amount: u64) {
        let counts = &mut self.record.lock().counts;
        name.truncate(name.floor_char_boundary(LONGEST_KEY));
        match counts.iter().position(|(own, _)| *own == name) {
            Some(known) => counts[known].1 = counts[known].1.saturating_add(amount),
            None if counts.len() < MOST_COUNTS => counts.push((name, amount)),
            None => {}
        }
    }

    fn wake(&self) -> Option<Wake> {
        self.wake.clone()
    }
}
