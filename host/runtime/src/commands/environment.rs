//! A command's environment. It is built up from a list, so a secret gets in only by being named.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::config::CommandConfig;

/// What shells and the usual toolchains need to find themselves, their caches and the network.
const INHERITED: &str = "PATH HOME USER LOGNAME SHELL TMPDIR TZ LANG LANGUAGE \
    XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME \
    CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN RUSTC_WRAPPER SCCACHE_DIR CCACHE_DIR \
    GOROOT GOPATH GOCACHE GOMODCACHE JAVA_HOME GRADLE_USER_HOME ANDROID_HOME DOTNET_ROOT \
    NVM_DIR PNPM_HOME VOLTA_HOME PYENV_ROOT VIRTUAL_ENV CONDA_PREFIX GEM_HOME GEM_PATH RBENV_ROOT \
    ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR CC CXX PKG_CONFIG_PATH SDKROOT DEVELOPER_DIR \
    SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS \
    CARGO_HTTP_CAINFO GIT_SSL_CAINFO PIP_CERT";

const PROXIES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

/// Linux refuses to start a program with a longer `NAME=value`, counting its terminator.
const MAX_VARIABLE_BYTES: usize = 128 << 10;

/// For all of a stage's variables. It leaves half of macOS's limit to the command's own arguments.
const MAX_TOTAL_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(super) struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    /// A stage's variable that is too long is written to a file in `file_directory`, and `NAME_FILE` has
    /// that path in its place. It blocks.
    pub fn build(
        config: &CommandConfig,
        stage_variables: &[(String, String)],
        cache: &Path,
        file_directory: &Path,
    ) -> std::io::Result<Self> {
        let inherited =
            std::env::vars_os().filter(|(name, value)| is_inherited(config, name, value));
        let mut environment = Self(inherited.collect());
        environment.set("CI", "true");
        environment.set("STAGEHOST_CACHE", cache);
        let mut total_bytes = 0;
        for (name, value) in stage_variables {
            let byte_count = name.len() + value.len() + 2;
            if byte_count <= MAX_VARIABLE_BYTES && total_bytes + byte_count <= MAX_TOTAL_BYTES {
                total_bytes += byte_count;
                environment.set(name, value);
            } else {
                let path = file_directory.join(name);
                std::fs::write(&path, value)?;
                environment.set(&format!("{name}_FILE"), path);
            }
        }
        for (name, value) in &config.env {
            environment.set(name, value);
        }
        Ok(environment)
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.0.insert(name.into(), value.as_ref().to_owned());
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(OsStr::new(name));
    }

    pub fn into_variables(self) -> impl Iterator<Item = (OsString, OsString)> {
        self.0.into_iter()
    }
}

fn is_inherited(config: &CommandConfig, name: &OsStr, value: &OsStr) -> bool {
    let name = name.to_string_lossy();
    // A proxy's URL holds a password if it has an `@`.
    let is_open_proxy =
        PROXIES.contains(&&*name.to_lowercase()) && !value.to_string_lossy().contains('@');
    is_open_proxy
        || name.starts_with("LC_")
        || INHERITED.split(' ').any(|inherited| inherited == name)
        || config.pass_env.iter().any(|passed| *passed == name)
}

pub(super) fn check_stage_variables(env: &[(String, String)]) -> Result<(), String> {
    let is_allowed = |name: &str| {
        (name.starts_with("SQ_") || name.starts_with("STAGEHOST_"))
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    match env.iter().find(|(name, _)| !is_allowed(name)) {
        Some((name, _)) => {
            Err(format!("a stage may set only SQ_ and STAGEHOST_ variables, not {name:?}"))
        }
        None => Ok(()),
    }
}
