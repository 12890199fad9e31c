//! Each language's tools. They are fetched into the project, at the versions that it pins.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Rust,
    Python,
    Js,
}

const TARGET: &str = env!("STAGEHOST_GUEST_TARGET");
const COMPONENTIZE_PY: &str = ".venv/bin/componentize-py --quiet --wit-path wit --world plugin";
const JCO: &str = "node_modules/.bin/jco";

impl Language {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::Python => "python",
            Self::Js => "js",
        }
    }

    /// Generates types from the project's WIT. Rust does that as it compiles.
    pub fn bindings(self, folder: &Path) -> Result<()> {
        let run = |line: &str| run(&mut command(folder, line));
        match self {
            Self::Rust => Ok(()),
            Self::Python => {
                if !folder.join(".venv/bin/componentize-py").exists() {
                    run("python3 -m venv .venv")?;
                    run(
                        ".venv/bin/pip install --quiet --disable-pip-version-check --requirement requirements.txt",
                    )?;
                }
                std::fs::remove_dir_all(folder.join("bindings")).ok();
                run(&format!("{COMPONENTIZE_PY} bindings bindings"))
            }
            Self::Js => {
                if !folder.join(JCO).exists() {
                    run("npm install --no-audit --no-fund --loglevel=error")?;
                }
                run(&format!(
                    "{JCO} guest-types wit --world-name plugin --out-dir bindings --quiet"
                ))
            }
        }
    }

    pub fn build(self, folder: &Path, has_http: bool, out: &Path) -> Result<()> {
        match self {
            Self::Rust => {
                let mut cargo = command(
                    folder,
                    &format!(
                        "cargo build --release --target {TARGET} --message-format=json-render-diagnostics"
                    ),
                );
                let output = cargo
                    .stdout(Stdio::piped())
                    .stderr(Stdio::inherit())
                    .output()
                    .context("cannot run cargo; install Rust")?;
                ensure!(
                    output.status.success(),
                    "cargo failed; if it lacks a target, run `rustup target add {TARGET}`"
                );
                let messages = serde_json::Deserializer::from_slice(&output.stdout)
                    .into_iter::<serde_json::Value>()
                    .flatten();
                let files = messages
                    .filter_map(|message| Some(message["filenames"][0].as_str()?.to_owned()));
                let built = files.filter(|file| file.ends_with(".wasm")).last();
                Ok(std::fs::copy(
                    built.context("cargo built no component; the crate must be a cdylib")?,
                    out,
                )
                .map(drop)?)
            }
            Self::Python => {
                run(command(folder, &format!("{COMPONENTIZE_PY} componentize app --output"))
                    .arg(out))
            }
            Self::Js => {
                let disabled = if has_http { "fetch-event" } else { "fetch-event http" };
                run(command(folder, &format!("{JCO} componentize app.js --wit wit --world-name plugin --disable {disabled} --out")).arg(out))
            }
        }
    }

    /// Runs the tests that need no component.
    pub fn test(self, folder: &Path) -> Result<()> {
        if self == Self::Rust { run(&mut command(folder, "cargo test --quiet")) } else { Ok(()) }
    }

    pub fn lint(self, folder: &Path) -> Result<()> {
        let lines: &[&str] = match self {
            Self::Rust => &["cargo clippy --quiet --all-targets -- -D warnings"],
            Self::Python => &[".venv/bin/ruff check --quiet", ".venv/bin/mypy"],
            Self::Js => &["node_modules/.bin/eslint app.js", "node_modules/.bin/tsc"],
        };
        lines.iter().try_for_each(|line| run(&mut command(folder, line)))
    }
}

/// The tools' output goes to standard error, which leaves standard output to the report.
fn command(folder: &Path, line: &str) -> Command {
    let (program, args) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = if program.contains('/') {
        Command::new(folder.join(program))
    } else {
        Command::new(program)
    };
    command.args(args.split_whitespace()).current_dir(folder).stdout(std::io::stderr());
    command
}

fn run(command: &mut Command) -> Result<()> {
    let program =
        Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let status =
        command.status().with_context(|| format!("cannot run {program}; is it installed?"))?;
    ensure!(status.success(), "{program} failed");
    Ok(())
}
