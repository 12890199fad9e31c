//! Builds the bundled pipelines' components, and lists them for `src/pipelines.rs` to include.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

#[path = "../../xtask/src/guests.rs"]
mod guests;

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["stages", "wit", "proto", "examples", "Cargo.lock", "Cargo.toml"] {
        println!("cargo::rerun-if-changed=../../{input}");
    }
    let root = Path::new("../..").canonicalize()?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    // OUT_DIR is <target>/<profile>/build/<package>/out. Every profile shares the components.
    let built = guests::build(&root, out.ancestors().nth(4).unwrap_or(&out), "stage-*")?;

    let mut list = String::from("&[\n");
    for pipeline in guests::PIPELINES {
        let manifest = root.join("plugins").join(pipeline).join("pipeline.toml");
        writeln!(
            list,
            "Bundled {{ name: {pipeline:?}, manifest: include_str!({manifest:?}), components: &["
        )?;
        for (stage, file) in guests::stages(&root, (pipeline, "stage"), &built)? {
            // A copy, since another profile's build may change the file before it is included.
            let (bytes, file) = (std::fs::read(file)?, out.join(format!("{stage}.wasm")));
            std::fs::write(&file, &bytes)?;
            let digest = hex::encode(Sha256::digest(bytes));
            writeln!(list, "({stage:?}, include_bytes!({file:?}), {digest:?}),")?;
        }
        list += "] },\n";
    }
    println!("cargo::rustc-env=STAGEHOST_GUESTS={}", built.display());
    println!("cargo::rustc-env=STAGEHOST_GUEST_TARGET={}", guests::TARGET);
    Ok(std::fs::write(out.join("bundled.rs"), list + "]")?)
}
