//! Builds components. `host/cli/build.rs` includes this file, to build the bundled ones.

use std::io::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const TARGET: &str = "wasm32-wasip2";

/// The bundled pipelines. Each has its stages under `stages/` and its wiring under `plugins/`.
pub const PIPELINES: [&str; 3] = ["forge", "merge-queue", "runway"];

/// Builds the packages that match `pattern` under `target_dir`, and returns the folder of the files.
pub fn build(root: &Path, target_dir: &Path, pattern: &str) -> std::io::Result<PathBuf> {
    add_target()?;
    // A folder of their own, since a build script's cargo holds the lock on the usual one.
    let guests = target_dir.join("guests");
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(root).args(["build", "--locked", "--profile=guest", "--target", TARGET]);
    cargo.args(["--package", pattern, "--target-dir"]).arg(&guests);
    // These are meant for the host's own code.
    for variable in
        ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CARGO_BUILD_TARGET"]
    {
        cargo.env_remove(variable);
    }
    if !cargo.status()?.success() {
        return Err(Error::other(format!(
            "cannot build {pattern}; it needs `rustup target add {TARGET}`"
        )));
    }
    Ok(guests.join(TARGET).join("guest"))
}

/// Here rather than in xtask, so that `cargo install` needs nothing done first.
fn add_target() -> std::io::Result<()> {
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    let libdir = rustc.args(["--print", "target-libdir", "--target", TARGET]).output()?.stdout;
    if !Path::new(String::from_utf8_lossy(&libdir).trim()).exists() {
        // If this fails, so does the build, and that says what to do.
        Command::new("rustup").args(["target", "add", TARGET]).status().ok();
    }
    Ok(())
}

/// Each stage of a pipeline, with its file in the folder that [`build`] returned. Their packages are
/// named `<prefix>-<stage>`.
pub fn stages(
    root: &Path,
    (pipeline, prefix): (&str, &str),
    built: &Path,
) -> std::io::Result<Vec<(String, PathBuf)>> {
    let mut stages = Vec::new();
    for entry in root.join("stages").join(pipeline).read_dir()? {
        let stage = entry?.file_name().to_string_lossy().into_owned();
        if !stage.starts_with('.') {
            stages.push((
                stage.clone(),
                built.join(format!("{prefix}_{}.wasm", stage.replace('-', "_"))),
            ));
        }
    }
    stages.sort();
    Ok(stages)
}
