//! A branch that exists only in state, for tests and benchmarks. Markers in URIs make it fail.

use merge_queue_common::repository::Judged;
use merge_queue_model::{ids, markers};
use stagehost_sdk::git::Pushed;
use stagehost_sdk::{Error, Result, state};

use crate::{Applied, Merger, Refusal, Step};

const TIP: &str = "fake/tip";

pub(crate) struct Fake;

impl Merger for Fake {
    fn tip(&self) -> Result<String> {
        Ok(state::get(TIP)?.unwrap_or_else(|| ids::digest(&[])))
    }

    fn survey(&self, steps: &[Step], _: i64) -> Result<(String, Option<Refusal>)> {
        for step in steps {
            let reason = match markers::fake(&step.uris) {
                Some("merge-conflict") => "the fake merger was told to find a conflict",
                Some("merge-invalid") => "the fake merger was told to find the request invalid",
                Some("merge-error") => {
                    return Err(Error::dead_letter("the fake merger was told to fail"));
                }
                _ => continue,
            };
            return Ok((
                self.tip()?,
                Some(Refusal { step: step.id.clone(), reason: reason.to_owned() }),
            ));
        }
        Ok((self.tip()?, None))
    }

    fn apply(&self, onto: &str, step: &Step) -> Judged<Applied> {
        let commit = ids::digest(&[onto, &step.id, &step.uris.join(" ")]);
        Ok(Ok(Applied { tree: commit.clone(), commit, ..Applied::default() }))
    }

    fn has(&self, commit: &str) -> Result<bool> {
        Ok(!commit.is_empty())
    }

    fn contains(&self, tip: &str, commit: &str) -> Result<bool> {
        Ok(tip == commit)
    }

    fn paths_between(&self, _: &str, _: &str) -> Result<Option<Vec<String>>> {
        Ok(Some(Vec::new()))
    }

    fn push(&self, from: &str, to: &str) -> Result<Pushed> {
        if self.tip()? != from {
            return Ok(Pushed::Moved);
        }
        state::put(TIP, &to).map(|()| Pushed::Done)
    }

    fn outputs(&self, _: Applied) -> Result<Vec<String>> {
        Ok(vec![format!("{:040x}", state::next("fake/revision")?)])
    }
}
