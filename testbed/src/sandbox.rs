//! The folder, the user and the credentials that any server runs with.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub const PASSWORD: &str = "open-sesame";

/// The servers do not run as root.
const NOBODY: u32 = 65_534;

/// Says which suite is skipped for want of a program. CI has to have it, if it is `needed`.
pub(crate) fn skip(suite: &str, fix: &anyhow::Error, is_needed: bool) {
    assert!(!is_needed || std::env::var_os("CI").is_none(), "{fix}");
    // Straight to the terminal, since a passing test's output is hidden.
    writeln!(std::io::stderr(), "skipped {suite}: {fix}").ok();
}

/// Hands a folder and its files to the servers' user.
pub(crate) fn give_away(folder: &Path) -> Result<()> {
    if is_root() {
        for path in
            fs::read_dir(folder)?.flatten().map(|entry| entry.path()).chain([folder.to_owned()])
        {
            chown(path, Some(NOBODY), Some(NOBODY))?;
        }
    }
    Ok(())
}

pub(crate) fn command(program: &Path, folder: &Path) -> Result<Command> {
    let (mut command, log) = (
        Command::new(program),
        File::options().create(true).append(true).open(folder.join("log"))?,
    );
    // Servers that share a folder for temporary tables delete each other's.
    command
        .current_dir(folder)
        .env("TMPDIR", folder)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    if is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    Ok(command)
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// `ca.pem`, and `cert.pem` and `key.pem` for `localhost`.
pub fn write_certificates(folder: &Path) -> Result<()> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test CA");
    let (authority, key) =
        (CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?, KeyPair::generate()?);
    let certificate =
        CertificateParams::new(["localhost".to_owned()])?.signed_by(&key, &authority)?;
    fs::write(folder.join("ca.pem"), authority.pem())?;
    fs::write(folder.join("cert.pem"), certificate.pem())?;
    fs::write(folder.join("key.pem"), key.serialize_pem())?;
    Ok(fs::set_permissions(folder.join("key.pem"), fs::Permissions::from_mode(0o600))?)
}
