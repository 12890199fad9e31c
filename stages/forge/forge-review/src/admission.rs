//! The rules for a pull request. The queue pushes past the branch's protection, so it applies that itself.

use forge_common::checks::{self, OWN_CONTEXT, Required};
use forge_common::records::{Pin, Tracked};
use forge_common::{Blocker, Forge, Pull, Rules, Step, Vote};
use merge_queue_common::forge::{Review, Ruling};
use merge_queue_common::runway::ChangeDetail;
use merge_queue_model::ids;
use serde::{Deserialize, Serialize};
use stagehost_sdk::{Result, state};

use crate::markdown;
use crate::retarget::Retarget;

/// Well under what a commit's message may have, with its trailers.
const LONGEST_MESSAGE: usize = 16 << 10;

/// How far a request has come.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub since_ms: i64,
    /// What the queue was last told.
    pub waits_for: String,
    /// The pull request that it was stacked on. That goes first, whatever the base has become.
    pub below: Option<u64>,
    pub is_admitted: bool,
    /// Runway moves one of its branches before it pushes, and back if the push fails.
    #[serde(default)]
    pub has_movable_head: bool,
    /// Runway may have moved its branches since, and is the one that can tell those heads from others.
    pub is_cleared: bool,
    /// The pull requests stacked on its own, each of which has a [`Retarget`].
    #[serde(default)]
    pub dependents: Vec<u64>,
    /// The candidate commit that it was last cleared to land as.
    #[serde(default)]
    pub cleared_commit: String,
}

pub enum Finding {
    Ready(Vec<Pull>),
    Unready(String),
    Over(Ruling, String),
}

impl Case {
    pub fn key(id: &str) -> String {
        format!("review/{id}")
    }

    pub fn of(id: &str, now_ms: i64) -> Result<Self> {
        Ok(state::get(&Self::key(id))?.unwrap_or(Self { since_ms: now_ms, ..Self::default() }))
    }
}

pub fn new_review(request: &Tracked, ruling: Ruling, reason: &str) -> Review {
    Review {
        id: request.id.clone(),
        queue: request.queue.clone(),
        ruling,
        reason: reason.to_owned(),
        details: Vec::new(),
    }
}

pub fn judge(forge: &Forge, request: &Tracked, case: &mut Case) -> Step<Finding> {
    let (branch, mut pulls) = (forge.settings.branch(), Vec::<Pull>::new());
    let over = |ruling, reason: String| Ok(Finding::Over(ruling, reason));
    // A restore may have wiped the record of its clearance.
    let is_restored = ids::request_number(&request.queue, &request.id)
        .is_some_and(|own| own <= state::id_floor());
    for Pin { number, head, .. } in &request.pins {
        let Some(pull) = forge.pull(*number)? else {
            // A token that has lost the repository gets the same answer.
            forge.api.get(&forge.path(""))?.ok()?;
            return over(
                Ruling::Refused,
                format!("{} has no pull request #{number}", forge.full_name),
            );
        };
        let is_same = pull.head.sha == *head || case.is_cleared;
        match pull.merged {
            true if (is_same || is_restored) && pull.base.branch == branch => {}
            true => {
                return over(
                    Ruling::Withdrawn,
                    format!("#{number} was merged by hand, with other commits or elsewhere"),
                );
            }
            false if !pull.is_open() => {
                return over(Ruling::Withdrawn, format!("#{number} was closed"));
            }
            false if !is_same => {
                let now = &pull.head.sha;
                return over(
                    Ruling::Refused,
                    format!(
                        "#{number} has new commits: it was queued at {head:.12}, and is now at {now:.12}"
                    ),
                );
            }
            false => {}
        }
        pulls.push(pull);
    }
    match pulls.last() {
        None => return over(Ruling::Refused, "this queue lands only pull requests".to_owned()),
        Some(top) if pulls.iter().all(|pull| pull.merged) => {
            return over(Ruling::Merged, top.merge_commit_sha.clone().unwrap_or_default());
        }
        Some(_) => {}
    }
    let rules = rules(forge, branch)?;
    if rules.refused_strategies.contains(&request.strategy) {
        return over(
            Ruling::Refused,
            format!(
                "the rules of {branch} do not allow the strategy `{}`",
                request.strategy.word()
            ),
        );
    }

    let mut lacks = Vec::new();
    for (place, (pull, pin)) in
        pulls.iter().zip(&request.pins).enumerate().filter(|(_, (pull, _))| !pull.merged)
    {
        let mut own = shortfalls(forge, &rules, request, (pull, pin), case)?;
        if pull.base.branch != branch
            && !pulls[..place].last().is_some_and(|below| pull.stands_on(below))
        {
            let stack = forge.pulls_below(pull, |base| base == branch)?;
            let reaches_branch = stack.last().is_some_and(|bottom| bottom.base.branch == branch);
            if place == 0 && reaches_branch {
                case.below = Some(stack[0].number);
            } else if let Some(reason) =
                Retarget::explain_stale_base(pull, branch)?.filter(|_| place == 0)
            {
                case.below = None;
                own.push(reason);
            } else {
                let (number, base) = (pull.number, &pull.base.branch);
                return over(
                    Ruling::Refused,
                    format!("#{number} is for {base}, and this queue lands on {branch}"),
                );
            }
        }
        if let Some(below) = case.below.filter(|_| place == 0 && !case.is_admitted)
            && (pull.base.branch != branch || forge.pull(below)?.is_some_and(|own| own.is_open()))
        {
            own.push(format!("#{below} has to land first"));
        }
        let label = if pulls.len() > 1 { format!("#{}: ", pull.number) } else { String::new() };
        lacks.extend(own.into_iter().map(|lack| [&*label, &lack].concat()));
    }
    match lacks.join("; ") {
        lacks if lacks.is_empty() => Ok(Finding::Ready(pulls)),
        lacks if case.is_admitted => {
            over(Ruling::Refused, format!("it is no longer ready: {lacks}"))
        }
        lacks => Ok(Finding::Unready(lacks)),
    }
}

/// With what the operator has added. A rule that cannot be checked stops every request.
pub fn rules(forge: &Forge, branch: &str) -> Step<Rules> {
    let mut rules = forge.host.rules(forge, branch)?;
    rules.unchecked.retain(|name| !forge.own.ignore_rules.contains(name));
    if !rules.unchecked.is_empty() {
        let names = Vec::from_iter(&rules.unchecked);
        return Err(format!(
            "{branch} has rules that the queue cannot check; lift them, or accept that with `forge.ignore_rules = {names:?}`"
        )
        .into());
    }
    if forge.own.ignore_rules.iter().all(|name| name != "merge_methods") {
        rules.refused_strategies.extend(forge.host.list_disabled_strategies(forge)?);
    }
    rules.needs_reviewers &= forge.own.ignore_rules.iter().all(|name| name != "reviewers");
    rules.approvals = rules.approvals.max(forge.own.approvals);
    rules.checks.extend(Required::named(&forge.own.checks));
    // Requiring it keeps people from merging by hand.
    rules.checks.retain(|check| !check.name.eq_ignore_ascii_case(OWN_CONTEXT));
    Ok(rules)
}

fn shortfalls(
    forge: &Forge,
    rules: &Rules,
    request: &Tracked,
    (pull, pin): (&Pull, &Pin),
    case: &Case,
) -> Step<Vec<String>> {
    let mut lacks = Vec::from_iter(pull.draft.then(|| "it is a draft".to_owned()));
    let mut approvals = 0;
    for vote in forge.host.votes(forge, pull.number)? {
        match vote {
            Vote::Approves(commit) => approvals += usize::from(commit == pin.head),
            Vote::Objects(user) => lacks.push(format!("{user} has asked for changes")),
        }
    }
    lacks.extend(describe_blockers(forge, request, pull)?);
    // The queue's own push may have dismissed the approvals.
    if pull.head.sha != pin.head || (case.is_cleared && case.has_movable_head) {
        return Ok(lacks);
    }
    let earlier = Retarget::get_approvals(request, pin)?;
    let approvals = approvals.max(earlier.count);
    if approvals < rules.approvals {
        lacks.push(format!(
            "it has {approvals} of {} approvals for {:.12}",
            rules.approvals, pin.head
        ));
    } else {
        let review_rules = Rules {
            needs_reviewers: rules.needs_reviewers && !earlier.has_required_reviewers,
            ..rules.clone()
        };
        lacks.extend(forge.host.review_shortfalls(forge, pull.number, &review_rules)?);
    }
    // Once it is in, the queue's builds say more, and running a check again must not eject it.
    if !case.is_admitted {
        let unmet = forge.unmet(&rules.checks, &pin.head)?;
        lacks.extend((!unmet.is_empty()).then(|| checks::describe(&unmet)));
    }
    Ok(lacks)
}

/// Describes the open dependencies of `pull`, except those that `request` lands before it.
fn describe_blockers(forge: &Forge, request: &Tracked, pull: &Pull) -> Step<Vec<String>> {
    let earlier_pins = || request.pins.iter().take_while(|pin| pin.number != pull.number);
    let mut descriptions = Vec::new();
    for Blocker { repository, number } in forge.host.list_blockers(forge, pull.number)? {
        let is_local = repository.eq_ignore_ascii_case(&forge.full_name);
        if is_local && earlier_pins().any(|pin| pin.number == number) {
            continue;
        }
        let repository = if is_local { "" } else { &repository };
        descriptions.push(format!("it depends on {repository}#{number}, which is open"));
    }
    Ok(descriptions)
}

pub fn detail(forge: &Forge, request: &Tracked, pull: &Pull) -> Step<ChangeDetail> {
    let mut message = forge.own.render_message(&[
        ("title", &pull.title),
        ("body", &markdown::remove_html_comments(&pull.body)),
        ("number", &pull.number.to_string()),
        ("url", &pull.html_url),
        ("author", &pull.user.login),
    ]);
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    // Gitea has a call that marks a pull request as merged, which keeps its diff and approvals.
    let is_moved = request.strategy.rewrites()
        && forge.own.r#type == merge_queue_model::ForgeType::GitHub
        && forge.settings.update_head_branch()
        && forge.has_own_branch(pull)?;
    let head_ref =
        if is_moved { format!("refs/heads/{}", pull.head.branch) } else { String::new() };
    Ok(ChangeDetail { message, head_ref })
}
