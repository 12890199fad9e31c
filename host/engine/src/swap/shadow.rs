//! A version that is shown live deliveries after the fact. It runs on a task of its own, so however
//! it behaves it delays no scope.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use stagehost_contract::Registry;
use stagehost_runtime::Component;
use stagehost_store::Store;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::replay::{Recording, differences};

/// A shadow that falls further behind than this skips deliveries.
const BACKLOG: usize = 64;

const EXAMPLES_KEPT: usize = 20;

pub(crate) struct Shadow {
    pub(super) component: Arc<Component>,
    queue: mpsc::Sender<Recording>,
    report: Arc<Mutex<Report>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Default)]
pub struct Report {
    pub same: u64,
    pub different: u64,
    pub skipped: u64,
    /// The latest that differed: which delivery, and how.
    pub examples: VecDeque<(String, Vec<String>)>,
}

impl Shadow {
    pub(super) fn new(
        component: Arc<Component>,
        registry: Arc<Registry>,
        store: Store,
    ) -> Arc<Self> {
        let (queue, mut recordings) = mpsc::channel::<Recording>(BACKLOG);
        let report = Arc::<Mutex<Report>>::default();
        let (shadow, own_report) = (component.clone(), report.clone());
        let task = tokio::spawn(async move {
            while let Some(recording) = recordings.recv().await {
                let replayed = recording.replay(&registry, &shadow, Some(store.clone())).await;
                let lines = replayed.map_or_else(
                    |error| vec![error],
                    |outcome| differences(&recording.outcome, &outcome, true),
                );
                own_report.lock().add(&recording, lines);
            }
        });
        Arc::new(Self { component, queue, report, _task: AbortOnDropHandle::new(task) })
    }

    /// Room for one more recording, if there is any.
    pub fn reserve(&self) -> Option<mpsc::OwnedPermit<Recording>> {
        self.queue.clone().try_reserve_owned().map_err(|_| self.report.lock().skipped += 1).ok()
    }

    pub(super) fn report(&self) -> Report {
        self.report.lock().clone()
    }
}

impl Report {
    fn add(
        &mut self,
        Recording { scope, topic, partition, offset, .. }: &Recording,
        lines: Vec<String>,
    ) {
        if lines.is_empty() {
            self.same += 1;
            return;
        }
        self.different += 1;
        self.examples.push_back((
            format!("{topic} in {scope}, partition {partition}, offset {offset}"),
            lines,
        ));
        self.examples.drain(..self.examples.len().saturating_sub(EXAMPLES_KEPT));
    }
}
