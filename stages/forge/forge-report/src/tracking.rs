//! Turns a request's history into the standing of its pull requests.

use forge_common::records::{LABEL_REMOVED, Phase, Pin, Standing, Tracked, head_key};
use merge_queue_common::messages::Log;
use merge_queue_common::records::Record;
use merge_queue_common::{Context, Payload};
use merge_queue_model::{Strategy, ids, is_terminal};
use stagehost_sdk::{Result, state};

/// How many requests at the front are told their position.
pub const MOST_POSITIONS: u32 = 100;

/// Behind this, a position is told again only once it has halved, or each landing would edit every comment.
const FRONT: usize = 3;

pub fn note(cx: &mut Context, entry: &Log, pins: Vec<Pin>) -> Result<()> {
    let fact = |key: &str| {
        entry.metadata.iter().find(|(own, _)| own == key).map_or("", |(_, value)| value)
    };
    let (id, is_new, is_over) =
        (&entry.request_id, entry.event == "reviewing", is_terminal(&entry.status));
    let strategy = Strategy::from_word(fact("strategy")).unwrap_or_default();
    for pin in &pins {
        let fresh = || Standing {
            pin: pin.clone(),
            cause: id.clone(),
            queue: entry.queue.clone(),
            strategy,
            ..Standing::default()
        };
        let before = Standing::find(pin.number)?;
        let mut standing = match &before {
            Some(own) if own.cause == *id && own.is_active() => own.clone(),
            // A request that is refused as a duplicate must not speak for the first.
            _ if is_new
                || is_over
                    && before.as_ref().is_none_or(|own| !own.is_active() && own.cause != *id) =>
            {
                fresh()
            }
            _ => continue,
        };
        if !entry.status.is_empty() {
            standing.is_landing = entry.status == "landing";
        }
        let Standing { phase, note, build_url, .. } = &mut standing;
        match (&*entry.status, &*entry.event) {
            ("validating" | "speculating", _) | (_, "interrupted") => {
                note.clone_from(&entry.last_error)
            }
            ("batched", _) => (*phase, *note) = (Phase::Queued, String::new()),
            (_, "building") => *build_url = fact("build_url").to_owned(),
            ("landed", _) => {
                (*phase, standing.revision) = (Phase::Landed, fact("revision").to_owned())
            }
            ("error", _) => {
                (*phase, (*note, *build_url)) = (Phase::Ejected, reason_and_link(&entry.last_error))
            }
            ("cancelled", _) => {
                (*phase, *note) = (Phase::Cancelled, fact("reason").to_owned());
                // It may have been put back already.
                standing.keeps_label = *note == LABEL_REMOVED;
            }
            _ => {}
        }
        if before.as_ref() != Some(&standing) {
            standing.announce(cx)?;
        }
    }

    let line = format!("line/{}/", ids::digest(&[&entry.queue]));
    match Tracked::find(id)? {
        None if is_new => {
            cx.publish(id, Payload::ReviewNudge);
            pins.iter().try_for_each(|pin| state::put(&head_key(&pin.head), id))?;
            Tracked {
                id: id.clone(),
                queue: entry.queue.clone(),
                pins,
                strategy,
                ..Tracked::default()
            }
            .save()
        }
        Some(request) if is_over => {
            cx.publish(id, Payload::ReviewNudge);
            pins.iter()
                .map(|pin| head_key(&pin.head))
                .chain(request.place.clone())
                .try_for_each(|key| state::delete(&key))?;
            request.delete().and(renumber(cx, &line))
        }
        Some(request) if entry.status == "batched" => {
            let place = format!(
                "{line}{:012}",
                ids::batch_number(&entry.queue, fact("batch_id")).unwrap_or_default()
            );
            state::put(&place, &(id, Vec::from_iter(pins.iter().map(|pin| pin.number))))?;
            Tracked { place: Some(place), ..request }.save().and(renumber(cx, &line))
        }
        _ => Ok(()),
    }
}

/// A local build's output stays on the host, since it may show what the build was given.
fn reason_and_link(error: &str) -> (String, String) {
    match error.split_once('\n').filter(|_| error.starts_with("build ")) {
        Some((first, _)) if first.contains(" failed with exit code ") => {
            (first.to_owned(), String::new())
        }
        Some(_) => match error.rsplit_once('\n').filter(|(_, last)| last.starts_with("http")) {
            Some((reason, link)) => (reason.to_owned(), link.to_owned()),
            None => (error.to_owned(), String::new()),
        },
        None => (error.to_owned(), String::new()),
    }
}

fn renumber(cx: &mut Context, line: &str) -> Result<()> {
    for ((_, (id, numbers)), position) in
        state::scan::<(String, Vec<u64>)>(line, "", MOST_POSITIONS)?.into_iter().zip(1..)
    {
        for number in numbers {
            let is_news = |told: usize| {
                told != position && (told == 0 || position <= FRONT || position * 2 <= told)
            };
            if let Some(standing) =
                Standing::find(number)?.filter(|own| own.cause == id && is_news(own.position))
            {
                Standing { position, ..standing }.announce(cx)?;
            }
        }
    }
    Ok(())
}
