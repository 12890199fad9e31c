//! A build command whose builds run until the test gives each its result. A build of the branch alone
//! ends at once.

use std::fs;
use std::path::PathBuf;

use merge_queue_model::uri::ChangeUri;
use tempfile::TempDir;

use super::{Daemon, eventually, is_alive, until, write_script};

const SCRIPT: &str = r#"
ci=$(dirname "$0"); build="$ci/builds/$$"
[ "$SQ_HEAD_URIS" != '[]' ] || exec test ! -e "$ci/red"
trap ': >"$build.stopping"; [ -f "$ci/linger" ] || exit 1' TERM
printf '%s\n' "$SQ_BUILD_ID" "$SQ_QUEUE" "$SQ_BASE_URIS" "$SQ_HEAD_URIS" "$SQ_TIP" "$SQ_COMMIT" >"$build.new"
mv "$build.new" "$build.started"
until [ -s "$build.result" ]; do sleep 0.03; done
echo "the result is $(cat "$build.result")"
exit "$(cat "$build.result")"
"#;

pub struct Ci(TempDir);

#[derive(Debug)]
pub struct Build {
    pub id: String,
    pub queue: String,
    /// The changes' names, base first, as in `a+b`.
    pub path: String,
    pub tip: String,
    pub commit: String,
    pub pid: String,
    file: PathBuf,
}

impl Ci {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("builds")).unwrap();
        write_script(&folder.path().join("build"), SCRIPT);
        Self(folder)
    }

    /// Defines the command `test`. It talks to the test through files, which a sandbox would hide.
    pub fn command(&self) -> String {
        format!(
            "[commands.test]\nrun = 'exec {}/build'\nsandbox = false\n",
            self.0.path().display()
        )
    }

    /// A fake queue `q` that builds here, left open for more settings.
    pub fn fake_queue(&self) -> String {
        format!("{}[queues.q]\nfake = true\nbuild = 'test'\n", self.command())
    }

    /// From now on a build that is asked to stop goes on until it gets a result.
    pub fn linger(&self) {
        fs::write(self.0.path().join("linger"), "").unwrap();
    }

    pub fn set_red(&self, is_red: bool) {
        let flag = self.0.path().join("red");
        if is_red { fs::write(flag, "") } else { fs::remove_file(flag) }.unwrap();
    }

    /// Every build of a request that was ever started.
    pub fn builds(&self) -> Vec<Build> {
        let files =
            fs::read_dir(self.0.path().join("builds")).unwrap().map(|entry| entry.unwrap().path());
        files
            .filter(|file| file.extension().is_some_and(|extension| extension == "started"))
            .map(Build::read)
            .collect()
    }

    pub fn running(&self) -> Vec<Build> {
        self.builds().into_iter().filter(Build::is_running).collect()
    }

    pub async fn build(&self, path: &str) -> Build {
        let find = async || {
            self.builds().into_iter().find(|build| build.path == path && build.is_running())
        };
        eventually(&format!("a build of {path}"), find).await
    }

    pub async fn pass(&self, path: &str) {
        self.build(path).await.end(0);
    }

    pub async fn fail(&self, path: &str) {
        self.build(path).await.end(1);
    }

    /// Passes whatever runs, for as long as `work` takes.
    pub async fn passing<T>(&self, work: impl Future<Output = T>) -> T {
        let pass_all = until("the work to end", async || {
            self.running().iter().for_each(|build| build.end(0));
            false
        });
        tokio::select! { value = work => value, () = pass_all => unreachable!() }
    }
}

impl Build {
    fn read(file: PathBuf) -> Self {
        let text = fs::read_to_string(&file).unwrap();
        let [id, queue, base, head, tip, commit] = text.lines().collect::<Vec<_>>()[..] else {
            panic!("{text}")
        };
        let name = |uri: String| match ChangeUri::parse(&uri) {
            Ok(ChangeUri::Git(pinned)) => pinned.r#ref.replace("refs/heads/", ""),
            _ => uri.split('?').next().unwrap().to_owned(),
        };
        let uris = [base, head]
            .into_iter()
            .flat_map(|json| serde_json::from_str::<Vec<String>>(json).unwrap());
        let path = uris.map(name).collect::<Vec<_>>().join("+");
        let pid = file.file_stem().unwrap().to_str().unwrap().to_owned();
        Self {
            id: id.into(),
            queue: queue.into(),
            path,
            tip: tip.into(),
            commit: commit.into(),
            pid,
            file,
        }
    }

    pub fn end(&self, code: u8) {
        fs::write(self.file.with_extension("result"), code.to_string()).unwrap();
    }

    pub fn is_running(&self) -> bool {
        !self.file.with_extension("result").exists() && is_alive(&self.pid)
    }

    pub async fn asked_to_stop(&self) {
        until("SIGTERM to reach a build", async || self.file.with_extension("stopping").exists())
            .await;
    }
}

/// A daemon with the queue of [`Ci::fake_queue`].
pub async fn with_ci(settings: &str) -> (Daemon, Ci) {
    let ci = Ci::new();
    (Daemon::start(&(ci.fake_queue() + settings)).await, ci)
}
