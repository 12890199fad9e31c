//! `stagehost check`.

use anyhow::Result;
use stagehost_runtime::{Folders, Runtime};

use crate::config::Config;
use crate::sources::Loaded;
use crate::{Global, terminal};

pub async fn run(global: &Global) -> Result<()> {
    let pipelines = check(Config::read(&global.config)?).await?;
    terminal::report(global.json, &serde_json::json!({ "pipelines": pipelines }), || {
        format!("No problems in {}.", pipelines.join(", "))
    })
}

/// Returns the names of the pipelines.
pub async fn check(config: Config) -> Result<Vec<String>> {
    config.database().and(config.lease()).and(config.memory_bytes()).and(config.access())?;
    // A running daemon's folders must not be touched.
    let scratch = tempfile::tempdir()?;
    let [mirrors, work, logs] = ["mirrors", "work", "logs"].map(|name| scratch.path().join(name));
    let runtime =
        Runtime::new(Folders { compile_cache: config.compile_cache()?, mirrors, work, logs })?;
    let (_, sources) = Loaded::first(config, Vec::new(), runtime).await?;
    sources.check().await?;
    Ok(sources.pipelines.into_iter().map(|own| own.manifest.name).collect())
}
