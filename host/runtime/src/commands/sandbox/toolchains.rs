//! Finds the toolchains that a command's environment names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::credentials::file_has_credentials;
use crate::commands::environment::Environment;

/// Each names one or more files or directories to read in full.
const ROOT_VARIABLES: &str = "RUSTUP_HOME GOROOT JAVA_HOME ANDROID_HOME DOTNET_ROOT NVM_DIR PNPM_HOME \
    VOLTA_HOME PYENV_ROOT VIRTUAL_ENV CONDA_PREFIX GEM_HOME GEM_PATH RBENV_ROOT ASDF_DIR ASDF_DATA_DIR \
    MISE_DATA_DIR PKG_CONFIG_PATH SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE REQUESTS_CA_BUNDLE \
    NODE_EXTRA_CA_CERTS CARGO_HTTP_CAINFO GIT_SSL_CAINFO PIP_CERT";

const PROGRAM_VARIABLES: [&str; 2] = ["CC", "CXX"];

/// Version managers look for these in the home directory when no variable says otherwise.
const IN_HOME: [&str; 2] = [".rustup", ".tool-versions"];

/// A directory with one of these is a toolchain and nothing else: Go, a JDK, or a conda environment.
const ROOT_MARKERS: [&str; 3] = ["go.env", "lib/modules", "conda-meta"];

/// What programs in `PREFIX/bin` need of `PREFIX`, which may also be a project with secrets of its own.
const PREFIX_ENTRIES: [&str; 8] =
    ["lib", "lib64", "libexec", "include", "share", "boot", "conf/logging", "pyvenv.cfg"];

/// Bounds a chain of symbolic links and virtual environments.
const MAX_DEPTH: usize = 4;

#[derive(Default)]
pub(super) struct Toolchains {
    pub readable: BTreeSet<PathBuf>,
    /// The symbolic links that a private home directory needs: a relative path, and its target.
    pub home_links: Vec<(PathBuf, PathBuf)>,
    home: Option<PathBuf>,
}

impl Toolchains {
    /// `home` is the home directory of the daemon's user.
    pub fn find(environment: &Environment, home: Option<&Path>) -> Self {
        let mut toolchains = Self { home: home.map(Path::to_owned), ..Self::default() };
        let list_paths = |name: &str| -> Vec<PathBuf> {
            environment.get(name).into_iter().flat_map(std::env::split_paths).collect()
        };
        for root in ROOT_VARIABLES.split(' ').flat_map(list_paths) {
            toolchains.add_root(&root);
        }
        for root in list_paths("VIRTUAL_ENV") {
            toolchains.add_program_directory(&root.join("bin"), 0);
        }
        for program in PROGRAM_VARIABLES.into_iter().flat_map(list_paths) {
            toolchains.add_program(&program, 0);
        }
        for directory in list_paths("PATH") {
            toolchains.add_program_directory(&directory, 0);
        }
        if let Some(home) = home {
            for name in IN_HOME {
                toolchains.add_root(&home.join(name));
            }
        }
        let cargo_home = list_paths("CARGO_HOME").pop().or(home.map(|home| home.join(".cargo")));
        if let Some(cargo_home) = cargo_home {
            toolchains.add_cargo_settings(&cargo_home);
        }
        toolchains
    }

    /// Returns whether `path` was added now. The home directory, and any above it, is no toolchain.
    fn add_path(&mut self, path: &Path) -> bool {
        if !path.is_absolute() || path.starts_with("/usr") && !path.is_symlink() {
            return false;
        }
        let Ok(real_path) = path.canonicalize() else { return false };
        if self.contains_home(&real_path) {
            return false;
        }
        let is_new = self.readable.insert(path.to_owned());
        self.readable.insert(real_path);
        is_new
    }

    fn contains_home(&self, real_path: &Path) -> bool {
        let real_home = self.home.as_ref().and_then(|home| home.canonicalize().ok());
        real_home.unwrap_or_else(|| "/".into()).starts_with(real_path)
    }

    fn add_root(&mut self, root: &Path) {
        if !self.add_path(root) {
            return;
        }
        let in_home = self.home.as_ref().and_then(|home| root.strip_prefix(home).ok());
        if let Some(relative) = in_home.filter(|path| path.to_string_lossy().starts_with('.')) {
            self.home_links.push((relative.to_owned(), root.to_owned()));
        }
    }

    fn add_program(&mut self, program: &Path, depth: usize) {
        let Some(directory) = program.parent() else { return };
        if directory.ends_with("bin") {
            self.add_program_directory(directory, depth);
        } else if program.is_file() {
            self.add_path(program);
        }
    }

    fn add_program_directory(&mut self, directory: &Path, depth: usize) {
        let Ok(real_directory) = directory.canonicalize() else { return };
        if depth > MAX_DEPTH {
            return;
        }
        if real_directory.starts_with("/usr") {
            // Programs that are installed under /opt are linked from here.
            if depth == 0 && real_directory == Path::new("/usr/local/bin") {
                self.add_link_targets(directory, depth);
            }
            return;
        }
        if !self.add_path(directory) {
            return;
        }
        self.add_prefix(directory, depth);
        if real_directory != directory {
            self.add_prefix(&real_directory, depth);
        }
        self.add_link_targets(directory, depth);
    }

    fn add_prefix(&mut self, program_directory: &Path, depth: usize) {
        let Some(prefix) = program_directory.parent() else { return };
        if prefix.canonicalize().is_ok_and(|real_prefix| self.contains_home(&real_prefix)) {
            return;
        }
        let has_marker = || ROOT_MARKERS.iter().any(|marker| prefix.join(marker).exists());
        if program_directory.ends_with("shims") || has_marker() {
            return self.add_root(prefix);
        }
        if !program_directory.ends_with("bin") {
            return;
        }
        // ~/.local/share has every application's private data.
        let is_allowed = |entry: &&str| *entry != "share" || !prefix.ends_with(".local");
        for entry in PREFIX_ENTRIES.into_iter().filter(is_allowed) {
            self.add_root(&prefix.join(entry));
        }
        let settings = std::fs::read_to_string(prefix.join("pyvenv.cfg")).unwrap_or_default();
        if let Some(interpreter) = settings.lines().find_map(|line| line.strip_prefix("home = ")) {
            self.add_program_directory(Path::new(interpreter), depth + 1);
        }
    }

    fn add_link_targets(&mut self, directory: &Path, depth: usize) {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|file_type| file_type.is_symlink())
                && let Ok(target) = entry.path().canonicalize()
            {
                self.add_program(&target, depth + 1);
            }
        }
    }

    /// Cargo writes to its home, so a command gets its own, with the user's settings.
    fn add_cargo_settings(&mut self, cargo_home: &Path) {
        for name in ["config.toml", "config"] {
            let path = cargo_home.join(name);
            if !file_has_credentials(&path) && path.is_file() {
                self.add_path(&path);
                self.home_links.push((Path::new(".cargo").join(name), path));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn programs_on_the_path_bring_their_toolchain_and_no_other_file() {
        let scratch = tempfile::tempdir().unwrap();
        let home = scratch.path().canonicalize().unwrap();
        let readable_files = [
            "bin/tool",
            ".cargo/bin/cargo",
            ".cargo/config.toml",
            ".rustup/settings.toml",
            ".pyenv/shims/python",
            ".pyenv/versions/3/lib/os.py",
            ".local/lib/module.py",
            ".local/share/pipx/black/bin/black",
            ".local/share/pipx/black/lib/black.py",
            "project/bin/script",
        ];
        let private_files =
            ["lib/notes", ".cargo/credentials.toml", ".local/share/keyrings/login", "project/.env"];
        for file in readable_files.iter().chain(&private_files).chain(&[".local/bin/other"]) {
            fs::create_dir_all(home.join(file).parent().unwrap()).unwrap();
            fs::write(home.join(file), "").unwrap();
        }
        let target = home.join(".local/share/pipx/black/bin/black");
        std::os::unix::fs::symlink(target, home.join(".local/bin/black")).unwrap();
        let directories = ["", "bin", ".cargo/bin", ".pyenv/shims", ".local/bin", "project/bin"];
        let mut environment = Environment::default();
        environment.set("PATH", std::env::join_paths(directories.map(|d| home.join(d))).unwrap());
        environment.set("GOROOT", "/");

        let toolchains = Toolchains::find(&environment, Some(&home));

        let is_readable =
            |file: &str| toolchains.readable.iter().any(|root| home.join(file).starts_with(root));
        for file in readable_files {
            assert!(is_readable(file), "{file}");
        }
        for file in private_files {
            assert!(!is_readable(file), "{file}");
        }
    }
}
