//! The `settings` interface. The host hands settings over without knowing what they mean.

use std::collections::BTreeMap;

use crate::bindings::stagehost::stage::settings::Host;
use crate::instance::Instance;

/// A pipeline's settings, as JSON.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub pipeline: String,
    /// Each declared scope's own, laid over the pipeline's. `None` if scopes are not declared.
    pub scopes: Option<BTreeMap<String, String>>,
}

impl Settings {
    pub fn of(&self, scope: Option<&str>) -> Option<&str> {
        match (&self.scopes, scope) {
            (Some(scopes), Some(scope)) => scopes.get(self.declared_as(scope)?).map(String::as_str),
            _ => Some(&self.pipeline),
        }
    }

    /// The scope's own name if that is declared, and otherwise the longest pattern that it fits.
    fn declared_as(&self, scope: &str) -> Option<&str> {
        let scopes = self.scopes.as_ref()?;
        let fits = |pattern: &&String| {
            pattern.split_once('*').is_some_and(|(start, end)| {
                scope.len() >= pattern.len() && scope.starts_with(start) && scope.ends_with(end)
            })
        };
        let own = scopes.get_key_value(scope).map(|(name, _)| name);
        own.or_else(|| scopes.keys().filter(fits).max_by_key(|own| own.len())).map(String::as_str)
    }

    pub fn declared_scopes(&self) -> impl Iterator<Item = &str> {
        self.scopes.iter().flat_map(BTreeMap::keys).map(String::as_str)
    }
}

impl Host for Instance {
    fn get(&mut self) -> wasmtime::Result<Option<String>> {
        let scope = self.transaction.as_ref().map(|transaction| &**transaction.scope());
        Ok(self.host.settings.of(scope).map(str::to_owned))
    }

    fn declared_as(&mut self) -> wasmtime::Result<Option<String>> {
        let scope = self.transaction.as_ref().map(|transaction| &**transaction.scope());
        let name = scope.and_then(|scope| self.host.settings.declared_as(scope));
        self.look_up("settings.declared-as".to_owned(), name.map(str::to_owned))
    }

    fn scopes(&mut self) -> wasmtime::Result<Vec<String>> {
        Ok(self.host.settings.declared_scopes().map(str::to_owned).collect())
    }
}
