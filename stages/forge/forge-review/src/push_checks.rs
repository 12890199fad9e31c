//! Satisfies GitHub's classic branch protection, which requires its checks on the pushed commit itself.

use forge_common::checks::{self, CheckState, OWN_CONTEXT, Required};
use forge_common::{Forge, Step, Urgency};
use serde_json::{Value, json};
use stagehost_sdk::git::{self, Pushed};

/// Returns an error message if `commit` lacks one of `required` that the queue cannot set. That is so
/// after a retry or a skip marker, when CI has run on a copy of the commit.
pub fn describe_missing_checks(
    forge: &Forge,
    required: &[Required],
    commit: &str,
) -> Step<Option<String>> {
    let mut required = required.to_vec();
    required.retain(|check| !check.has_name(OWN_CONTEXT));
    if required.is_empty() {
        return Ok(None);
    }
    let missing = if has_commit(forge, commit)? {
        let mut unmet = forge.unmet(&required, commit)?;
        // GitHub accepts a skipped check.
        unmet.retain(|check| check.state != CheckState::Skipped);
        checks::describe(&unmet)
    } else {
        "CI has not run on it".to_owned()
    };
    Ok((!missing.is_empty()).then(|| {
        format!(
            "the branch protection setting \"Require status checks to pass before merging\" rejects \
             commit {commit:.12} ({missing}); require the checks in a ruleset that the queue may bypass instead"
        )
    }))
}

/// Whether GitHub has `commit`. It lacks one that was built only locally, or as a copy.
fn has_commit(forge: &Forge, commit: &str) -> Step<bool> {
    let reply = forge.api.get(&forge.path(&format!("/git/commits/{commit}")))?;
    Ok(reply.json_if_there::<Value>()?.is_some())
}

/// Sets the queue's status on `commit` to `success`, if it is among `required`.
pub fn set_own_status(
    forge: &Forge,
    required: &[Required],
    commit: &str,
    permit_holder: &str,
) -> Step<()> {
    if !required.iter().any(|check| check.has_name(OWN_CONTEXT)) {
        return Ok(());
    }
    let is_uploaded = has_commit(forge, commit)?;
    if is_uploaded && has_own_success(forge, commit)? {
        return Ok(());
    }
    forge.permit(permit_holder, Urgency::Needed)?;
    let post_status = || {
        let body = json!({ "context": OWN_CONTEXT, "state": "success", "description": "Passed in the queue" });
        forge.api.send("POST", &forge.path(&format!("/statuses/{commit}")), &body)?.ok().map(drop)
    };
    if is_uploaded {
        return post_status();
    }
    // A push to a ref that is no branch starts no workflow.
    let upload_ref = format!("refs/stagehost/landing/{commit}");
    if let Pushed::Refused(message) = git::push(&forge.repository, &upload_ref, "", commit, true)? {
        return Err(format!("the remote refused {upload_ref}:\n{message}").into());
    }
    let posted = post_status();
    git::push(&forge.repository, &upload_ref, commit, "", true)?;
    posted
}

fn has_own_success(forge: &Forge, commit: &str) -> Step<bool> {
    let reports = forge.host.reports(forge, commit, false)?;
    let own_reports = reports.iter().filter(|report| report.name == OWN_CONTEXT);
    let latest = own_reports.max_by_key(|report| report.id);
    Ok(latest.is_some_and(|report| report.state == CheckState::Passed))
}
