//! Fires each enabled rule of an event's trigger.

use common_automation::{
    Context, DONE, EnforcementCreated, EventCreated, Payload, Rule, Switch, stage,
};
use stagehost_sdk::{Delivery, Outcome, Result, state};

stage!("event.created" => EventCreated: fire; publishes: ["enforcement.created"]);

fn fire(cx: &mut Context, delivery: &Delivery, event: EventCreated) -> Result<Outcome> {
    for Rule { name: rule, trigger, action, needs_approval } in state::values("rule/")? {
        if trigger == event.trigger
            && state::get::<Switch>(&format!("switch/{rule}"))?.is_none_or(|own| own.is_on)
        {
            let enforcement =
                EnforcementCreated { rule, action, subject: event.subject.clone(), needs_approval };
            cx.publish(&delivery.partition, Payload::EnforcementCreated(enforcement));
        }
    }
    DONE
}
