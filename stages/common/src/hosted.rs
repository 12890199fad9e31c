//! Builds on hosted CI. The forge pipeline runs them, and this keeps what it last said of each.

use serde::{Deserialize, Serialize};
use stagehost_sdk::commands::RunStatus;
use stagehost_sdk::{Result, state};

use crate::forge::{RunRequest, RunResult, RunState};
use crate::records::Record;
use crate::{Context, Payload, send};

/// It is kept until its build's result has been used.
#[derive(Default, Serialize, Deserialize)]
pub struct Run {
    id: String,
    phase: Phase,
    is_cancelled: bool,
    pub reason: String,
    pub url: String,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Phase {
    #[default]
    Asked,
    Running,
    Passed,
    Failed,
    Interrupted,
    Stopped,
}

impl Record for Run {
    fn key(&self) -> String {
        run_key(&self.id)
    }
}

fn run_key(id: &str) -> String {
    format!("run/{id}")
}

impl Run {
    pub fn find(id: &str) -> Result<Option<Self>> {
        state::get(&run_key(id))
    }

    /// Does nothing if it has been started.
    pub(crate) fn start(cx: &mut Context, request: RunRequest) -> Result<()> {
        if Self::find(&request.id)?.is_some() {
            return Ok(());
        }
        let run = Self { id: request.id.clone(), ..Self::default() };
        send::to_forge(cx, &run.id, Payload::RunRequest(request));
        run.save()
    }

    pub(crate) fn cancel(mut self, cx: &mut Context) -> Result<()> {
        if std::mem::replace(&mut self.is_cancelled, true)
            || !matches!(self.status(), RunStatus::Running)
        {
            return Ok(());
        }
        let (id, queue, (commit, base_uris, head_uris)) =
            (self.id.clone(), cx.scope.clone(), Default::default());
        let request = RunRequest { id, queue, commit, base_uris, head_uris, cancel: true };
        send::to_forge(cx, &self.id, Payload::RunRequest(request));
        self.save()
    }

    /// Stores a result, and wakes the build that waits for it.
    pub fn hear(
        cx: &mut Context,
        RunResult { id, state, reason, url, .. }: RunResult,
    ) -> Result<()> {
        let running = Self::find(&id)?.filter(|run| matches!(run.status(), RunStatus::Running));
        let Some(run) = running else { return Ok(()) };
        let phase = match state {
            RunState::Running => Phase::Running,
            RunState::Passed => Phase::Passed,
            RunState::Failed => Phase::Failed,
            RunState::Stopped => Phase::Stopped,
            _ => Phase::Interrupted,
        };
        send::build_signal(cx, &run.id);
        Self { phase, reason, url, ..run }.save()
    }

    pub fn is_answered(&self) -> bool {
        self.phase != Phase::Asked
    }

    pub(crate) fn status(&self) -> RunStatus {
        match self.phase {
            Phase::Asked | Phase::Running => RunStatus::Running,
            Phase::Passed => RunStatus::Exited((0, String::new())),
            Phase::Failed => RunStatus::Exited((1, self.reason.clone())),
            Phase::Interrupted => RunStatus::Interrupted(self.reason.clone()),
            Phase::Stopped => RunStatus::Cancelled,
        }
    }
}
