//! The commands in a pull request's timeline.

use forge_common::{Event, Forge, Happening};
use merge_queue_model::Strategy;

pub const USAGE: &str =
    "write /land by itself, or with one of: rebase, squash, merge, promote, cancel";

pub struct Command {
    pub key: String,
    pub user: String,
    pub at_ms: i64,
    pub wish: Wish,
    pub is_label: bool,
    pub is_followed_by_change: bool,
}

pub enum Wish {
    Land(Option<Strategy>),
    Cancel,
    Unknown,
}

/// Oldest first. Only the label's last change counts, and no comment from before `earliest_ms`.
pub fn among(forge: &Forge, events: &[Event], earliest_ms: i64) -> Vec<Command> {
    let (mut commands, mut is_followed_by_change, mut has_label) = (Vec::new(), false, false);
    for Event { key, at_ms, user, what } in events.iter().rev() {
        let wish = match what {
            Happening::Change => {
                is_followed_by_change = true;
                None
            }
            Happening::Label { name, is_added } if !has_label && forge.is_own_label(name) => {
                has_label = true;
                Some(if *is_added { Wish::Land(None) } else { Wish::Cancel })
            }
            Happening::Comment { body, .. } if *at_ms >= earliest_ms => wish_in(body),
            _ => None,
        };
        let is_label = matches!(what, Happening::Label { .. });
        let command = |wish| Command {
            key: key.clone(),
            user: user.clone(),
            at_ms: *at_ms,
            wish,
            is_label,
            is_followed_by_change,
        };
        // An account that is gone has no name, and no rights.
        commands.extend(wish.filter(|_| !user.is_empty()).map(command));
    }
    commands.reverse();
    commands
}

/// Only the first line counts, so that a command can be quoted and talked about.
fn wish_in(comment: &str) -> Option<Wish> {
    let line = comment.trim_start().lines().next()?.to_lowercase();
    Some(match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["/land"] => Wish::Land(None),
        ["/land", "cancel"] => Wish::Cancel,
        ["/land", word] => {
            Strategy::from_word(word).map_or(Wish::Unknown, |own| Wish::Land(Some(own)))
        }
        ["/land", ..] => Wish::Unknown,
        _ => return None,
    })
}
