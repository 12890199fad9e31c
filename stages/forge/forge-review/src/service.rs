//! The `Forge` service, which answers the command line.

use forge_common::checks::{CheckState, Required};
use forge_common::{Forge, Step, Stop, queue_branch};
use merge_queue_common::contract::topics::Outgoing;
use merge_queue_common::forge::{
    ExamineRequest, ExamineResponse, ResolveRequest, ResolveResponse, TryChecksRequest,
    TryChecksResponse,
};
use merge_queue_common::settings_of;
use merge_queue_model::Hosted;
use merge_queue_model::uri::{Location, pull_request};
use stagehost_sdk::{Call, Code, Status, git};

use self::generated::exports::contract::submitqueue::forge::Guest;
use crate::examination::{self, Examined};

merge_queue_common::service!("contract:submitqueue/forge-service", Service);

struct Service;

type Reply<T> = Result<(T, Vec<Outgoing>), Status>;

fn reply<T>(call: &Call, answer: impl FnOnce(&Forge) -> Step<Option<T>>) -> Reply<T> {
    let forge = Forge::of(call.scope.as_deref().unwrap_or_default(), call.now_ms)?;
    to_reply(forge.as_ref().map_or(Ok(None), answer))
}

fn to_reply<T>(answer: Step<Option<T>>) -> Reply<T> {
    match answer {
        Ok(Some(response)) => Ok((response, Vec::new())),
        Ok(None) => Err(Status::new(Code::NotFound, "that is not for this queue")),
        Err(Stop::Fault(error)) => Err(error.into()),
        Err(stop) => Err(Status::new(Code::FailedPrecondition, stop.reason().unwrap_or_default())),
    }
}

impl Guest for Service {
    fn resolve(
        call: Call,
        ResolveRequest { queue: scope, url }: ResolveRequest,
    ) -> Reply<ResolveResponse> {
        reply(&call, |forge| {
            let named = pull_request(&url)
                .filter(|(own, _)| own.is_same(&Location::of_remote(&forge.remote)));
            let Some((_, number)) = named else { return Ok(None) };
            let pull = forge
                .pull(number)?
                .ok_or(format!("{} has no pull request #{number}", forge.full_name))?;
            let queue = forge.queue_for_pull(&scope, &pull)?;
            Ok(queue.map(|queue| ResolveResponse { queue, uri: forge.host.uri(forge, &pull) }))
        })
    }

    fn examine(call: Call, _: ExamineRequest) -> Reply<ExamineResponse> {
        let settings = settings_of(call.scope.as_deref().unwrap_or_default())?;
        // Buildkite needs queue branches, and no code host.
        if settings.forge.is_none() && settings.hosted().is_some() {
            return to_reply(examination::find_branch_conflict(&settings).map(|conflict| {
                let problems = Vec::from_iter(conflict);
                Some(ExamineResponse { problems, required_checks: Vec::new() })
            }));
        }
        reply(&call, |forge| {
            let Examined { problems, required_checks } = match examination::examine(forge) {
                Err(Stop::Away(reason)) => {
                    let problem = reason
                        .replace(forge_common::api::FIX, "; does the token cover this repository?");
                    Examined { problems: vec![problem], ..Examined::default() }
                }
                other => other?,
            };
            Ok(Some(ExamineResponse { problems, required_checks }))
        })
    }

    fn try_checks(
        call: Call,
        TryChecksRequest { mut commit, is_last, .. }: TryChecksRequest,
    ) -> Reply<TryChecksResponse> {
        reply(&call, |forge| {
            let Some(Hosted::Checks(names)) = forge.settings.hosted() else { return Ok(None) };
            let (Forge { repository, settings, .. }, (target, tip)) =
                (forge, examination::branch_of(&forge.repository, &forge.settings)?);
            let branch = queue_branch::name(settings, &target, "doctor");
            if commit.is_empty() {
                git::fetch(repository, &tip, &format!("refs/heads/{target}"))?;
                let twin =
                    queue_branch::twin(repository, settings, &tip, &call.now_ms.to_string())?;
                commit = twin.ok_or(format!("{target} moved while it was being fetched"))?;
                queue_branch::point(repository, &branch, "", &commit)?;
            }
            let required = match forge.resolve_checks(names, &target) {
                // `Examine` reports rules that cannot be read.
                Err(Stop::Away(_)) => Required::named(names),
                required => required?,
            };
            let mut unmet = forge.unmet(&required, &commit)?;
            unmet.retain(|check| matches!(check.state, CheckState::Missing | CheckState::Skipped));
            if is_last || unmet.is_empty() {
                forge.host.cancel_runs(forge, &branch).ok();
                queue_branch::point(repository, &branch, &commit, "")?;
            }
            Ok(Some(TryChecksResponse {
                branch,
                commit,
                silent_checks: unmet.into_iter().map(|check| check.name).collect(),
            }))
        })
    }
}
