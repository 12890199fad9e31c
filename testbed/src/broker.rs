//! A Redis or RabbitMQ server that fsyncs what it confirms. It wants a password, and has a port with TLS
//! and one without.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;

use crate::sandbox::{self, PASSWORD};
use crate::{free_port, scratch, wait_for, wait_for_port};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BrokerKind {
    Redis,
    RabbitMq,
}

use BrokerKind::*;

pub struct BrokerServer {
    pub kind: BrokerKind,
    pub port: u16,
    tls_port: u16,
    /// Erlang's own: that of its port mapper, and that of the node.
    erlang_ports: [u16; 2],
    processes: Mutex<Vec<Child>>,
    folder: TempDir,
}

impl BrokerKind {
    /// If not, it says which suite is skipped, or under CI panics.
    pub fn is_installed(self, suite: &str) -> bool {
        self.program().inspect_err(|fix| sandbox::skip(suite, fix, true)).is_ok()
    }

    fn program(self) -> Result<PathBuf> {
        // The one on Debian's path insists on the system's user.
        let own =
            Some(PathBuf::from("/usr/lib/rabbitmq/bin/rabbitmq-server")).filter(|own| own.exists());
        let found = match self {
            Redis => which::which("redis-server"),
            RabbitMq => {
                which::which("amqp-get").and(own.map_or(which::which("rabbitmq-server"), Ok))
            }
        };
        found.ok().with_context(|| {
            format!("{self:?} or its tools are not installed; run `cargo xtask setup`")
        })
    }
}

impl BrokerServer {
    pub async fn start(kind: BrokerKind) -> Result<Self> {
        let (folder, port, tls_port) = (scratch()?, free_port(), free_port());
        let at = folder.path().display();
        let config = match kind {
            Redis => format!(
                "bind 127.0.0.1\nport {port}\ntls-port {tls_port}\ntls-cert-file cert.pem\ntls-key-file key.pem\n\
                 tls-auth-clients no\nrequirepass {PASSWORD}\nappendonly yes\nappendfsync always\nsave \"\"\n"
            ),
            RabbitMq => format!(
                "listeners.tcp.1 = 127.0.0.1:{port}\nlisteners.ssl.1 = 127.0.0.1:{tls_port}\n\
                 ssl_options.certfile = {at}/cert.pem\nssl_options.keyfile = {at}/key.pem\n\
                 ssl_options.verify = verify_none\ndefault_user = stagehost\ndefault_pass = {PASSWORD}\n\
                 max_message_size = 8388608\nlog.console = true\nlog.file = false\n"
            ),
        };
        fs::write(folder.path().join("server.conf"), config)?;
        sandbox::write_certificates(folder.path())?;
        sandbox::give_away(folder.path())?;
        let erlang_ports = [free_port(), free_port()];
        let server =
            Self { kind, port, tls_port, erlang_ports, processes: Mutex::default(), folder };
        server.run().await.and(Ok(server))
    }

    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    /// For a proxy in front of it.
    pub fn url_at(&self, port: u16) -> String {
        match self.kind {
            Redis => format!("redis://default:{PASSWORD}@127.0.0.1:{port}"),
            RabbitMq => format!("amqp://stagehost:{PASSWORD}@127.0.0.1:{port}"),
        }
    }

    /// Its certificate is from the CA in [`Self::ca`].
    pub fn tls_url(&self) -> String {
        self.url_at(self.tls_port).replace("://", "s://").replace("127.0.0.1", "localhost")
    }

    pub fn ca(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// Runs `redis-cli` or one of `amqp-tools` on it. `None` if that fails, as on an empty queue.
    pub async fn tool(
        &self,
        program: &str,
        args: &[&str],
        input: &[u8],
    ) -> Result<Option<Vec<u8>>> {
        let mut command = tokio::process::Command::new(program);
        command.args(["-u", &self.url()]).args(args).kill_on_drop(true);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        child.stdin.take().context("it has no input")?.write_all(input).await?;
        let output = child.wait_with_output().await?;
        Ok(output.status.success().then_some(output.stdout))
    }

    /// SIGKILL.
    pub fn crash(&self) {
        for mut process in self.processes.lock().drain(..).rev() {
            process.kill().and_then(|()| process.wait()).ok();
        }
    }

    /// Starts it, and waits until it serves.
    pub async fn run(&self) -> Result<()> {
        let (folder, log) = (self.folder.path(), self.folder.path().join("log"));
        fs::remove_file(&log).ok();
        let (mut command, [mapper, node]) =
            (sandbox::command(&self.kind.program()?, folder)?, self.erlang_ports);
        let is_up = match self.kind {
            Redis => {
                command.arg("server.conf");
                "Ready to accept connections"
            }
            RabbitMq => {
                // Or else Erlang would start one that outlives the server.
                let mut epmd = sandbox::command(Path::new("epmd"), folder)?;
                self.processes.lock().push(
                    epmd.args(["-address", "127.0.0.1", "-port", &mapper.to_string()]).spawn()?,
                );
                wait_for_port("epmd to start", Duration::from_secs(60), mapper).await?;
                let files =
                    [("MNESIA_BASE", "data"), ("LOG_BASE", "logs"), ("CONFIG_FILE", "server.conf")];
                let absent = [("ENABLED_PLUGINS_FILE", "plugins"), ("CONF_ENV_FILE", "none")];
                for (name, file) in files.into_iter().chain(absent) {
                    command.env(format!("RABBITMQ_{name}"), folder.join(file));
                }
                let flags = "-kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none";
                command
                    .env("HOME", folder)
                    .env("ERL_EPMD_PORT", mapper.to_string())
                    .env("RABBITMQ_DIST_PORT", node.to_string())
                    .env("RABBITMQ_NODENAME", "rabbit@localhost")
                    .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", flags)
                    // With this its script becomes the server, instead of waiting for it.
                    .env("RUNNING_UNDER_SYSTEMD", "true");
                "Server startup complete"
            }
        };
        self.processes.lock().push(command.spawn()?);
        wait_for("the broker to start", Duration::from_secs(180), || async {
            let said = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
            let has_exited = self
                .processes
                .lock()
                .iter_mut()
                .any(|own| own.try_wait().is_ok_and(|own| own.is_some()));
            ensure!(!has_exited, "{:?} exited:\n{said}", self.kind);
            Ok(said.contains(is_up).then_some(()))
        })
        .await
    }
}

impl Drop for BrokerServer {
    fn drop(&mut self) {
        self.crash();
    }
}
