//! A fake GitHub Enterprise Server with one repository, `org/app`, which is a real one.
//!
//! Users whose names start with `writer` have write access. Each pull request adds a file that is named
//! after its branch.

mod api;
mod description;
mod door;
mod protection;
mod world;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aws_lc_rs::signature::{KeyPair, RsaKeyPair};
use axum::extract::Request;
use axum::http::Response;
use axum::http::request::Parts;
use hmac::{Hmac, KeyInit, Mac};
use rustls_pki_types::PrivatePkcs1KeyDer;
use rustls_pki_types::pem::PemObject;
use serde_json::{Value, json};

use self::description::DESCRIPTION;
pub use self::door::{Door, unix_time};
pub use self::protection::LEAKED_SECRET;
use self::protection::Push;
use self::world::{BOT, Pull, World, user};
use super::Server;
use crate::support::*;

pub const SECRET: &str = "a-secret-for-webhooks";

/// Ends a queue's table, with times that suit a test.
pub const QUICK: &str = "checks = ['test']\npoll = '200ms'\nforge.sweep = '300ms'\n";

pub struct Hub {
    pub repo: Arc<Repo>,
    pub url: String,
    shared: Arc<Shared>,
    _server: Server,
}

struct Shared {
    world: Mutex<World>,
    door: Mutex<Door>,
    /// Where webhooks go. With none they are dropped.
    receiver: Mutex<Option<String>>,
}

impl Hub {
    pub fn new() -> Self {
        std::sync::LazyLock::force(&DESCRIPTION);
        let repo = Arc::new(Repo::new());
        let door = Mutex::new(Door { minute: Duration::from_secs(60), ..Door::default() });
        let shared = Arc::new(Shared {
            world: Mutex::new(World::new(repo.clone())),
            door,
            receiver: Mutex::default(),
        });
        let own = shared.clone();
        let server = Server::start(axum::Router::new().fallback(async move |request: Request| {
            let (head, body) = request.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            if head.uri.path() == "/hooks/pre-receive" {
                return own.answer_pre_receive(&head, &body);
            }
            let answer = {
                let mut world = own.world();
                own.door.lock().unwrap().admit(&mut world, &head, &body)
            };
            match answer {
                Some(answer) => answer,
                None => std::future::pending().await,
            }
        }));
        let hook = format!(
            "exec curl --silent --fail-with-body --noproxy '*' --header \"x-pusher: ${{HUB_PUSHER:-{BOT}}}\" \
             --header \"x-quarantine: $GIT_QUARANTINE_PATH\" --data-binary @- {}/hooks/pre-receive",
            server.url
        );
        repo.hook("pre-receive", &hook);
        let weak = Arc::downgrade(&shared);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || {
            let client = reqwest::Client::builder().no_proxy().build().unwrap();
            while let Some(shared) = weak.upgrade() {
                runtime.block_on(shared.send_webhooks(&client));
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        Self { repo, url: server.url.clone(), shared, _server: server }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.shared.world()
    }

    pub fn door(&self) -> MutexGuard<'_, Door> {
        self.shared.door.lock().unwrap()
    }

    /// Makes the queue sign in as the App with id 7, whose private key it writes to `key_path`.
    pub fn create_app(&self, key_path: &Path) {
        let mut openssl = Command::new("openssl");
        let generated = openssl.args(["genrsa", "-traditional", "-out"]).arg(key_path).output();
        assert!(generated.unwrap().status.success());
        let key = PrivatePkcs1KeyDer::from_pem_file(key_path).unwrap();
        let pair = RsaKeyPair::from_der(key.secret_pkcs1_der()).unwrap();
        self.door().public_key = Some(pair.public_key().as_ref().to_vec());
        self.door().token_lasts = Duration::from_secs(3600);
        self.world().policy.is_queue_app = true;
    }

    /// The queue `q`, with `rest` after its keys.
    pub fn config(&self, rest: &str) -> String {
        let url = &self.url;
        format!(
            "[repositories.app]\nurl = '{url}/org/app.git'\n\
             [hosts.hub]\nurl = '{url}/api'\ntoken_env = 'TOKEN'\nstages = ['forge/*']\n\
             [bridges.hub]\npipeline = 'forge'\nreceive = ['webhook']\nscope = 'q'\nsecret_env = 'SECRET'\n\
             signature_header = 'x-hub-signature-256'\n\
             [queues.q]\nrepository = 'app'\nforge.type = 'github'\n{rest}"
        )
    }

    /// Git takes a short cut to the repository.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        vec![
            ("TOKEN", GitHttp::TOKEN.into()),
            ("SECRET", SECRET.into()),
            ("no_proxy", "127.0.0.1,localhost".into()),
            ("GIT_CONFIG_COUNT", "1".into()),
            ("GIT_CONFIG_KEY_0", format!("url.{}.insteadOf", self.repo.path().display())),
            ("GIT_CONFIG_VALUE_0", format!("{}/org/app.git", self.url)),
        ]
    }

    /// It gets no webhooks.
    pub async fn daemon(&self, rest: &str) -> Daemon {
        let mut daemon = Daemon::stopped();
        daemon.env = self.env().into_iter().map(|(name, value)| (name, value.into())).collect();
        daemon.configure(&self.config(rest));
        daemon.run().await;
        daemon
    }

    pub fn send_webhooks_to_url(&self, url: String) {
        *self.shared.receiver.lock().unwrap() = Some(url);
    }

    pub fn send_webhooks_to(&self, daemon: Option<&Daemon>) {
        *self.shared.receiver.lock().unwrap() =
            daemon.map(|own| format!("http://{}/webhooks/hub", own.address()));
    }

    /// Runs a command that needs no daemon, such as `init` or `doctor`, in the directory of `daemon`.
    pub async fn run_command(&self, daemon: &Daemon, line: &str) -> Output {
        let mut env = self.env();
        env.push(("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR").into()));
        let env: Vec<_> = env.iter().map(|(name, value)| (*name, value.as_str())).collect();
        stagehost(&daemon.path(""), &line.split_whitespace().collect::<Vec<_>>(), &env).await
    }

    /// Pushes `refspec` within the repository as `pusher`. The error is git's output.
    pub fn push_as(&self, pusher: &str, refspec: &str) -> Result<(), String> {
        let mut git = Command::new("git");
        git.current_dir(self.repo.path()).env("HUB_PUSHER", pusher).args(["push", ".", refspec]);
        let output = git.output().unwrap();
        match output.status.success() {
            true => Ok(()),
            false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
        }
    }

    /// Commits `files`, each a path and its content, to `branch`, which starts at `main`.
    pub fn commit_files(&self, branch: &str, files: &[(&str, &str)]) -> String {
        let mut script = format!(
            "commit refs/heads/{branch}\nmark :1\ncommitter author <author@example.invalid> now\n\
             data <<END\n{branch}\nEND\nfrom {}\n",
            self.repo.rev("main")
        );
        for (path, content) in files {
            script += &format!("M 644 inline {path}\ndata {}\n{content}\n", content.len());
        }
        self.import_commit(&(script + "get-mark :1\n"))
    }

    /// Commits a file on top of `parent`, and returns the commit.
    pub fn commit(
        &self,
        name: &str,
        parent: &str,
        file: &str,
        (author, message): (&str, &str),
    ) -> String {
        let parent = self.repo.rev(parent);
        let script = format!(
            "commit {name}\nmark :1\ncommitter {author} <{author}@example.invalid> now\ndata <<END\n{message}\nEND\n\
             from {parent}\nM 644 inline {file}\ndata <<END\n{name}\nEND\nget-mark :1\n"
        );
        self.import_commit(&script)
    }

    fn import_commit(&self, script: &str) -> String {
        let mut import = Command::new("git");
        import
            .args(["fast-import", "--quiet", "--force", "--date-format=now"])
            .current_dir(self.repo.path());
        let mut import = import.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        import.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
        String::from_utf8(import.wait_with_output().unwrap().stdout).unwrap().trim().to_owned()
    }

    pub fn open(&self, branch: &str) -> usize {
        self.open_on("main", branch, branch)
    }

    /// A branch whose name starts with `fork` is a fork's.
    pub fn open_on(&self, base: &str, branch: &str, file: &str) -> usize {
        let is_fork = branch.starts_with("fork");
        let name = format!("refs/{}/{branch}", if is_fork { "forks" } else { "heads" });
        let (head, mut world) = (self.commit(&name, base, file, ("author", branch)), self.world());
        let (number, title) = (world.pulls.len() + 1, format!("Add {branch}"));
        world.pulls.push(Pull {
            number,
            title,
            branch: branch.into(),
            base: base.into(),
            is_fork,
            ..Pull::default()
        });
        world.set_head(number, &head);
        number
    }

    /// Opens a pull request, and labels it.
    pub fn queue(&self, branch: &str) -> usize {
        let number = self.open(branch);
        self.world().label(number, "writer", true);
        number
    }

    pub fn push(&self, number: usize, file: &str, by: (&str, &str)) {
        let name = self.with(number, |pull| {
            format!("refs/{}/{}", if pull.is_fork { "forks" } else { "heads" }, pull.branch)
        });
        let head = self.commit(&name, &name, file, by);
        self.world().set_head(number, &head);
    }

    pub fn with<T>(&self, number: usize, read: impl FnOnce(&Pull) -> T) -> T {
        read(&self.world().pulls[number - 1])
    }

    pub fn head(&self, number: usize) -> String {
        self.with(number, |pull| pull.head.clone())
    }

    pub fn uri(&self, number: usize) -> String {
        format!("github://127.0.0.1/org/app/pull/{number}/{}", self.head(number))
    }

    pub fn say(&self, number: usize, body: &str) {
        self.world().comment(number, "writer", body);
    }

    pub fn review(&self, number: usize, by: &str, state: &str) {
        let review = json!({ "user": user(by), "state": state, "commit_id": self.head(number) });
        self.world().edit(number).reviews.push(review);
    }

    /// Posts a commit status.
    pub fn report(&self, commit: &str, context: &str, state: &str) {
        let status = json!({ "context": context, "state": state, "target_url": format!("https://ci.invalid/{state}") });
        self.world().status(commit, "writer", status);
    }

    /// The queue's comment. It never makes a second.
    pub fn comment(&self, number: usize) -> String {
        let own: Vec<_> = self.with(number, |pull| {
            pull.comments().filter(|own| own["user"]["login"] == BOT).cloned().collect()
        });
        assert!(own.len() < 2, "{own:?}");
        own.first().and_then(|own| own["body"].as_str()).unwrap_or_default().to_owned()
    }

    /// Waits for the queue's comment to have these words.
    pub async fn tells(&self, number: usize, words: &str) -> String {
        let said = async || Some(self.comment(number)).filter(|text| text.contains(words));
        eventually(&format!("#{number} to be told {words:?}"), said).await
    }

    /// The state of the queue's own status on a commit.
    pub fn status(&self, commit: &str) -> Value {
        let all = self.world().statuses.get(commit).cloned().unwrap_or_default();
        all.iter()
            .find(|own| own["context"] == "stagehost")
            .map(|own| own["state"].clone())
            .unwrap_or_default()
    }

    pub async fn merged(&self, number: usize) {
        until(&format!("#{number} to be merged"), async || {
            self.with(number, |pull| pull.merged_as.is_some())
        })
        .await;
    }

    /// Waits for a queue branch that adds these files to the first commit's, and has no results yet.
    pub async fn candidate(&self, files: &str) -> String {
        let is_it = |commit: &String| {
            let names = self.repo.git(&["ls-tree", "--name-only", commit]);
            let world = self.world();
            names.lines().filter(|name| *name != "shared").eq(files.split_whitespace())
                && !world.statuses.contains_key(commit)
                && !world.check_runs.contains_key(commit)
        };
        let find = async || {
            let branches = self.world().queue_branches.clone();
            branches.into_values().find(is_it)
        };
        eventually(&format!("a candidate with {files:?}"), find).await
    }

    /// Passes every queue branch, for as long as `work` takes.
    pub async fn passing<T>(&self, work: impl Future<Output = T>) -> T {
        let pass_all = until("the work to end", async || {
            let mut world = self.world();
            for commit in world.queue_branches.clone().into_values() {
                world.check_run(&commit, (1, 1), "test", Some("success"));
            }
            false
        });
        tokio::select! { value = work => value, () = pass_all => unreachable!() }
    }

    pub async fn tidy(&self) {
        until("the queue branches to go", async || self.world().queue_branches.is_empty()).await;
    }
}

impl Shared {
    fn world(&self) -> MutexGuard<'_, World> {
        let mut world = self.world.lock().unwrap();
        world.follow_pushes();
        world
    }

    /// `body` has a line for each ref that is being pushed.
    fn answer_pre_receive(&self, head: &Parts, body: &[u8]) -> Response<String> {
        let get_header =
            |name: &str| head.headers.get(name).map_or("", |value| value.to_str().unwrap());
        let world = self.world();
        let verdict = String::from_utf8_lossy(body).lines().try_for_each(|line| {
            let [old, new, ref_name] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let pusher = get_header("x-pusher");
            let quarantine_directory = get_header("x-quarantine");
            world.check_push(&Push { pusher, quarantine_directory, old, new, ref_name })
        });
        let response = Response::builder().status(if verdict.is_ok() { 200 } else { 403 });
        response.body(verdict.err().map(|message| message + "\n").unwrap_or_default()).unwrap()
    }

    async fn send_webhooks(&self, client: &reqwest::Client) {
        let due = std::mem::take(&mut self.world().webhooks);
        let Some(url) = self.receiver.lock().unwrap().clone() else { return };
        for (name, mut body) in due {
            body["repository"] = json!({ "full_name": "org/app" });
            let body = DESCRIPTION.webhook(name, body).to_string();
            let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET.as_bytes())
                .unwrap()
                .chain_update(&body)
                .finalize();
            let signature = format!("sha256={}", hex::encode(mac.into_bytes()));
            client.post(&url).header("x-hub-signature-256", signature).body(body).send().await.ok();
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        let violations =
            self.shared.door.lock().map(|door| door.violations.clone()).unwrap_or_default();
        if std::thread::panicking() {
            eprintln!("--- the fake's violations ---\n{violations:#?}");
        } else {
            assert_eq!(violations, [""; 0]);
        }
    }
}
