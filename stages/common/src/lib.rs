//! What the stages of the merge queue and of Runway share: the contract's types, the stored records,
//! and the steps that more than one stage takes.

pub mod candidates;
pub mod endings;
pub mod history;
pub mod hosted;
pub mod index;
pub mod intake;
pub mod landing;
pub mod records;
pub mod repository;
pub mod runner;
pub mod send;
pub mod service;
pub mod window;

use merge_queue_model::{Settings, Strategy};
use stagehost_sdk::{Delivery, Error, Outcome, Result, settings};

pub use self::contract::topics::Payload;
pub use self::contract::uber_base_change::Change as WireChange;
pub use self::contract::uber_base_mergestrategy::Strategy as WireStrategy;
pub use self::contract::{
    stagehost_forge_v1 as forge, stagehost_queue_v1 as queue, uber_runway_messagequeue as runway,
    uber_submitqueue_messagequeue as messages,
};

pub mod contract {
    stagehost_sdk::contract!(
        submitqueue,
        "contract:submitqueue/stage",
        ["../../wit/stage", "../../wit/contracts/submitqueue.wit"]
    );
}

/// The scope is the queue's name.
pub type Context = stagehost_sdk::Context<Payload>;

/// Exports a stage that consumes one topic. `handle` gets the message inside the payload, once it is
/// known to belong to the queue.
#[macro_export]
macro_rules! stage {
    ($topic:literal => $case:ident, publishes: $publishes:tt, handle: $handle:ident $(, check: $check:expr)? $(,)?) => {
        stagehost_sdk::stage!(
            merge_queue_common::contract,
            consumes: [$topic],
            publishes: $publishes,
            handle: |cx: &mut $crate::Context, delivery, payload| {
                $crate::check_queue(delivery, &payload)?;
                match payload {
                    $crate::Payload::$case(message) => $handle(cx, delivery, message),
                    _ => Err(stagehost_sdk::Error::retry(concat!("this stage handles only `", $topic, "`"))),
                }
            }
            $(, check: $check)?
        );
    };
}

/// Exports `$service` as the service of this world, from a module `generated`, with the types that
/// stages share. The crate lies two folders below `stages/`.
#[macro_export]
macro_rules! service {
    ($world:literal, $service:ident) => {
        #[allow(unsafe_code, clippy::all, reason = "generated")]
        mod generated {
            use merge_queue_common::contract as shared;

            stagehost_sdk::wit_bindgen::generate!({
                path: ["../../../wit/stage", "../../../wit/contracts/submitqueue.wit"],
                world: $world,
                runtime_path: "stagehost_sdk::wit_bindgen::rt",
                generate_all,
                with: {
                    "stagehost:stage/types@0.1.0": stagehost_sdk::bindings::stagehost::stage::types,
                    "contract:submitqueue/topics": shared::topics,
                    "contract:submitqueue/stagehost-forge-v1": shared::stagehost_forge_v1,
                    "contract:submitqueue/stagehost-queue-v1": shared::stagehost_queue_v1,
                    "contract:submitqueue/uber-base-change": shared::uber_base_change,
                    "contract:submitqueue/uber-base-hook": shared::uber_base_hook,
                    "contract:submitqueue/uber-base-mergestrategy": shared::uber_base_mergestrategy,
                    "contract:submitqueue/uber-runway-messagequeue": shared::uber_runway_messagequeue,
                    "contract:submitqueue/uber-submitqueue-messagequeue": shared::uber_submitqueue_messagequeue,
                },
            });

            use super::$service;
            export!($service with_types_in self);
        }
    };
}

/// The message is finished with.
pub const DONE: Result<Outcome> = Ok(Outcome::Done);

/// Rejects a message that names another queue than the one it was published in.
pub fn check_queue(delivery: &Delivery, payload: &Payload) -> Result<()> {
    let named = match payload {
        Payload::Start(messages::Start { queue, .. })
        | Payload::Cancel(messages::Cancel { queue, .. })
        | Payload::Validate(messages::Validate { queue, .. })
        | Payload::Batch(messages::Batch { queue, .. })
        | Payload::DependencyAnalysis(messages::DependencyAnalysis { queue, .. })
        | Payload::Speculate(messages::Speculate { queue, .. })
        | Payload::Build(messages::Build { queue, .. })
        | Payload::Buildsignal(messages::BuildSignal { queue, .. })
        | Payload::SubmitqueueLand(messages::Merge { queue, .. })
        | Payload::Conclude(messages::Conclude { queue, .. })
        | Payload::Log(messages::Log { queue, .. }) => queue,
        Payload::MergeConflictCheck(request) | Payload::RunwayMerge(request) => &request.queue_name,
        Payload::MergeConflictCheckSignal(result) | Payload::MergeSignal(result) => {
            &result.queue_name
        }
        Payload::RunwayCompose(request) => &request.queue_name,
        Payload::ComposeSignal(result) => &result.queue_name,
        Payload::Order(forge::Order { queue, .. })
        | Payload::Review(forge::Review { queue, .. })
        | Payload::RunResult(forge::RunResult { queue, .. }) => queue,
        _ => &delivery.scope,
    };
    let scope = &delivery.scope;
    match [named.as_str()]
        .into_iter()
        .chain(delivery.metadata("queue_name"))
        .find(|named| named != scope)
    {
        Some(other) => {
            Err(Error::dead_letter(format!("it names the queue {other:?}, but came in {scope:?}")))
        }
        None => Ok(()),
    }
}

/// A queue that was taken out of the configuration keeps its requests until it is back.
pub fn settings(cx: &Context) -> Result<Settings> {
    settings_of(&cx.scope)
}

/// In a pattern's own scope, this gives the settings of any of its queues.
pub fn settings_of(queue: &str) -> Result<Settings> {
    let missing = || Error::retry(format!("stagehost.toml has no [queues.{queue}]; add it"));
    let own: Settings = settings::get()?.ok_or_else(missing)?;
    match settings::declared_as().filter(|name| name.contains('*')) {
        Some(pattern) => Ok(own.of_pattern(&pattern, queue)?),
        None => Ok(own),
    }
}

/// The problems that `check` finds in settings, if they can be read at all.
pub fn check_settings(json: &str, check: impl FnOnce(Settings) -> Vec<String>) -> Vec<String> {
    settings::parse(json).map_or_else(|problem| vec![problem], check)
}

/// `None` for a number that the contract does not define.
pub fn strategy(wire: WireStrategy, settings: &Settings) -> Option<Strategy> {
    match wire {
        WireStrategy::Default => Some(settings.strategy),
        WireStrategy::Rebase => Some(Strategy::Rebase),
        WireStrategy::SquashRebase => Some(Strategy::SquashRebase),
        WireStrategy::Merge => Some(Strategy::Merge),
        WireStrategy::Promote => Some(Strategy::Promote),
        WireStrategy::Unrecognized => None,
    }
}
