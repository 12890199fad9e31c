//! A queue's settings for its code host and for hosted CI. `docs/pull-requests.md` describes each.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Forge {
    pub r#type: ForgeType,
    api: Option<String>,
    #[serde(default = "default_label")]
    pub label: String,
    /// These two add to what the branch's protection asks of a pull request.
    #[serde(default)]
    pub approvals: usize,
    #[serde(default)]
    pub checks: Vec<String>,
    /// Checks that count as passed when they are skipped.
    #[serde(default)]
    pub skippable: Vec<String>,
    /// The ids of private apps, by slug. GitHub does not tell them, and a protection may ask for one.
    #[serde(default)]
    pub app_ids: BTreeMap<String, u64>,
    /// Logins whose labels and comments count without write access, which GitHub never reports for an app.
    #[serde(default)]
    pub allowed_bots: Vec<String>,
    /// Rules of the branch that the queue cannot check, and may push past.
    #[serde(default)]
    pub ignore_rules: Vec<String>,
    #[serde(default = "default_message")]
    pub message: String,
    /// Patterns of the branches that outlive their pull requests, and so are never rewritten.
    #[serde(default = "default_lasting")]
    pub lasting_branches: Vec<String>,
    /// Shorter notices a lost webhook sooner, and makes more requests.
    #[serde(default = "default_sweep", with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub sweep: Duration,
    write_limits: Option<Vec<WriteLimit>>,
    /// For the stages of a `plugin`.
    #[serde(default)]
    pub settings: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum ForgeType {
    GitHub,
    #[serde(alias = "forgejo")]
    Gitea,
    /// The bundled stages leave it to ones that the operator adds.
    Plugin,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct WriteLimit {
    pub most: usize,
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub per: Duration,
}

/// A workflow of GitHub Actions, started by dispatch.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Actions {
    pub workflow: String,
    #[serde(default)]
    pub inputs: BTreeMap<String, String>,
}

fn default_label() -> String {
    "land".to_owned()
}

fn default_message() -> String {
    "{title} (#{number})\n\n{body}".to_owned()
}

fn default_lasting() -> Vec<String> {
    ["main", "master", "develop", "release/*", "release-*"].map(str::to_owned).into()
}

fn default_sweep() -> Duration {
    Duration::from_secs(60)
}

impl ForgeType {
    /// Where the API of the server with this remote usually is.
    pub fn usual_api(self, remote: &str) -> String {
        let host = crate::uri::Location::of_remote(remote).host;
        let web = remote
            .trim_end_matches('/')
            .rsplitn(3, '/')
            .nth(2)
            .filter(|_| remote.starts_with("http"));
        let web = web.map_or(format!("https://{host}"), str::to_owned);
        match self {
            Self::GitHub if host == "github.com" || host.ends_with(".ghe.com") => {
                format!("https://api.{host}")
            }
            Self::GitHub => format!("{web}/api/v3"),
            _ => format!("{web}/api/v1"),
        }
    }
}

impl Forge {
    pub fn api(&self, remote: &str) -> String {
        let given = self.api.as_deref().map(|api| api.trim_end_matches('/').to_owned());
        given.unwrap_or_else(|| self.r#type.usual_api(remote))
    }

    pub fn write_limits(&self) -> Vec<WriteLimit> {
        let github = [(80, 60), (500, 3600)]
            .map(|(most, seconds)| WriteLimit { most, per: Duration::from_secs(seconds) });
        self.write_limits.clone().unwrap_or_else(|| {
            if self.r#type == ForgeType::GitHub { github.into() } else { Vec::new() }
        })
    }

    /// Fills the template in one pass, so that a title which holds `{body}` stays as it is.
    pub fn render_message(&self, values: &[(&str, &str)]) -> String {
        let mut parts = self.message.split('{');
        let mut message = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let filled = values.iter().find_map(|(name, value)| {
                Some([value, part.strip_prefix(name)?.strip_prefix('}')?].concat())
            });
            message += &filled.unwrap_or_else(|| format!("{{{part}"));
        }
        message.replace("\r\n", "\n").trim().to_owned()
    }

    pub(crate) fn rules(&self) -> [(bool, &'static str); 5] {
        let plain = self
            .render_message(&["title", "body", "number", "url", "author"].map(|name| (name, "x")));
        [
            (self.label.trim().is_empty(), "`forge.label` must not be empty"),
            (
                plain.is_empty() || plain.contains('{'),
                "`forge.message` must not be empty, and can name only {title}, {body}, {number}, {url} and {author}",
            ),
            (self.sweep < crate::settings::SHORTEST_WAIT, "`forge.sweep` must be at least 100ms"),
            (
                self.api.as_ref().is_some_and(|api| !api.starts_with("http")),
                "`forge.api` must be a URL, such as \"https://api.github.com\"",
            ),
            (
                self.write_limits().iter().any(|limit| !(5..=10_000).contains(&limit.most)),
                "each `most` in `forge.write_limits` must be from 5 to 10,000",
            ),
        ]
    }
}
