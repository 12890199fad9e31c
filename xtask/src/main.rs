//! The project's chores, the same here and in CI.

mod dist;
mod guests;
mod setup;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};

const USAGE: &str = "usage: cargo xtask COMMAND

  demo             land a dozen branches in a throwaway repository
  test [SUITE]     run all tests, or those whose names hold SUITE
  build            build a release binary, and put each pipeline's stages in plugins/
  dist             make a tarball and a .deb in target/dist/
  bench [NAME]...  measure a release build; --help lists the names
  chaos [STORE]... inject faults into real hosts, and check that nothing is lost; see --help
  setup            install the databases, brokers and other programs that tests run
  wit              regenerate the WIT worlds and the dashboard's types after a change to a contract";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match run(&args.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &[&str]) -> Result<()> {
    let root =
        Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask has no parent folder")?;
    std::env::set_current_dir(root)?;
    let target_dir =
        std::env::var_os("CARGO_TARGET_DIR").map_or(root.join("target"), |dir| root.join(dir));
    match args {
        ["demo"] => execute(&mut cargo(&["run", "--bin", "stagehost", "--", "demo"])),
        ["test", suite @ ..] => {
            build_fixtures(root, &target_dir)?;
            guests::build(root, &target_dir, "automation-*")?;
            // With a filter alone, cargo would not build the example that a test runs.
            execute(&mut cargo(&["test", "--no-run"]))?;
            execute(cargo(&["test", "--no-fail-fast"]).args(suite))
        }
        ["build"] => {
            execute(&mut cargo(&["build", "--release", "--bin", "stagehost"]))?;
            let bundled = guests::PIPELINES.map(|pipeline| (pipeline, "stage"));
            for (pipeline, prefix) in bundled.into_iter().chain([("automation", "automation")]) {
                let built = guests::build(root, &target_dir, &format!("{prefix}-*"))?;
                for (stage, file) in guests::stages(root, (pipeline, prefix), &built)? {
                    std::fs::copy(file, format!("plugins/{pipeline}/{stage}.wasm"))?;
                }
            }
            println!("built {}", target_dir.join("release/stagehost").display());
            Ok(())
        }
        ["dist"] => {
            execute(&mut cargo(&["build", "--release", "--bin", "stagehost"]))?;
            dist::make(&target_dir.join("release/stagehost"), &target_dir.join("dist"))
        }
        ["setup"] => setup::install(&target_dir),
        [program @ ("bench" | "chaos"), names @ ..] => {
            let fixtures = build_fixtures(root, &target_dir)?;
            execute(&mut cargo(&["build", "--release", "--bins"]))?;
            execute(
                Command::new(target_dir.join(format!("release/stagehost-{program}")))
                    .arg("--fixtures")
                    .arg(fixtures)
                    .args(names),
            )
        }
        ["wit"] => {
            // The daemon's test needs stages that are built with the new worlds.
            let update = |test| {
                execute(cargo(&["test", "--test", test, "committed_"]).env("UPDATE_EXPECT", "1"))
            };
            update("contract").and_then(|()| update("daemon"))
        }
        _ => bail!(USAGE),
    }
}

/// Builds the guests that only tests and benchmarks run.
fn build_fixtures(root: &Path, target_dir: &Path) -> Result<PathBuf> {
    Ok(guests::build(root, target_dir, "fixture-*")?)
}

fn cargo(args: &[&str]) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(&args[..1]).arg("--locked").args(&args[1..]);
    // `cargo run` set these for xtask. Build scripts that watch them would run again on every switch.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

fn execute(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}
