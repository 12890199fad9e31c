//! Build runners: the operator's command, hosted CI, or the fake.

use merge_queue_model::{
    BatchState, Candidate, CandidateState, Request, RequestState, Settings, ids, markers,
};
use stagehost_sdk::commands::{self, Checkout, Lineage, RunStatus};
use stagehost_sdk::{Error, Result, state};

use crate::forge::RunRequest;
use crate::hosted::Run;
use crate::records::{self, Record};
use crate::{Context, send};

pub struct Runner {
    kind: Kind,
    repository: Option<String>,
    has_batches: bool,
}

enum Kind {
    Command(String),
    /// With what stands for its settings.
    Hosted(String),
    Fake,
}

impl Runner {
    pub fn of(cx: &Context) -> Result<Self> {
        let settings = crate::settings(cx)?;
        let skippable = settings.forge.as_ref().map(|forge| &forge.skippable);
        let hosted = settings
            .hosted()
            .map(|own| Kind::Hosted(ids::digest(&[&format!("{own:?} {skippable:?}")])));
        let Settings { build, repository, max_batch, .. } = settings;
        Ok(Self {
            kind: hosted.or(build.map(Kind::Command)).unwrap_or(Kind::Fake),
            repository,
            has_batches: max_batch > 1,
        })
    }

    /// Changes whenever a pass would no longer say that a new build passes.
    pub fn settings(&self) -> Result<String> {
        Ok(match &self.kind {
            Kind::Command(command) => commands::fingerprint(command)?,
            Kind::Hosted(digest) => digest.clone(),
            Kind::Fake => "fake".to_owned(),
        })
    }

    fn is_fake(&self) -> bool {
        matches!(self.kind, Kind::Fake)
    }

    /// Commits the intent to build: the id is stored before anything starts under it, so a trigger
    /// that is repeated after a crash finds its build instead of leaving one behind.
    pub fn schedule(&self, cx: &mut Context, mut candidate: Candidate) -> Result<()> {
        let number = state::next_id("counter/build")?;
        candidate.build = if !self.is_fake() {
            format!("{}/build/{number}", cx.scope)
        } else {
            let marker = self.marker(&candidate)?;
            format!("fake-{}-{number:08x}", marker)
        };
        (candidate.state, candidate.attempts) = (CandidateState::Composed, candidate.attempts + 1);
        candidate.started_at_ms = cx.now_ms;
        send::build(cx, candidate.id.head, candidate.id.to_string());
        candidate.save()
    }

    /// What the fake is to do with a candidate.
    fn marker(&self, candidate: &Candidate) -> Result<&'static str> {
        let is_marked = |batch: &u64, marker| {
            let request = records::request_of_batch(*batch)?;
            Result::Ok(markers::fake(&request.uris) == Some(marker))
        };
        let head = (!candidate.path.is_control).then_some(&candidate.id.head);
        if head.map_or(Ok(false), |head| is_marked(head, "build-error"))? {
            return Ok("build-error");
        }
        // A batch would otherwise carry a failing change through.
        for batch in candidate.path.base.iter().filter(|_| self.has_batches).chain(head) {
            if is_marked(batch, "build-fail")? {
                return Ok("build-fail");
            }
        }
        Ok("ok")
    }

    pub fn trigger(&self, cx: &mut Context, candidate: &Candidate) -> Result<()> {
        let requests = members(candidate)?;
        if self.is_fake()
            && requests[1].iter().any(|head| markers::fake(&head.uris) == Some("trigger-error"))
        {
            return Err(Error::dead_letter("the fake runner was told to fail the trigger"));
        }
        let (id, commit) = (&*candidate.build, candidate.commit().unwrap_or_default());
        let [base_uris, head_uris] = requests
            .each_ref()
            .map(|own| own.iter().flat_map(|request| request.uris.clone()).collect::<Vec<_>>());
        let command = match &self.kind {
            Kind::Command(command) => command,
            Kind::Fake => return Ok(()),
            Kind::Hosted(_) => {
                let (id, queue, commit) = (id.to_owned(), cx.scope.clone(), commit.to_owned());
                let request = RunRequest { id, queue, commit, base_uris, head_uris, cancel: false };
                return Run::start(cx, request);
            }
        };
        let tip = &candidate.path.tip;
        let env = [
            ("SQ_QUEUE", cx.scope.clone()),
            ("SQ_BUILD_ID", id.to_owned()),
            ("SQ_TIP", tip.clone()),
            ("SQ_COMMIT", commit.to_owned()),
            ("SQ_BASE_URIS", serde_json::to_string(&base_uris)?),
            ("SQ_HEAD_URIS", serde_json::to_string(&head_uris)?),
        ];
        let checkout = self.repository.clone().map(|repository| Checkout {
            repository,
            commit: commit.into(),
            baseline: tip.clone(),
            is_foreign: requests.iter().flatten().any(|request| request.is_foreign),
        });
        let env = env.map(|(name, value)| (name.to_owned(), value));
        let lineage = get_lineage(cx, command, requests.iter().flatten())?;
        Ok(commands::start_build(id, command, checkout.as_ref(), &lineage, &env)?)
    }

    /// Whether a trigger may have gone out for this build.
    pub fn knows(&self, build: &str) -> bool {
        matches!(self.kind, Kind::Command(_)) && !matches!(commands::status(build), RunStatus::Lost)
    }

    /// While the answer is `Running`, the build's end wakes the caller from its hold.
    pub fn status(&self, build: &str) -> Result<RunStatus> {
        if let Some(run) = self.hosted(build)? {
            return Ok(run.status());
        }
        let outcome = build.strip_prefix("fake-").and_then(|rest| Some(rest.rsplit_once('-')?.0));
        match (&self.kind, outcome) {
            (Kind::Command(_), _) => Ok(commands::status(build)),
            (Kind::Fake, Some("ok")) => Ok(RunStatus::Exited((0, String::new()))),
            (Kind::Fake, Some("build-fail")) => {
                Ok(RunStatus::Exited((1, "the fake runner was told to fail".into())))
            }
            (Kind::Fake, Some("build-error")) => {
                Err(Error::dead_letter("the fake runner was told to fail every status call"))
            }
            _ => Ok(RunStatus::Lost),
        }
    }

    /// A build that started on hosted CI stays there, whatever the settings now say.
    pub fn hosted(&self, build: &str) -> Result<Option<Run>> {
        if self.is_fake() { Ok(None) } else { Run::find(build) }
    }

    pub fn cancel(&self, cx: &mut Context, build: &str) -> Result<()> {
        match self.hosted(build)? {
            Some(run) => run.cancel(cx)?,
            None => commands::cancel(build),
        }
        Ok(())
    }

    /// For a build that has ended.
    pub fn forget(&self, build: &str) -> Result<()> {
        self.hosted(build)?.map_or(Ok(()), |run| run.delete())
    }
}

/// Tells the host which of `command`'s caches a checkout with the `included` requests may read.
pub fn get_lineage<'a>(
    cx: &Context,
    command: &str,
    included: impl IntoIterator<Item = &'a Request>,
) -> Result<Lineage> {
    let settings = crate::settings(cx)?;
    let mut lineage = Lineage {
        branch: settings.branch().to_owned(),
        included: included.into_iter().map(format_change_id).collect(),
        landed: Vec::new(),
        abandoned: Vec::new(),
    };
    let Some(repository) = &settings.repository else { return Ok(lineage) };
    for change in commands::list_cached_changes(command, repository) {
        if lineage.included.contains(&change) {
            continue;
        }
        match find_request_state(cx, &change)? {
            Some(RequestState::Landed) => lineage.landed.push(change),
            Some(RequestState::Error | RequestState::Cancelled) | None => {
                lineage.abandoned.push(change)
            }
            Some(_) => {}
        }
    }
    Ok(lineage)
}

/// The digest keeps an id from naming other code after a restore of the database reuses a request's number.
fn format_change_id(request: &Request) -> String {
    let uris: Vec<_> = request.applied_uris().iter().map(String::as_str).collect();
    format!("{}/{}", request.number, ids::digest(&uris))
}

/// `None` if no stored request has this change id.
fn find_request_state(cx: &Context, change: &str) -> Result<Option<RequestState>> {
    let Some(number) = change.split_once('/').and_then(|(number, _)| number.parse().ok()) else {
        return Ok(None);
    };
    let request = records::find_request(cx, &ids::request(&cx.scope, number))?;
    let Some(request) = request.filter(|request| format_change_id(request) == change) else {
        return Ok(None);
    };
    // The branch moves, and the next build starts, before `conclude` updates the request.
    let batch = request.batch.map(records::stored_batch).transpose()?.flatten();
    let has_landed = batch.is_some_and(|batch| batch.state == BatchState::Succeeded);
    Ok(Some(if has_landed { RequestState::Landed } else { request.state }))
}

/// The requests of its base, and its head unless it is a control.
fn members(candidate: &Candidate) -> Result<[Vec<Request>; 2]> {
    let requests = |batches: &[u64]| {
        batches.iter().map(|&batch| records::request_of_batch(batch)).collect::<Result<_>>()
    };
    let head = (!candidate.path.is_control).then_some(candidate.id.head);
    Ok([requests(&candidate.path.base)?, requests(head.as_slice())?])
}
