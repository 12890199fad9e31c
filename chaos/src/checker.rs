//! Reads the outcome from the database and from git, and lists what is wrong with it.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use stagehost_testbed::wait_for;

use crate::queue::{self, Request};
use crate::streams::{STAGES, Stream};
use crate::world::World;
use crate::{PATIENCE, Report};

/// Far longer than a take-over.
const STANDSTILL: Duration = Duration::from_secs(20);

/// One committed delivery.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Entry {
    /// What the stage's counter in state said.
    position: u32,
    number: u32,
    attempt: u32,
}

pub(crate) async fn check(
    world: &World,
    streams: &[Stream],
    requests: &[Request],
) -> Result<Report> {
    let messages = streams.iter().map(|stream| stream.accepted as usize).sum();
    let mut report = Report { messages, requests: requests.len(), ..Report::default() };
    let mut unsettled = world.unsettled().await?;
    while unsettled > 0 {
        let changed =
            || async { Ok(Some(world.unsettled().await?).filter(|now| *now != unsettled)) };
        unsettled = wait_for("a message to be settled", STANDSTILL, changed).await.unwrap_or_else(
            |error| {
                report.violations.push(format!("{error}, with {unsettled} to go"));
                0
            },
        );
    }
    check_ledger(world, streams, &mut report).await?;
    check_queue(world, requests, &mut report).await?;
    for failure in
        world.database.sql("SELECT failure FROM messages WHERE failure IS NOT NULL").await?
    {
        report.violations.push(format!("a message was dead-lettered: {failure}"));
    }
    for member in world.members.iter().filter(|member| member.host.log().contains("panicked")) {
        report.violations.push(format!("the host at {} panicked", member.host.address));
    }
    Ok(report)
}

async fn check_ledger(world: &World, streams: &[Stream], report: &mut Report) -> Result<()> {
    let query = "SELECT scope, state_key, value FROM state WHERE pipeline = 'ledger' ORDER BY scope, state_key";
    let mut journals = BTreeMap::<String, Vec<Entry>>::new();
    for row in world.database.connect().await?.rows(query).await? {
        if let [stage, "entry", partition, position, _] = row[1].split('/').collect::<Vec<_>>()[..]
        {
            let [number, attempt] = serde_json::from_str(&row[2])?;
            let entry = Entry { position: position.parse()?, number, attempt };
            journals.entry(format!("{stage} of {}/{partition}", row[0])).or_default().push(entry);
        }
    }
    for (Stream { scope, partition, accepted }, stage) in
        streams.iter().flat_map(|own| STAGES.map(|stage| (own, stage)))
    {
        let name =
            format!("{stage} of {scope}{}/{partition}", if stage == "third" { ".far" } else { "" });
        let problem = problem(&journals.remove(&name).unwrap_or_default(), *accepted);
        report.violations.extend(problem.map(|problem| format!("{name}: {problem}")));
    }
    report
        .violations
        .extend(journals.keys().map(|name| format!("{name} got messages that nobody sent")));
    Ok(())
}

/// The first way in which a journal is not each accepted message once, in order, at its first attempt.
fn problem(journal: &[Entry], accepted: u32) -> Option<String> {
    let is_there = |number| journal.iter().any(|entry| entry.number == number);
    for (due, &Entry { position, number, attempt }) in (0..).zip(journal) {
        let what = match number {
            _ if number < due => "took effect twice",
            _ if number >= accepted => "was never sent",
            _ if number > due && is_there(due) => "came out of order",
            _ if number > due => return Some(format!("message {due} was lost")),
            _ if position != due + 1 => "saw stale state",
            _ if attempt > 1 => "spent an attempt",
            _ => continue,
        };
        return Some(format!("message {number} {what}"));
    }
    (journal.len() < accepted as usize).then(|| format!("message {} was lost", journal.len()))
}

async fn check_queue(world: &World, requests: &[Request], report: &mut Report) -> Result<()> {
    let mut endings = Vec::new();
    for Request { id, .. } in requests {
        let ending = || async { Ok(queue::ending(world, &mut fastrand::Rng::new(), id).await) };
        match wait_for(&format!("{id} to end"), PATIENCE, ending).await {
            Ok(ending) => endings.push(ending),
            Err(error) => {
                let waits = world.database.sql("SELECT waiting_for FROM deliveries").await?;
                report.violations.push(format!("{error}; stages wait for {waits:?}"));
                break;
            }
        }
    }
    let (repo, violations) = (&world.repo, &mut report.violations);
    let files = repo.git(&["ls-tree", "--name-only", "main"], "").await?;
    let mut ids = HashSet::new();
    for (Request { id, file, is_bad }, ending) in requests.iter().zip(endings) {
        let is_on_branch = files.lines().any(|own| own == file);
        if (ending.status == "landed") != is_on_branch || is_on_branch == *is_bad || !ids.insert(id)
        {
            let (status, error) = (ending.status, ending.last_error);
            violations.push(format!(
                "{id} ended {status} (bad: {is_bad}, on the branch: {is_on_branch}) {error}"
            ));
        }
    }

    let tips = repo.git(&["log", "--walk-reflogs", "--format=%H %T", "main"], "").await?;
    let tips = tips.lines().rev().map(|line| line.split_once(' ').context("git printed no tree"));
    let (tips, passed) =
        (tips.collect::<Result<Vec<_>>>()?, std::fs::read_to_string(&repo.passed)?);
    for &[(before, _), (tip, tree)] in tips.array_windows() {
        if !passed.contains(tree) {
            violations.push(format!("the branch moved to {tip}, whose tree no build passed"));
        }
        if repo.git(&["merge-base", before, tip], "").await? != before {
            violations
                .push(format!("the branch moved from {before} to {tip}, which is no fast-forward"));
        }
    }
    report.tips = tips.len() - 1;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_going_wrong_is_named() {
        let journal = |numbers: &[u32]| -> Vec<_> {
            (1..)
                .zip(numbers)
                .map(|(position, &number)| Entry { position, number, attempt: 1 })
                .collect()
        };
        let first = |entry| [entry, journal(&[0, 1, 2])[1], journal(&[0, 1, 2])[2]].to_vec();
        assert_eq!(problem(&journal(&[0, 1, 2]), 3), None);
        for (journal, expected) in [
            (journal(&[0, 1]), "message 2 was lost"),
            (journal(&[0, 2]), "message 1 was lost"),
            (journal(&[0, 1, 1, 2]), "message 1 took effect twice"),
            (journal(&[0, 2, 1]), "message 2 came out of order"),
            (journal(&[0, 1, 2, 3]), "message 3 was never sent"),
            (first(Entry { position: 2, number: 0, attempt: 1 }), "message 0 saw stale state"),
            (first(Entry { position: 1, number: 0, attempt: 2 }), "message 0 spent an attempt"),
        ] {
            assert_eq!(problem(&journal, 3).as_deref(), Some(expected));
        }
    }
}
