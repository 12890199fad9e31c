//! The data folder: the token, the default database, the mirrors and the build logs.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use stagehost_store::Location;

use crate::config::read_text;

const TOKEN: &str = "token";
const ADDRESS: &str = "address";

pub struct Data(PathBuf);

impl Data {
    /// Creates the folder if need be: private to this user, and ignored by any repository around it.
    pub fn open(folder: &Path) -> Result<Self> {
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let ignore = folder.join(".gitignore");
            if ignore.exists() { Ok(()) } else { fs::write(ignore, "*\n") }
        };
        create().with_context(|| {
            format!("cannot create {}; set `data` to another folder", folder.display())
        })?;
        Ok(Self(folder.to_owned()))
    }

    /// Made on first use.
    pub fn token(&self) -> Result<String> {
        self.random(TOKEN)
    }

    /// It outlasts a restart, and differs on a machine that the folder was copied to.
    pub fn host_name(&self, machine: &str) -> Result<String> {
        let own = format!("{}{}", self.random("id")?, self.0.display());
        Ok(format!("{machine:.64}-{:.8}", hex::encode(Sha256::digest(own))))
    }

    /// The mirrors, the address and the host's name are one daemon's.
    pub fn lock(&self) -> Result<File> {
        let fix = "stop that one first, or give each host a `data` folder of its own";
        lock(&self.0.join("lock"), &format!("{}; {fix}", self.0.display()))
    }

    fn random(&self, file: &str) -> Result<String> {
        let path = self.0.join(file);
        if !path.exists() {
            let mut secret = [0; 32];
            getrandom::fill(&mut secret).map_err(anyhow::Error::msg)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            writeln!(file, "{}", hex::encode(secret))?;
            file.as_file().sync_all()?;
            // If another process was quicker, its token stands.
            file.persist_noclobber(&path).ok();
        }
        let token = read_text(&path)?;
        ensure!(
            !token.trim().is_empty(),
            "{} is empty; delete it to get a new one",
            path.display()
        );
        Ok(token.trim().to_owned())
    }

    /// Where the last daemon listened, which matters when it chose its own port.
    pub fn address(&self) -> Result<String> {
        fs::read_to_string(self.0.join(ADDRESS))
            .context("the daemon has not run yet; start it with `stagehost run`")
    }

    pub fn set_address(&self, address: &str) -> Result<()> {
        let file = tempfile::NamedTempFile::new_in(&self.0)?;
        fs::write(&file, address)?;
        Ok(file.persist(self.0.join(ADDRESS)).map(drop)?)
    }

    pub fn mirrors(&self) -> PathBuf {
        self.0.join("repositories")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }
}

/// A SQLite file has one host, which takes every lease without waiting for it to expire.
pub fn lock_database(database: &Location) -> Result<Option<File>> {
    let lock_file = |file: &Path| {
        let path = file.canonicalize().unwrap_or(file.to_owned()).with_added_extension("lock");
        lock(
            &path,
            &format!(
                "{database}; stop that one first, or use MySQL or PostgreSQL for several hosts"
            ),
        )
    };
    database.file().map(lock_file).transpose()
}

fn lock(path: &Path, what_and_fix: &str) -> Result<File> {
    let file = fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| File::create(path));
    let file = file.with_context(|| format!("cannot create {}", path.display()))?;
    // Unlike with flock, a child that is being spawned as the daemon dies does not hold on to it.
    match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => bail!("another daemon is using {what_and_fix}"),
        locked => Ok(locked.map(|()| file)?),
    }
}
