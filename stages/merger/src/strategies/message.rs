//! The message of a squash, which keeps the trailers and the credit of the commits that it replaces.

use std::collections::HashSet;

use stagehost_sdk::git::{Commit, Person};

const CO_AUTHOR_KEY: &str = "Co-authored-by";
const SIGN_OFF_KEY: &str = "Signed-off-by";

/// A message, split where git would split it.
struct Message {
    text: String,
    /// Each is `Key: value`, with its continuation lines.
    trailers: Vec<String>,
}

/// The text is `description`, or else the messages of `commits` in order. One block of trailers follows,
/// since only the last paragraph counts. It credits everyone but `author`.
pub(super) fn compose_squash_message(
    description: Option<&str>,
    author: &Person,
    commits: &[&Commit],
) -> String {
    let described = description.map(Message::parse);
    let messages: Vec<_> = commits.iter().map(|commit| Message::parse(&commit.message)).collect();
    let mut paragraphs: Vec<_> = match &described {
        Some(described) => vec![described.text.clone()],
        None => messages.iter().map(|message| message.text.clone()).collect(),
    };

    let all_trailers = described.iter().chain(&messages).flat_map(|message| &message.trailers);
    let mut trailers: Vec<_> =
        all_trailers.filter(|trailer| parse_co_author(trailer).is_none()).cloned().collect();
    let mut seen_trailers = HashSet::new();
    trailers.retain(|trailer| seen_trailers.insert(trailer.clone()));

    let mut people = Vec::new();
    for Commit { author, message, .. } in commits {
        people.push(format!("{} <{}>", author.name, author.email));
        people.extend(message.lines().filter_map(parse_co_author).map(str::to_owned));
    }
    let description_lines = description.unwrap_or_default().lines();
    people.extend(description_lines.filter_map(parse_co_author).map(str::to_owned));
    let identify = |person: &str| match parse_email(person) {
        Some(email) if !email.is_empty() => email.to_lowercase(),
        _ => person.to_owned(),
    };
    let mut seen_people = HashSet::from([identify(&format!("{} <{}>", author.name, author.email))]);
    people.retain(|person| seen_people.insert(identify(person)));
    trailers.extend(people.iter().map(|person| format!("{CO_AUTHOR_KEY}: {person}")));

    paragraphs.push(trailers.join("\n"));
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    paragraphs.join("\n\n") + "\n"
}

impl Message {
    fn parse(message: &str) -> Self {
        let lines: Vec<_> = message.trim().lines().collect();
        // The first paragraph is never a block of trailers.
        let blank_index = lines.iter().rposition(|line| line.trim().is_empty());
        let (text, last_paragraph) = lines.split_at(blank_index.map_or(lines.len(), |at| at + 1));

        let mut entries: Vec<String> = Vec::new();
        for line in last_paragraph {
            match entries.last_mut().filter(|_| line.starts_with([' ', '\t'])) {
                Some(entry) => *entry += &format!("\n{line}"),
                None => entries.push((*line).to_owned()),
            }
        }
        // A sign-off counts even beside other text, such as the note of `git cherry-pick -x`.
        let is_block = entries.iter().all(|entry| parse_key(entry).is_some())
            || entries.iter().any(|entry| parse_key(entry) == Some(SIGN_OFF_KEY));
        let (trailers, other_lines): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| is_block && parse_key(entry).is_some());
        let text = [text.join("\n"), other_lines.join("\n")].join("\n");
        Self { text: text.trim_end().to_owned(), trailers }
    }
}

fn parse_key(trailer: &str) -> Option<&str> {
    let (key, value) = trailer.split_once(':').filter(|(_, value)| !value.starts_with("//"))?;
    let is_key = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    (is_key && !value.trim().is_empty()).then_some(key)
}

fn parse_co_author(line: &str) -> Option<&str> {
    let (key, person) = line.split_once(':')?;
    let person = person.trim();
    (key.eq_ignore_ascii_case(CO_AUTHOR_KEY) && parse_email(person).is_some()).then_some(person)
}

fn parse_email(person: &str) -> Option<&str> {
    person.rsplit_once('<')?.1.strip_suffix('>')
}
