//! The command line.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Parser, Subcommand};
use tonic::Code;

use crate::client::{Connection, tokens};
use crate::config::{self, Config};
use crate::data::Data;
use crate::telemetry::{self, LogFormat};
use crate::terminal::Misuse;
use crate::{backup, check, client, daemon, demo, doctor, init, plugin, simulate, terminal};

const EXIT_CODES: &str = "Exit status:
  0  it worked
  1  it did not, or a request did not land
  2  the command line is wrong, or lacks --yes
  3  the daemon is out of reach or too busy; trying again may work
  4  the token is wrong, or may not do that";

/// Runs message pipelines whose stages are WebAssembly components, a merge queue among them.
#[derive(Parser)]
#[command(name = "stagehost", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The configuration file.
    #[arg(
        long,
        global = true,
        env = "STAGEHOST_CONFIG",
        default_value = "stagehost.toml",
        value_name = "FILE"
    )]
    pub config: PathBuf,
    /// The daemon's host and port, with https:// in front for TLS, instead of those in the configuration. The
    /// token is then SQ_TOKEN.
    #[arg(long, global = true)]
    pub addr: Option<String>,
    /// The PEM certificates to check the daemon's against, instead of the system's.
    #[arg(long, global = true, value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// Report as JSON.
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Write a stagehost.toml for one merge queue.
    Init(Box<init::Init>),
    /// Run the daemon, until SIGTERM or Ctrl-C. SIGHUP has it read its configuration again.
    Run {
        /// Run only this pipeline. The others are left to other hosts on the same database.
        #[arg(long = "pipeline", value_name = "NAME")]
        pipelines: Vec<String>,
    },
    /// Check the configuration, the wiring and every component, with no daemon or database.
    Check,
    /// Try the remotes, code hosts and sandboxes that the queues need. It runs with or without a daemon.
    Doctor(doctor::Doctor),
    /// Print the administrator's token, or manage named ones.
    Token {
        #[command(subcommand)]
        command: Option<tokens::Command>,
    },
    /// Land a dozen branches in a throwaway repository.
    Demo,
    /// Compare merge queues on virtual time, to size a budget.
    Simulate(Box<simulate::Simulate>),
    /// Write, build and test a stage.
    #[command(subcommand)]
    Plugin(plugin::Command),
    #[command(flatten)]
    Data(backup::Command),
    #[command(flatten)]
    Client(client::Command),
    /// Print the JSON Schema of stagehost.toml.
    Schema,
    /// Print a shell's completions.
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write one for each command into a folder.
    Man { folder: Option<PathBuf> },
}

/// Runs the command line that this process was started with.
pub async fn main() -> ExitCode {
    match run(Cli::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the output, such as `head`, has seen enough.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            complain(&error);
            exit_code(&error).into()
        }
    }
}

async fn run(Cli { command, global }: Cli) -> Result<()> {
    match command {
        Command::Init(init) => init.run(&global.config).await,
        Command::Run { pipelines } => {
            let config = Config::read(&global.config)?;
            telemetry::log_at("info", config.log_format);
            let _traces = telemetry::send_traces(config.otlp.as_deref())?;
            daemon::run(config, pipelines).await
        }
        Command::Check => {
            log_at("warn");
            check::run(&global).await
        }
        Command::Doctor(doctor) => {
            log_at("warn");
            doctor.run(&global).await
        }
        Command::Token { command: Some(command) } => command.run(&Connection::open(&global)?).await,
        Command::Token { command: None } => {
            let token = Data::open(&Config::read(&global.config)?.data)?.token()?;
            terminal::report(global.json, &serde_json::json!({ "token": token }), || token.clone())
        }
        Command::Demo => {
            log_at("warn");
            demo::run().await
        }
        Command::Simulate(simulate) => simulate.run(&global).await,
        Command::Plugin(command) => {
            log_at("warn,stage=info");
            command.run(&global).await
        }
        Command::Data(command) => {
            log_at("warn");
            command.run(&global).await
        }
        Command::Client(command) => command.run(&global).await,
        Command::Schema => terminal::report(true, &config::schema(), String::new),
        Command::Completions { shell } => print_with(|text| {
            clap_complete::generate(shell, &mut Cli::command(), "stagehost", text);
            Ok(())
        }),
        Command::Man { folder: None } => {
            print_with(|text| clap_mangen::Man::new(Cli::command()).render(text))
        }
        Command::Man { folder: Some(folder) } => {
            let written = std::fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder));
            written.with_context(|| format!("cannot write in {}", folder.display()))
        }
    }
}

/// Through memory, since the generators panic on a closed pipe.
fn print_with(write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> Result<()> {
    let mut text = Vec::new();
    write(&mut text)?;
    terminal::print(String::from_utf8_lossy(&text).trim_end())
}

pub fn complain(error: &anyhow::Error) {
    let mut parts = Vec::new();
    for cause in error.chain() {
        let status = cause.downcast_ref();
        parts.push(status.map_or_else(|| cause.to_string(), client::explain));
        if status.is_some() {
            break;
        }
    }
    terminal::remark(&format!("error: {}", parts.join(": ")));
}

fn exit_code(error: &anyhow::Error) -> u8 {
    match error.downcast_ref::<tonic::Status>().map(|status| (status.code(), status.source())) {
        Some((Code::Unavailable | Code::ResourceExhausted, _) | (_, Some(_))) => 3,
        Some((Code::Unauthenticated | Code::PermissionDenied, _)) => 4,
        _ if error.is::<Misuse>() => 2,
        _ => 1,
    }
}

fn log_at(level: &str) {
    telemetry::log_at(level, LogFormat::Text);
}

fn is_broken_pipe(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::BrokenPipe
}
