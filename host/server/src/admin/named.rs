//! Settings, and the repositories and commands that the operator named.

use stagehost_api::admin::*;
use stagehost_engine::Error;

use super::{Context, Result, given};

pub async fn get_settings(
    Context { engine, .. }: &Context<'_>,
    request: GetSettingsRequest,
) -> Result<GetSettingsResponse> {
    let wiring = engine.wiring();
    let found = wiring.pipeline(&request.pipeline)?.settings_of(given(&request.scope))?;
    Ok(GetSettingsResponse { settings: found.to_owned() })
}

pub async fn resolve_ref(
    Context { engine, method, .. }: &Context<'_>,
    request: ResolveRefRequest,
) -> Result<ResolveRefResponse> {
    let wiring = engine.wiring();
    if method.caller.is_limited() {
        let settings = wiring.pipeline(&request.pipeline)?.settings_of(Some(&request.scope))?;
        if !settings
            .parse()
            .is_ok_and(|own: serde_json::Value| own["repository"] == *request.repository)
        {
            return Err(Error::NotFound(format!("`{}` has no such repository", request.scope)));
        }
    }
    let (git, name) = (&wiring.runtime.git, &request.r#ref);
    let location =
        git.location(&request.repository).map_err(|error| Error::NotFound(error.to_string()))?;
    let commit = git.resolve(&request.repository, name).await;
    let commit =
        commit.map_err(|words| Error::Unavailable(format!("cannot read {location}: {words}")))?;
    let commit = commit.ok_or_else(|| {
        Error::NotFound(format!(
            "{location} has no {name}; check the name, and push the branch first"
        ))
    })?;
    Ok(ResolveRefResponse { commit, location })
}

pub async fn get_run_log(cx: &Context<'_>, request: GetRunLogRequest) -> Result<GetRunLogResponse> {
    let key = &request.key;
    match cx.engine.wiring().runtime.commands.log(&request.pipeline, &request.scope, key).await {
        Ok(log) => Ok(GetRunLogResponse { log }),
        Err(error) => (cx.gather("GetRunLog", &request).await.pop()).ok_or_else(|| {
            Error::NotFound(format!("no running host has a log for `{key}`: {error}"))
        }),
    }
}
