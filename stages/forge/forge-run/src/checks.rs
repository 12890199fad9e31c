//! Any CI that builds what is pushed, and reports statuses or check runs on the commit.

use forge_common::checks::{self, CheckState};
use forge_common::{Forge, Step};
use merge_queue_common::forge::RunState;

use crate::{Run, Runner};

pub struct Checks<'a> {
    pub forge: &'a Forge,
    pub names: &'a [String],
}

impl Runner for Checks<'_> {
    fn start(&self, run: &mut Run) -> Step<Option<u64>> {
        run.url = self.forge.commit_url(&run.commit);
        Ok(None)
    }

    fn look(&self, run: &mut Run) -> Step<(RunState, String)> {
        let required = self.forge.resolve_checks(self.names, self.forge.settings.branch())?;
        let mut unmet = self.forge.unmet(&required, &run.commit)?;
        let state = match unmet.first().map(|worst| worst.state) {
            None => RunState::Passed,
            Some(CheckState::Failed) => RunState::Failed,
            Some(CheckState::Stopped) => RunState::Interrupted,
            Some(_) => RunState::Running,
        };
        if state == RunState::Failed {
            unmet.retain(|check| check.state == CheckState::Failed);
            unmet
                .iter()
                .find(|check| !check.url.is_empty())
                .into_iter()
                .for_each(|check| run.url.clone_from(&check.url));
        }
        Ok((state, checks::describe(&unmet)))
    }

    fn cancel(&self, run: &Run) -> Step<()> {
        self.forge.host.cancel_runs(self.forge, &run.branch)
    }
}
