//! Changes for the merge queue, and the repository that they land in.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use stagehost_api::gateway::{GetRequestSummaryByIdRequest, LandRequest, RequestSummary};
use stagehost_api::{Change, Strategy};
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;

use crate::world::World;

const QUEUE: &str = "main";
const MOST_IN_QUEUE: usize = 3;
const BETWEEN_LOOKS: Duration = Duration::from_millis(400);

pub(crate) struct Repo {
    path: PathBuf,
    /// Each build that passes adds its tree to this file.
    pub passed: PathBuf,
}

/// One that was accepted. Its change adds `file`, and if it is bad, one that fails the build.
pub(crate) struct Request {
    pub id: String,
    pub file: String,
    pub is_bad: bool,
}

pub(crate) async fn land(
    world: &World,
    seed: u64,
    stop: &CancellationToken,
) -> Result<Vec<Request>> {
    let (mut random, mut requests, mut open) =
        (fastrand::Rng::with_seed(!seed), Vec::new(), Vec::<String>::new());
    let base = world.repo.git(&["rev-parse", "main"], "").await?;
    for number in 0.. {
        if stop.run_until_cancelled(tokio::time::sleep(BETWEEN_LOOKS)).await.is_none() {
            break;
        }
        if open.len() == MOST_IN_QUEUE {
            let oldest = ending(world, &mut random, &open[0]).await;
            open.drain(..usize::from(oldest.is_some()));
            continue;
        }
        let (file, is_bad) = (format!("change-{number}"), random.u8(..6) == 0);
        let commit = world
            .repo
            .commit(&file, Some(&base), &[&file, if is_bad { "bad" } else { &file }])
            .await?;
        let uris = vec![format!("git://localhost/app/refs%2Fheads%2F{file}/{commit}")];
        let strategy =
            [Strategy::Rebase, Strategy::SquashRebase, Strategy::Merge][random.usize(..3)].into();
        let request = LandRequest {
            queue: QUEUE.into(),
            change: Some(Change { uris }),
            strategy,
            ..Default::default()
        };
        // A request whose answer is lost may land or not. Only what it does to the branch is checked.
        if let Some(answer) =
            world.call(&mut random, async |client| client.gateway().land(request).await).await
        {
            let id = answer.into_inner().sqid;
            open.push(id.clone());
            requests.push(Request { id, file, is_bad });
        }
    }
    Ok(requests)
}

/// `None` if the request has not ended, or no host says.
pub(crate) async fn ending(
    world: &World,
    random: &mut fastrand::Rng,
    id: &str,
) -> Option<RequestSummary> {
    let request = GetRequestSummaryByIdRequest { sqid: id.into(), queue: QUEUE.into() };
    let answer = world
        .call(random, async |client| client.gateway().get_request_summary_by_id(request).await)
        .await;
    answer?.into_inner().request.filter(|summary| merge_queue_model::is_terminal(&summary.status))
}

impl Repo {
    pub async fn create(folder: &Path) -> Result<Self> {
        let repo = Self { path: folder.join("app.git"), passed: folder.join("passed") };
        std::fs::create_dir(&repo.path).and(std::fs::write(&repo.passed, ""))?;
        repo.git(&["init", "--quiet", "--bare", "--initial-branch=main"], "").await?;
        // The reflog then has every tip.
        repo.git(&["config", "core.logAllRefUpdates", "true"], "").await?;
        repo.git(&["config", "receive.autogc", "false"], "").await?;
        repo.commit("main", None, &["base"]).await.and(Ok(repo))
    }

    pub fn config(&self) -> String {
        let build =
            format!("test ! -e bad && git rev-parse HEAD^{{tree}} >>{}", self.passed.display());
        format!(
            "[repositories.app]\nurl = {:?}\n[commands.test]\nrun = {build:?}\nsandbox = false\n\
             [queues.{QUEUE}]\nrepository = 'app'\nbranch = 'main'\nbuild = 'test'\nbudget = 2\n",
            self.path
        )
    }

    /// Makes a branch with one commit, which adds these files.
    async fn commit(&self, branch: &str, parent: Option<&str>, files: &[&str]) -> Result<String> {
        let mut script = format!(
            "commit refs/heads/{branch}\ncommitter chaos <chaos@example.com> 0 +0000\ndata <<.\n{branch}\n.\n"
        );
        script.extend(parent.map(|parent| format!("from {parent}\n")));
        script
            .extend(files.iter().map(|file| format!("M 644 inline {file}\ndata <<.\n{file}\n.\n")));
        self.git(&["fast-import", "--quiet"], &script).await?;
        self.git(&["rev-parse", &format!("refs/heads/{branch}")], "").await
    }

    pub async fn git(&self, args: &[&str], input: &str) -> Result<String> {
        let mut git = tokio::process::Command::new("git");
        git.current_dir(&self.path).env("GIT_CONFIG_GLOBAL", "/dev/null").args(args);
        let mut git =
            git.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run git")?;
        git.stdin.take().context("git has no input")?.write_all(input.as_bytes()).await?;
        let output = git.wait_with_output().await?;
        ensure!(output.status.success(), "git {args:?} failed");
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }
}
