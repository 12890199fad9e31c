//! The pipeline of `plugins/automation`, in a folder where a test can change it.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::Daemon;

pub struct Automation(pub TempDir);

impl Automation {
    pub fn new() -> Self {
        let (folder, root) =
            (TempDir::new().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
        for file in ["pipeline.toml", "automation.proto"] {
            fs::copy(root.join("plugins/automation").join(file), folder.path().join(file)).unwrap();
        }
        for entry in root.join("stages/automation").read_dir().unwrap() {
            let stage = entry.unwrap().file_name().into_string().unwrap();
            let built =
                Path::new(env!("STAGEHOST_GUESTS")).join(format!("automation_{stage}.wasm"));
            fs::copy(built, folder.path().join(stage + ".wasm")).expect("run `cargo xtask test`");
        }
        Self(folder)
    }

    pub fn edit(self, old: &str, new: &str) -> Self {
        let file = self.0.path().join("pipeline.toml");
        let text = fs::read_to_string(&file).unwrap();
        assert!(text.contains(old), "{old}");
        fs::write(file, text.replacen(old, new, 1)).unwrap();
        self
    }

    /// A daemon that is ready to run only this pipeline.
    pub fn daemon(&self, more_config: &str) -> Daemon {
        let mut daemon = Daemon::stopped();
        daemon.configure(&format!(
            "[pipelines.automation]\npath = {:?}\n{more_config}",
            self.0.path()
        ));
        daemon.args = vec!["--pipeline", "automation"];
        daemon
    }

    pub async fn start(&self) -> Daemon {
        let mut daemon = self.daemon("");
        daemon.run().await;
        daemon
    }
}
