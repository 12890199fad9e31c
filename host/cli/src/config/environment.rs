//! What the configuration takes from variables: overrides, and secrets.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

/// Two underscores, as one is also used by variables that are no keys, such as those that Kubernetes adds.
pub(super) const PREFIX: &str = "STAGEHOST__";

/// `STAGEHOST__QUEUES__MAIN__BUDGET=8` sets `budget` in `[queues.main]`. Returns the variables that it used.
pub(super) fn apply_overrides(root: &mut toml::Table) -> Result<Vec<String>> {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut variables: Vec<_> = variables.filter(|(name, _)| name.starts_with(PREFIX)).collect();
    variables.sort();
    for (name, text) in &variables {
        let (mut table, mut parts) = (&mut *root, name[PREFIX.len()..].split("__").peekable());
        while let Some(part) = parts.next() {
            let is_meant = |key: &&String| {
                key.replace(|c: char| !c.is_ascii_alphanumeric(), "_").eq_ignore_ascii_case(part)
            };
            let key = table.keys().find(is_meant).cloned().unwrap_or(part.to_lowercase());
            if parts.peek().is_none() {
                table.insert(key, text.parse().unwrap_or_else(|_| text.as_str().into()));
                break;
            }
            let inner = table.entry(key).or_insert(toml::Table::new().into()).as_table_mut();
            table =
                inner.with_context(|| format!("{name}: `{}` is no table", part.to_lowercase()))?;
        }
    }
    Ok(variables.into_iter().map(|(name, _)| name).collect())
}

/// From the variable, or from the file that `<variable>_FILE` names.
pub fn secret(variable: &str, what: &str) -> Result<String> {
    // It is not repeated, since it may be the secret itself.
    let is_name = variable.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    ensure!(is_name, "a key that ends in `_env` takes the name of a variable; put {what} in that");
    let is_plain =
        !variable.contains(char::is_lowercase) && variable.matches(char::is_numeric).count() < 5;
    let named = if is_plain { variable } else { "that it names" };
    optional_secret(variable)?
        .with_context(|| format!("the variable {named} is not set; put {what} in it"))
}

pub fn optional_secret(variable: &str) -> Result<Option<String>> {
    let text = match (
        std::env::var(variable).ok().filter(|own| !own.trim().is_empty()),
        secret_file(variable),
    ) {
        (Some(_), Some(_)) => bail!("set either {variable} or {variable}_FILE, not both"),
        // The path is not repeated either.
        (None, Some(file)) => std::fs::read_to_string(file)
            .with_context(|| format!("cannot read the file that {variable}_FILE names"))?,
        (own, None) => own.unwrap_or_default(),
    };
    Ok(Some(text.trim_start_matches('\u{feff}').trim().to_owned())
        .filter(|secret| !secret.is_empty()))
}

pub(super) fn secret_file(variable: &str) -> Option<PathBuf> {
    std::env::var_os(format!("{variable}_FILE")).and_then(|file| std::path::absolute(file).ok())
}
