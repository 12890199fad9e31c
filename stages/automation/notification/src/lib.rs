//! Keeps the latest notice about each execution, and logs it.

use common_automation::{Context, DONE, NotificationCreated, stage};
use stagehost_sdk::{Delivery, Outcome, Result, log, state};

stage!("notification.created" => NotificationCreated: post; publishes: []);

fn post(_: &mut Context, _: &Delivery, notice: NotificationCreated) -> Result<Outcome> {
    let NotificationCreated { execution_id, text } = notice;
    log::write(log::Level::Info, &format!("execution {execution_id}: {text}"));
    state::put(&format!("notice/{execution_id}"), &text).and(DONE)
}
