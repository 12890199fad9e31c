//! Counts all that passes through the `events` exchange, by key.

use common_automation::{Context, DONE, stage};
use stagehost_sdk::{Delivery, Outcome, Result, state};

stage!(
    "event.created" => EventCreated: count,
    "rule.created" => RuleCreated: count,
    "rule.enabled" => RuleEnabled: count,
    "rule.disabled" => RuleDisabled: count,
    "pack.registered" => PackRegistered: count;
    publishes: []
);

fn count<T>(_: &mut Context, delivery: &Delivery, _: T) -> Result<Outcome> {
    state::next(&format!("seen/{}", delivery.topic)).and(DONE)
}
