//! Keeps the rules, and whether each is enabled.

use common_automation::{
    Context, DONE, Rule, RuleCreated, RuleDisabled, RuleEnabled, Switch, stage,
};
use stagehost_sdk::{Delivery, Error, Outcome, Result, state};

stage!(
    "rule.created" => RuleCreated: create,
    "rule.enabled" => RuleEnabled: |_, delivery, RuleEnabled { rule }| switch(delivery, &rule, true),
    "rule.disabled" => RuleDisabled: |_, delivery, RuleDisabled { rule }| switch(delivery, &rule, false);
    publishes: []
);

fn create(_: &mut Context, _: &Delivery, created: RuleCreated) -> Result<Outcome> {
    let RuleCreated { rule: name, trigger, action, needs_approval } = created;
    if name.is_empty() || trigger.is_empty() || !action.contains('.') {
        return Err(Error::dead_letter(
            "a rule needs a name, a trigger, and an action such as `pack.action`",
        ));
    }
    state::put(&format!("rule/{name}"), &Rule { name, trigger, action, needs_approval }).and(DONE)
}

/// Messages of different topics may come in any order, so their offsets decide.
fn switch(delivery: &Delivery, rule: &str, is_on: bool) -> Result<Outcome> {
    let (key, offset) = (format!("switch/{rule}"), delivery.offset);
    if state::get::<Switch>(&key)?.is_none_or(|last| last.offset < offset) {
        state::put(&key, &Switch { is_on, offset })?;
    }
    DONE
}
