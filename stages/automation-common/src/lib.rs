//! What the stages of the automation pipeline share: the contract's types and the stored records.

use serde::{Deserialize, Serialize};
use stagehost_sdk::{Error, Outcome, Result, state};

pub use self::contract::automation::*;
pub use self::contract::topics::Payload;

pub mod contract {
    stagehost_sdk::contract!(
        automation,
        "contract:automation/stage",
        ["../../wit/stage", "../../wit/contracts/automation.wit"]
    );
}

pub type Context = stagehost_sdk::Context<Payload>;

pub const DONE: Result<Outcome> = Ok(Outcome::Done);

/// Exports a stage from the topics that it consumes, each with its payload case and its handler.
#[macro_export]
macro_rules! stage {
    ($($topic:literal => $case:ident: $handle:expr),+; publishes: $publishes:tt) => {
        stagehost_sdk::stage!(
            common_automation::contract,
            consumes: [$($topic),+],
            publishes: $publishes,
            handle: |cx: &mut $crate::Context, delivery: &stagehost_sdk::Delivery, payload| {
                match payload {
                    $($crate::Payload::$case(message) => $handle(cx, delivery, message),)+
                    _ => Err(stagehost_sdk::Error::retry("this stage does not handle that topic")),
                }
            }
        );
    };
}

/// Under `rule/<name>`.
#[derive(Serialize, Deserialize)]
pub struct Rule {
    pub name: String,
    pub trigger: String,
    pub action: String,
    pub needs_approval: bool,
}

/// Under `switch/<rule>`. A rule without one is enabled.
#[derive(Serialize, Deserialize)]
pub struct Switch {
    pub is_on: bool,
    /// That of the message which set it.
    pub offset: i64,
}

/// Under `execution/<id>`.
#[derive(Serialize, Deserialize)]
pub struct Execution {
    pub id: u64,
    pub action: String,
    pub subject: String,
    pub status: String,
    pub worker: Option<String>,
    pub is_over: bool,
}

impl Execution {
    pub const AWAITING_APPROVAL: &str = "awaiting approval";
    pub const REQUESTED: &str = "requested";

    pub fn load(id: u64) -> Result<Self> {
        let stored = state::get(&format!("execution/{id}"))?;
        stored.ok_or_else(|| Error::dead_letter(format!("there is no execution {id}")))
    }

    pub fn save(&self) -> Result<()> {
        state::put(&format!("execution/{}", self.id), self)
    }
}

/// Each execution has a partition of its own, so one that waits delays no other.
pub fn send(cx: &mut Context, execution_id: u64, payload: Payload) {
    cx.publish(&execution_id.to_string(), payload);
}

pub fn notify(cx: &mut Context, execution_id: u64, text: String) {
    send(
        cx,
        execution_id,
        Payload::NotificationCreated(NotificationCreated { execution_id, text }),
    );
}
