//! Reads what people have asked of a pull request, by label and by comment, and passes each command
//! on exactly once.

mod commands;

use std::time::Duration;

use forge_common::records::{LABEL_REMOVED, Phase, Pin, SINCE_KEY, Standing, unlabelled_key};
use forge_common::{Forge, Pull, Step, Stop, tell, with_forge};
use merge_queue_common::forge::Order;
use merge_queue_common::{Context, Payload, WireStrategy, send};
use serde::{Deserialize, Serialize};
use stagehost_sdk::{Delivery, Outcome, Result, state};

use self::commands::{Command, Wish};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["pull-nudge"],
    publishes: ["order", "review-nudge", "report-nudge"],
    handle: handle,
);

/// How often it looks whether a cancel has taken effect, which the next command waits for.
const AFTER_CANCEL: Duration = Duration::from_secs(1);

/// How far the code host's clock may be behind.
const SKEW_MS: i64 = 60_000;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Seen {
    /// Its head and its base.
    version: String,
    /// By the code host's clock, it has been at that version since then or earlier.
    since_ms: i64,
    /// The keys of the commands that have been dealt with.
    handled: Vec<String>,
    /// The queue and the URI of the last order to land it.
    ordered: Option<(String, String)>,
    is_by_label: bool,
    /// The last request that was asked to go.
    cancelled: String,
}

fn handle(cx: &mut Context, delivery: &Delivery, _: Payload) -> Result<Outcome> {
    with_forge(cx, |cx, forge| {
        let Ok(number) = delivery.partition.parse() else { return Ok(()) };
        // The landing's own pushes nudge it, and reading about those would only use up the quota.
        if Standing::find(number)?.is_some_and(|own| own.is_landing) {
            return Err(Stop::Wait(forge.settings.poll, String::new()));
        }
        let key = format!("pull/{number}");
        let before: Seen = state::get(&key)?.unwrap_or_default();
        let mut seen = before.clone();
        let step = forge
            .pull(number)?
            .filter(Pull::is_open)
            .map_or(Ok(()), |pull| read(cx, forge, &pull, &mut seen));
        if let Some(standing) = Standing::find(number)?.filter(Standing::is_active) {
            cx.publish(&standing.cause, Payload::ReviewNudge);
        }
        if seen != before {
            state::put(&key, &seen)?;
        }
        step
    })
}

fn read(cx: &mut Context, forge: &Forge, pull: &Pull, seen: &mut Seen) -> Step<()> {
    let version = format!("{} {}", pull.head.sha, pull.base.branch);
    if seen.version != version {
        (seen.version, seen.since_ms) = (version, pull.updated_at_ms());
    }
    if pull.comments == 0 && !forge.is_labelled(pull) && !seen.is_by_label {
        return Ok(());
    }
    let earliest_ms = state::get(SINCE_KEY)?.unwrap_or(cx.now_ms) - SKEW_MS;
    let mut commands = commands::among(forge, &forge.host.events(forge, pull.number)?, earliest_ms);
    commands.retain(|command| !seen.handled.contains(&command.key));
    if commands.is_empty() {
        return Ok(());
    }
    let Some(queue) = forge.queue_for_pull(&cx.scope, pull)? else {
        return Ok(());
    };
    for command in commands {
        let standing = Standing::find(pull.number)?;
        if standing.as_ref().is_some_and(|own| own.is_active() && own.cause == seen.cancelled) {
            return Err(Stop::Wait(AFTER_CANCEL, String::new()));
        }
        let is_own =
            command.is_label && state::get::<bool>(&unlabelled_key(pull.number))?.is_some();
        if !(is_own && matches!(command.wish, Wish::Cancel)) {
            obey(cx, forge, pull, (&queue, seen), &command, standing)?;
        }
        if is_own {
            state::delete(&unlabelled_key(pull.number))?;
        }
        seen.handled.push(command.key);
    }
    Ok(())
}

/// If it stops, the command is read again.
fn obey(
    cx: &mut Context,
    forge: &Forge,
    pull: &Pull,
    (queue, seen): (&str, &mut Seen),
    command: &Command,
    standing: Option<Standing>,
) -> Step<()> {
    let pin =
        Pin { number: pull.number, head: pull.head.sha.clone(), uri: forge.host.uri(forge, pull) };
    let (active, may_queue) =
        (standing.as_ref().filter(|own| own.is_active()), forge.may_queue(&command.user)?);
    let (phase, note) = match command.wish {
        Wish::Cancel if !may_queue || command.is_label && !seen.is_by_label => return Ok(()),
        Wish::Cancel => {
            let reason = if command.is_label {
                LABEL_REMOVED.to_owned()
            } else {
                format!("{} cancelled it", command.user)
            };
            cancel(cx, seen, active, reason);
            return Ok(());
        }
        _ if !may_queue && command.user.ends_with("[bot]") => {
            (Phase::Forbidden, format!("{} is not in `forge.allowed_bots`", command.user))
        }
        _ if !may_queue => {
            (Phase::Forbidden, format!("{} has no write access to this repository", command.user))
        }
        Wish::Unknown => (Phase::Declined, commands::USAGE.to_owned()),
        Wish::Land(_) if seen.since_ms > command.at_ms && is_outdated(forge, pull, command)? => {
            (Phase::Declined, "it may have changed since that was asked for; ask again".to_owned())
        }
        Wish::Land(strategy) => match active.filter(|own| own.pin.head == pin.head) {
            Some(own) if strategy.is_none_or(|strategy| strategy == own.strategy) => return Ok(()),
            Some(_) => {
                cancel(cx, seen, active, format!("{} asked for another strategy", command.user));
                return Stop::again();
            }
            None => {
                let strategy = strategy.map_or(WireStrategy::Default, send::wire_strategy);
                (seen.ordered, seen.is_by_label) =
                    (Some((queue.to_owned(), pin.uri.clone())), command.is_label);
                order(
                    cx,
                    Order {
                        queue: queue.to_owned(),
                        uri: pin.uri,
                        strategy,
                        cancel: String::new(),
                    },
                );
                return Ok(());
            }
        },
    };
    if let Some(own) = active.filter(|_| phase == Phase::Declined) {
        return Ok(Standing { remark: note, ..own.clone() }.announce(cx)?);
    }
    // A stranger must not be able to wipe out what the comment says of a request.
    if active.is_some()
        || phase == Phase::Forbidden && standing.is_some_and(|own| own.phase != phase)
    {
        return Ok(());
    }
    let (cause, queue, keeps_label) = (command.key.clone(), queue.to_owned(), !command.is_label);
    Ok(Standing { pin, cause, queue, phase, note, keeps_label, ..Standing::default() }
        .announce(cx)?)
}

/// For a head that was first seen after the command. There is no telling when a fork was pushed to.
fn is_outdated(forge: &Forge, pull: &Pull, command: &Command) -> Step<bool> {
    Ok(command.is_followed_by_change
        || pull.is_fork()
        || forge.host.was_pushed_after(forge, pull, command.at_ms)?)
}

/// An order that has no request to show for it yet is cancelled too.
fn cancel(cx: &mut Context, seen: &mut Seen, active: Option<&Standing>, cancel: String) {
    (seen.is_by_label, seen.cancelled) =
        (false, active.map(|own| own.cause.clone()).unwrap_or_default());
    if let Some((queue, uri)) =
        active.map(|own| (own.queue.clone(), own.pin.uri.clone())).or(seen.ordered.take())
    {
        order(cx, Order { queue, uri, strategy: WireStrategy::Default, cancel });
    }
}

fn order(cx: &mut Context, order: Order) {
    let queue = order.queue.clone();
    tell(cx, &queue, &queue, Payload::Order(order));
}
