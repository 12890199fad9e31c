//! A Buildkite pipeline. Each build carries its id as metadata, and is found by that.

use forge_common::Step;
use forge_common::api::{Api, escaped};
use merge_queue_common::forge::RunState;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{Run, Runner};

pub struct Buildkite(Api);

#[derive(Deserialize)]
struct Build {
    number: u64,
    state: String,
    /// It waits at a block step, whatever its state.
    #[serde(default)]
    blocked: bool,
    web_url: String,
    #[serde(default)]
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
struct Job {
    r#type: String,
    state: Option<String>,
    label: Option<String>,
}

impl Job {
    fn runs_code(&self) -> bool {
        matches!(&*self.r#type, "script" | "trigger")
    }

    fn has_state(&self, states: &[&str]) -> bool {
        states.contains(&self.state.as_deref().unwrap_or_default())
    }
}

impl Build {
    /// The result of a build that has stopped at a block step, which nobody is expected to unblock.
    /// `None` if it has not stopped at one.
    fn get_blocked_result(&self) -> Option<(RunState, String)> {
        const ACTIVE_STATES: [&str; 7] =
            ["scheduled", "reserved", "assigned", "accepted", "running", "limiting", "limited"];
        const UNSTARTED_STATES: [&str; 4] = ["", "pending", "waiting", "blocked"];
        let block_step =
            self.jobs.iter().find(|job| job.r#type == "manual" && job.has_state(&["blocked"]))?;
        let has_job_in =
            |states: &[&str]| self.jobs.iter().any(|job| job.runs_code() && job.has_state(states));
        let is_stopped = self.blocked && matches!(&*self.state, "passed" | "blocked" | "running");
        if !is_stopped || has_job_in(&ACTIVE_STATES) {
            return None;
        }
        if self.state == "passed" && has_job_in(&["passed"]) && !has_job_in(&UNSTARTED_STATES) {
            return Some((RunState::Passed, String::new()));
        }
        let reason = format!(
            "Buildkite stopped at the block step `{:.200}`, before the build was complete; skip that \
             step, and any deployment after it, when `SQ_QUEUE` is set",
            block_step.label.as_deref().unwrap_or_default()
        );
        Some((RunState::Failed, reason))
    }
}

impl Buildkite {
    pub fn at(url: &str, now_ms: i64) -> Self {
        Self(Api { root: url.trim_end_matches('/').to_owned(), headers: &[], now_ms })
    }

    fn find(&self, run: &Run) -> Step<Option<Build>> {
        let query =
            format!("/builds?commit={}&meta_data%5Bsq_build%5D={}", run.commit, escaped(&run.id));
        Ok(self.0.get(&query)?.json::<Vec<Build>>()?.pop())
    }
}

impl Runner for Buildkite {
    fn start(&self, run: &mut Run) -> Step<Option<u64>> {
        let env: Map<_, _> =
            run.values().into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
        let body = json!({
            "commit": run.commit,
            "branch": run.branch,
            "message": format!("Merge queue build {}", run.id),
            "env": env,
            "meta_data": { "sq_build": run.id },
            // The pipeline should leave queue branches alone, or the push would start a build too.
            "ignore_pipeline_branch_filters": true,
        });
        let build = match self.find(run)? {
            Some(build) => build,
            None => {
                let reply = self.0.send("POST", "/builds", &body)?;
                if reply.status() == 422 {
                    let message = reply.message();
                    run.refusal = Some(format!("Buildkite refused to start it: {message:.300}"));
                    return Ok(None);
                }
                reply.json()?
            }
        };
        run.url = build.web_url;
        Ok(Some(build.number))
    }

    fn look(&self, run: &mut Run) -> Step<(RunState, String)> {
        let found: Option<Build> =
            self.0.get(&format!("/builds/{}", run.number.unwrap_or_default()))?.json_if_there()?;
        if let Some(result) = found.as_ref().and_then(Build::get_blocked_result) {
            return Ok(result);
        }
        let Some(Build { state, blocked, .. }) = found else {
            return Ok((RunState::Interrupted, "Buildkite has lost it".to_owned()));
        };
        let state = if blocked && state == "passed" { "blocked" } else { &state };
        let meaning = match state {
            "passed" => RunState::Passed,
            "failed" => RunState::Failed,
            "canceling" | "canceled" | "skipped" | "not_run" => RunState::Interrupted,
            _ => RunState::Running,
        };
        Ok((meaning, format!("Buildkite has it as `{state}`")))
    }

    fn cancel(&self, run: &Run) -> Step<()> {
        match self.find(run)?.filter(|build| !["failed", "canceled"].contains(&&*build.state)) {
            Some(build) => self
                .0
                .send("PUT", &format!("/builds/{}/cancel", build.number), &Value::Null)?
                .ok_or_moot(),
            None => Ok(()),
        }
    }
}
