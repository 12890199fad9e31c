//! What a pull request's comment and status say. Words from elsewhere go in a code block, where they
//! can neither mention people nor change the page.

use forge_common::Forge;
use forge_common::records::{Phase, Standing};

use crate::tracking::MOST_POSITIONS;

const LONGEST_NOTE: usize = 4000;

/// How a pull request stands once its request has landed.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sequel {
    Merged,
    /// It cannot show as merged.
    Closed,
    /// It has commits that did not land.
    Open,
}

pub fn comment(forge: &Forge, standing: &Standing, sequel: Option<Sequel>) -> String {
    let Standing { phase, position, note, build_url, revision, cause, .. } = standing;
    let (queue, note) = (code(&standing.queue), block(note));
    let link = |text: &str| {
        link_to(build_url).map(|url| format!("\n\n[{text}]({url})")).unwrap_or_default()
    };
    let again = format!(
        "\n\nTo try again, comment `/land`, or add the label {} anew.",
        code(&forge.own.label)
    );
    let text = match phase {
        Phase::Waiting if note.is_empty() => {
            format!("**Checking** whether it can enter the queue {queue}.")
        }
        Phase::Waiting => {
            format!("**Waiting** to enter the queue {queue}, which it will by itself.{note}")
        }
        Phase::Queued if *position == 0 => {
            format!("**Queued** in {queue}, behind {MOST_POSITIONS} or more.{note}")
        }
        Phase::Queued if build_url.is_empty() && note.is_empty() => {
            format!(
                "**Queued** in {queue}, at position {position}. It waits for its turn and its build."
            )
        }
        Phase::Queued => {
            format!("**Queued** in {queue}, at position {position}.{note}{}", link("Its build"))
        }
        Phase::Landed => {
            let landed = match link_to(&forge.commit_url(revision)).filter(|_| !revision.is_empty())
            {
                Some(url) => format!("**Landed** as [{revision:.12}]({url})."),
                None => "**Landed**: the branch already had these changes.".to_owned(),
            };
            landed
                + match sequel {
                    Some(Sequel::Closed) => {
                        " It is closed, since the queue cannot have it shown as merged."
                    }
                    Some(Sequel::Open) => {
                        " The commits that came after it was queued did not land."
                    }
                    _ => "",
                }
        }
        Phase::Ejected => {
            format!("**Removed** from the queue {queue}.{note}{}{again}", link("The failing build"))
        }
        Phase::Cancelled if standing.note.ends_with(" was closed") => {
            format!("**Cancelled**.{note}")
        }
        Phase::Cancelled => format!("**Cancelled**.{note}{again}"),
        Phase::Declined | Phase::Forbidden => return format!("**Not queued**.{note}"),
    };
    let remark =
        Some(block(&standing.remark)).filter(|own| standing.is_active() && !own.is_empty());
    let text = text
        + &remark
            .map(|own| format!("\n\nA later command changed nothing:{own}"))
            .unwrap_or_default();
    let hint = if standing.is_active() { " · `/land cancel` withdraws it" } else { "" };
    format!("{text}\n\n<sub>Request {} for {:.12}{hint}</sub>", code(cause), standing.pin.head)
}

/// Its state and its description.
pub fn status(standing: &Standing) -> (&'static str, String) {
    match (standing.phase, standing.position) {
        (Phase::Waiting, _) => {
            ("pending", "Waiting to enter the queue; see the comment".to_owned())
        }
        (Phase::Queued, 0) => ("pending", "Queued".to_owned()),
        (Phase::Queued, position) => ("pending", format!("Queued at position {position}")),
        (Phase::Landed, _) => ("success", "Landed".to_owned()),
        (Phase::Cancelled, _) => ("error", "Cancelled".to_owned()),
        _ => ("failure", "Removed from the queue; see the comment".to_owned()),
    }
}

/// CI chooses these.
pub fn link_to(url: &str) -> Option<&str> {
    let is_plain = |c: char| c.is_ascii_graphic() && !"()<>\"`\\".contains(c);
    Some(url).filter(|url| {
        (url.starts_with("https://") || url.starts_with("http://")) && url.chars().all(is_plain)
    })
}

fn code(name: &str) -> String {
    format!("`{}`", name.replace(['`', '\n'], "'"))
}

fn block(note: &str) -> String {
    let note = &note[..note.floor_char_boundary(LONGEST_NOTE)];
    let longest_run = note.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    if note.is_empty() { String::new() } else { format!("\n\n{fence}text\n{note}\n{fence}") }
}
