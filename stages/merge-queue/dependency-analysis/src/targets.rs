//! Asks the operator's command which build targets a request affects.

use merge_queue_common::runner::get_lineage;
use merge_queue_common::{Context, records};
use merge_queue_model::uri::ChangeUri;
use merge_queue_model::{Lanes, Request, Settings, ids};
use stagehost_sdk::Result;
use stagehost_sdk::commands::{self, Checkout, RunStatus};
use stagehost_sdk::log::{self, Level};

/// `None` while it runs. If it fails there are none, and the request conflicts with everything.
pub fn list(
    cx: &Context,
    settings: &Settings,
    command: &str,
    request: &Request,
) -> Result<Option<Vec<String>>> {
    let (id, tip) = (ids::request(&cx.scope, request.number), records::branch()?.tip);
    let lineage = get_lineage(cx, command, [request])?;
    let mut targets = Vec::new();
    // The changes of a stack need not be cut from each other.
    for (place, uri) in request.applied_uris().iter().enumerate() {
        let Ok(ChangeUri::Git(pinned) | ChangeUri::GitHub(pinned)) = ChangeUri::parse(uri) else {
            return Ok(Some(Vec::new()));
        };
        let (key, repository) =
            (format!("{id}/targets/{place}"), settings.repository.clone().unwrap_or_default());
        let env = [("SQ_QUEUE", &cx.scope), ("SQ_TIP", &tip), ("SQ_COMMIT", &pinned.commit)];
        let env = env.map(|(name, value)| (name.to_owned(), value.clone()));
        let checkout = Checkout {
            repository,
            commit: pinned.commit,
            baseline: tip.clone(),
            is_foreign: request.is_foreign,
        };
        commands::start_build(&key, command, Some(&checkout), &lineage, &env)?;
        let listed: Vec<_> = match commands::status(&key) {
            RunStatus::Running | RunStatus::Lost | RunStatus::Cancelled => return Ok(None),
            RunStatus::Exited((0, _)) => commands::output(&key)
                .lines()
                .map(str::trim)
                .filter(|line| !line.is_empty())
                .map(str::to_owned)
                .collect(),
            failure => {
                log::write(
                    Level::Warn,
                    &format!("`{command}` failed, so {id} conflicts with everything: {failure:?}"),
                );
                Vec::new()
            }
        };
        if listed.is_empty() || targets.len() + listed.len() > Lanes::MOST_PATHS {
            return Ok(Some(Vec::new()));
        }
        // Only equality matters, and every later message has to hold them.
        targets.extend(
            listed
                .into_iter()
                .map(|name| if name.len() > 255 { ids::digest(&[&name]) } else { name }),
        );
    }
    Ok(Some(targets))
}
