//! Reads the workflows of GitHub Actions or Gitea Actions, and finds those that would skip, cancel or
//! deploy a candidate.

mod analysis;
mod branch_filter;
mod expression;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use forge_common::api::escaped;
use forge_common::{Forge, Step};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use yaml_rust2::YamlLoader;

#[derive(Deserialize)]
struct DirectoryEntry {
    path: String,
    r#type: String,
}

#[derive(Deserialize)]
struct File {
    /// Base64, in lines.
    content: Option<String>,
}

/// Returns a message, with its fix, for each problem in the workflows at `tip`, the tip of `branch`.
pub fn find_problems(forge: &Forge, branch: &str, tip: &str) -> Step<Vec<String>> {
    if forge.settings.hosted().is_none() {
        return Ok(Vec::new());
    }
    let mut problems = Vec::new();
    let mut workflows = BTreeMap::new();
    for path in list_workflow_paths(forge, tip)? {
        let file: Option<File> = get_contents(forge, &path, tip)?;
        let encoded = file.and_then(|file| file.content).unwrap_or_default();
        let bytes = BASE64_STANDARD
            .decode(encoded.replace(['\n', '\r'], ""))
            .map_err(|error| format!("cannot decode {path}: {error}"))?;
        let text = String::from_utf8_lossy(&bytes);
        match YamlLoader::load_from_str(text.trim_start_matches('\u{feff}')) {
            Ok(documents) => {
                workflows.extend(documents.into_iter().next().map(|root| (path, root)))
            }
            Err(error) => problems.push(format!("{path} is not valid YAML: {error}")),
        }
    }
    problems.extend(analysis::find_problems(&forge.settings, branch, &workflows));
    Ok(problems)
}

fn list_workflow_paths(forge: &Forge, commit: &str) -> Step<Vec<String>> {
    for directory in forge.host.workflow_directories() {
        if let Some(entries) = get_contents::<Vec<DirectoryEntry>>(forge, directory, commit)? {
            let files = entries.into_iter().filter(|entry| entry.r#type == "file");
            let paths = files.map(|entry| entry.path);
            return Ok(paths
                .filter(|path| path.ends_with(".yml") || path.ends_with(".yaml"))
                .collect());
        }
    }
    Ok(Vec::new())
}

fn get_contents<T: DeserializeOwned>(forge: &Forge, path: &str, commit: &str) -> Step<Option<T>> {
    let path = path.split('/').map(escaped).collect::<Vec<_>>().join("/");
    forge.api.get(&forge.path(&format!("/contents/{path}?ref={commit}")))?.json_if_there()
}
