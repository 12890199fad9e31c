//! A workflow of GitHub Actions, dispatched on the queue branch. That branch is how its run is found.

use forge_common::api::escaped;
use forge_common::checks::CheckState;
use forge_common::{Forge, Step};
use merge_queue_common::forge::RunState;
use serde::Deserialize;
use serde_json::json;

use crate::{Run, Runner};

pub struct Actions<'a> {
    pub forge: &'a Forge,
    pub own: &'a merge_queue_model::Actions,
}

#[derive(Deserialize)]
struct WorkflowRun {
    id: u64,
    html_url: String,
    status: Option<String>,
    conclusion: Option<String>,
}

impl Actions<'_> {
    fn path(&self, rest: &str) -> String {
        self.forge.path(&format!("/actions/workflows/{}{rest}", escaped(&self.own.workflow)))
    }

    fn find(&self, run: &Run) -> Step<Option<WorkflowRun>> {
        #[derive(Deserialize)]
        struct Runs {
            workflow_runs: Vec<WorkflowRun>,
        }
        let query = format!(
            "/runs?event=workflow_dispatch&branch={}&head_sha={}",
            escaped(&run.branch),
            run.commit
        );
        Ok(self.forge.api.get(&self.path(&query))?.json::<Runs>()?.workflow_runs.pop())
    }
}

impl Runner for Actions<'_> {
    fn start(&self, run: &mut Run) -> Step<Option<u64>> {
        if let Some(found) = self.find(run)? {
            run.url = found.html_url;
            return Ok(Some(found.id));
        }
        let mut inputs = self.own.inputs.clone();
        inputs.extend(run.values().map(|(name, value)| (name.to_lowercase(), value)));
        // Enterprise Server up to 3.20 rejects `return_run_details`, so `look` finds the run by its branch.
        let body = json!({ "ref": run.branch, "inputs": inputs });
        let reply = self.forge.api.send("POST", &self.path("/dispatches"), &body)?;
        if reply.status() == 422 {
            // The change may have broken the workflow. Building the branch alone will tell.
            run.refusal = Some(format!("GitHub refused to start it: {:.300}", reply.message()));
        } else {
            reply.ok()?;
        }
        Ok(None)
    }

    fn look(&self, run: &mut Run) -> Step<(RunState, String)> {
        let workflow = &self.own.workflow;
        let found = match run.number {
            Some(id) => self
                .forge
                .api
                .get(&self.forge.path(&format!("/actions/runs/{id}")))?
                .json_if_there()?,
            None => self.find(run)?,
        };
        let Some(WorkflowRun { id, html_url, status, conclusion }) = found else {
            let state =
                if run.number.is_some() { RunState::Interrupted } else { RunState::Running };
            return Ok((state, format!("GitHub has no run of {workflow} for it")));
        };
        (run.number, run.url) = (Some(id), html_url);
        let conclusion =
            conclusion.filter(|_| status.as_deref() == Some("completed")).unwrap_or_default();
        let state = match CheckState::of(&conclusion) {
            CheckState::Passed => RunState::Passed,
            CheckState::Failed => RunState::Failed,
            CheckState::Running => {
                return Ok((RunState::Running, format!("{workflow} has not finished")));
            }
            _ => RunState::Interrupted,
        };
        Ok((state, format!("{workflow} ended as `{conclusion}`")))
    }

    fn cancel(&self, run: &Run) -> Step<()> {
        self.forge.host.cancel_runs(self.forge, &run.branch)
    }
}
