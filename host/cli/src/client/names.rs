//! Tells a misspelt name from a true "there is nothing".

use anyhow::{Result, ensure};
use stagehost_api::admin::{GetWiringRequest, Selection};
use stagehost_contract::{FAILED_IN_BRIDGE, FAILED_IN_ROUTING, suggest};

use super::Connection;

/// For when a selection found nothing. Before that any name will do, as a queue that is gone leaves its messages.
pub async fn check(daemon: &Connection, selection: &Selection) -> Result<()> {
    let Selection { pipeline, scope, failed_in, .. } = selection;
    let mut pipelines =
        daemon.client.admin().get_wiring(GetWiringRequest {}).await?.into_inner().pipelines;
    pipelines.retain(|own| pipeline.is_empty() || own.name == *pipeline);

    let scopes = || pipelines.iter().flat_map(|own| &own.scopes).map(String::as_str);
    let takes_any = pipelines.iter().any(|own| own.takes_any_scope);
    ensure!(
        scope.is_empty() || takes_any || scopes().any(|own| own == scope || own.contains('*')),
        "there is no scope `{scope}`; {}",
        suggest(scope, scopes())
    );
    let stages = || pipelines.iter().flat_map(|own| &own.stages).map(|own| own.name.as_str());
    let is_no_stage =
        ["", FAILED_IN_ROUTING].contains(&&**failed_in) || failed_in.starts_with(FAILED_IN_BRIDGE);
    ensure!(
        is_no_stage || stages().any(|own| own == failed_in),
        "there is no stage `{failed_in}`; {}",
        suggest(failed_in, stages())
    );
    Ok(())
}

pub async fn check_scope(daemon: &Connection, pipeline: &str, scope: &str) -> Result<()> {
    let (pipeline, scope) = (pipeline.to_owned(), scope.to_owned());
    check(daemon, &Selection { pipeline, scope, ..Selection::default() }).await
}
