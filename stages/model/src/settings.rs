//! One queue's settings: its table under `[queues]`. `docs/configuration.md` describes each.

use std::time::Duration;

use serde::Deserialize;

use crate::{Actions, Forge, ForgeType, Freeze, Frozen, Lanes, Scorer, Strategy, ids};

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    pub repository: Option<String>,
    branch: Option<String>,
    pub forge: Option<Forge>,
    /// The address of a Phabricator server, for `phab://` URIs.
    pub phabricator: Option<String>,
    // What tests a candidate: one of these four.
    pub build: Option<String>,
    checks: Vec<String>,
    actions: Option<Actions>,
    buildkite: Option<String>,
    /// Candidates for hosted CI are pushed to `<branch_prefix>/<branch>/build-N`.
    pub branch_prefix: String,
    /// For hosted CI. Too short fails slow builds; too long lets a lost one keep its slot.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub timeout: Duration,
    /// Shorter sees a result sooner without webhooks, and makes more requests.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub poll: Duration,
    /// Fakes stand in for the repository, and for the build unless one is named.
    pub fake: bool,
    /// Builds at once. More land changes sooner, and spend CI on guesses that turn out wrong.
    budget: u32,
    /// How many requests at the front are planned for. It bounds the cost of planning.
    window: Option<u32>,
    /// The most requests that land on one passed build. With 1, every request's own tree is built.
    pub max_batch: usize,
    /// How often a failed tree may be built again. More eject fewer good changes for a flake, and give
    /// a change that fails only sometimes more chances.
    pub retries: u32,
    pub strategy: Strategy,
    pub lanes: Lanes,
    /// The command that lists a change's build targets, if its caller has not.
    pub targets: Option<String>,
    pub scorer: Option<Scorer>,
    freezes: Vec<Freeze>,
    pub hooks: Vec<String>,
    /// How long a request is kept after it has ended. Longer costs disk.
    #[serde(with = "humantime_serde")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub retention: Duration,
    pub check_staleness: bool,
    update_head_branch: Option<bool>,
    pub allow_unrelated_histories: bool,
    pub allow_untested_merges: bool,
    pub committer_name: String,
    pub committer_email: String,
    /// With `fake`, makes every dependency analysis fail.
    pub fail_analysis: bool,
}

/// CI that runs somewhere else.
#[derive(Debug)]
pub enum Hosted<'a> {
    /// Whatever reports these on a commit that is pushed to a queue branch.
    Checks(&'a [String]),
    Actions(&'a Actions),
    /// A pipeline's URL in the API.
    Buildkite(&'a str),
}

pub(crate) const SHORTEST_WAIT: Duration = Duration::from_millis(100);

/// GitHub takes 25, and four are the queue's own.
const MOST_INPUTS: usize = 21;

const DEFAULT_BUDGET: u32 = 4;
const MOST_RETRIES: u32 = 5;
const LARGEST_BUDGET: u32 = 1024;

impl Default for Settings {
    fn default() -> Self {
        Self {
            repository: None,
            branch: None,
            forge: None,
            phabricator: None,
            build: None,
            checks: Vec::new(),
            actions: None,
            buildkite: None,
            branch_prefix: "stagehost".into(),
            timeout: Duration::from_secs(3600),
            poll: Duration::from_secs(20),
            fake: false,
            budget: DEFAULT_BUDGET,
            window: None,
            max_batch: 1,
            retries: 0,
            strategy: Strategy::Rebase,
            lanes: Lanes::All,
            targets: None,
            scorer: None,
            freezes: Vec::new(),
            hooks: Vec::new(),
            retention: Duration::from_secs(30 * 86_400),
            check_staleness: true,
            update_head_branch: None,
            allow_unrelated_histories: false,
            allow_untested_merges: false,
            committer_name: "SubmitQueue Runway".into(),
            committer_email: "runway@submitqueue.invalid".into(),
            fail_analysis: false,
        }
    }
}

impl Settings {
    /// What `stagehost init` writes for `max_batch`, and for `retries`.
    pub const GOOD_MAX_BATCH: usize = 32;
    pub const GOOD_RETRIES: u32 = 2;

    pub(crate) const LARGEST_WINDOW: usize = 1024;

    pub fn budget(&self) -> usize {
        (if self.budget == 0 { DEFAULT_BUDGET } else { self.budget }) as usize
    }

    pub fn with_budget(self, budget: usize) -> Self {
        Self { budget: budget as u32, ..self }
    }

    pub fn window(&self) -> usize {
        // One lane's backlog must leave room for the others.
        let lanes = if self.lanes == Lanes::All || self.max_batch == 1 { 1 } else { 8 };
        let usual = (self.budget() * lanes.max(2)).clamp(32 * lanes, Self::LARGEST_WINDOW);
        self.window.map_or(usual, |window| window as usize)
    }

    /// Of the freezes that are on, the one that ends last.
    pub fn frozen(&self, now_ms: i64) -> Option<Frozen<'_>> {
        self.freezes
            .iter()
            .filter_map(|freeze| freeze.at(now_ms))
            .max_by_key(|frozen| frozen.until_ms)
    }

    pub fn branch(&self) -> &str {
        self.branch.as_deref().unwrap_or("main")
    }

    /// Makes a pattern's settings those of one of its queues.
    pub fn of_pattern(self, pattern: &str, queue: &str) -> Result<Self, &'static str> {
        let branches = self.branch.as_deref().unwrap_or(pattern);
        let branch = ids::carry_over(queue, pattern, branches).filter(|_| branches.contains('*'));
        Ok(Self {
            branch: Some(branch.ok_or("its name is a pattern, so its `branch` needs a `*` too")?),
            ..self
        })
    }

    pub fn target(&self) -> String {
        format!("refs/heads/{}", self.branch())
    }

    pub fn update_head_branch(&self) -> bool {
        self.update_head_branch.unwrap_or(self.forge.is_some())
    }

    pub fn hosted(&self) -> Option<Hosted<'_>> {
        self.all_hosted().next()
    }

    fn all_hosted(&self) -> impl Iterator<Item = Hosted<'_>> {
        let checks = (!self.checks.is_empty()).then_some(Hosted::Checks(&self.checks));
        let others = [
            self.actions.as_ref().map(Hosted::Actions),
            self.buildkite.as_deref().map(Hosted::Buildkite),
        ];
        checks.into_iter().chain(others.into_iter().flatten())
    }

    pub fn problems(&self) -> Vec<String> {
        let (is_real, forge) = (!self.fake, self.forge.as_ref().map(|forge| forge.r#type));
        let runners = self.all_hosted().count() + usize::from(self.build.is_some());
        let is_url = |url: &Option<String>| url.as_ref().is_none_or(|url| url.starts_with("http"));
        let rules = [
            (
                is_real && self.repository.is_none(),
                "set `repository` to the name of one of [repositories]",
            ),
            (
                is_real && runners == 0,
                match forge {
                    None => "set `build` to the name of one of [commands]; nothing lands untested",
                    Some(_) => {
                        "list in `checks` what CI must report, or set `build`; nothing lands untested"
                    }
                },
            ),
            (runners > 1, "set only one of `build`, `checks`, `actions` and `buildkite`"),
            (
                self.checks.iter().any(|name| name.trim().is_empty()),
                "each of `checks` must be a check's name",
            ),
            (
                forge.is_none() && !self.checks.is_empty(),
                "`checks` are read from a code host; set `forge`",
            ),
            (
                self.actions.as_ref().is_some_and(|own| {
                    forge != Some(ForgeType::GitHub) || own.inputs.len() > MOST_INPUTS
                }),
                "`actions` needs a `forge` of type \"github\", and takes at most 21 `inputs`",
            ),
            (
                !is_url(&self.buildkite) || !is_url(&self.phabricator),
                "`buildkite` and `phabricator` take URLs",
            ),
            (
                self.fake && (forge.is_some() || self.hosted().is_some()),
                "a `fake` queue has no commits for a code host or for hosted CI; remove `fake`",
            ),
            (
                forge.is_some() && !self.check_staleness,
                "a queue with a `forge` always checks for new commits; remove `check_staleness`",
            ),
            (
                self.poll.min(self.timeout) < SHORTEST_WAIT,
                "`poll` and `timeout` must be at least 100ms",
            ),
            (
                self.fake && self.repository.is_some(),
                "a `fake` queue cannot have a `repository`; remove one of them",
            ),
            (is_real && self.fail_analysis, "`fail_analysis` is for `fake` queues only"),
            (
                self.branch().starts_with("refs/")
                    || !crate::uri::is_ref_name(&self.branch().replacen('*', "x", 1)),
                "`branch` must be a branch's short name, such as \"main\"",
            ),
            (
                self.branch_prefix.starts_with("refs/")
                    || !crate::uri::is_ref_name(&self.branch_prefix),
                "`branch_prefix` must be a valid branch name with no trailing slash, such as \"stagehost\"",
            ),
            (self.budget > LARGEST_BUDGET, "`budget` must be at most 1024"),
            (
                self.window.is_some_and(|w| !(1..=Self::LARGEST_WINDOW).contains(&(w as usize))),
                "`window` must be from 1 to 1024",
            ),
            (self.retention.as_secs() == 0, "`retention` must be at least 1s"),
            (self.max_batch == 0, "`max_batch` must be at least 1"),
            (self.retries > MOST_RETRIES, "`retries` must be at most 5"),
            (
                self.targets.is_some() && (self.lanes != Lanes::Targets || self.fake),
                "`targets` needs a repository, and `lanes = \"targets\"`",
            ),
            (
                self.committer_name.trim().is_empty() || self.committer_email.trim().is_empty(),
                "`committer_name` and `committer_email` must not be empty",
            ),
        ];
        let rules = rules.into_iter().chain(self.forge.iter().flat_map(Forge::rules));
        let broken = rules.filter(|(is_broken, _)| *is_broken).map(|(_, fix)| fix.to_owned());
        broken
            .chain(
                self.scorer
                    .iter()
                    .flat_map(Scorer::problems)
                    .map(|problem| format!("scorer: {problem}")),
            )
            .chain(self.lanes.problem().map(|problem| format!("lanes: {problem}")))
            .chain(
                self.freezes
                    .iter()
                    .filter_map(Freeze::problem)
                    .map(|problem| format!("freezes: {problem}")),
            )
            .collect()
    }
}
