//! Makes a tarball, and on Debian a package, from a release binary.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cargo, execute};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Each source, and its place under a prefix such as `/usr`.
const FILES: [(&str, &str); 8] = [
    ("LICENSE", "share/doc/stagehost/"),
    ("README.md", "share/doc/stagehost/"),
    ("CHANGELOG.md", "share/doc/stagehost/"),
    ("docs", "share/doc/stagehost/"),
    ("proto", "share/doc/stagehost/"),
    ("packaging/alerts.yml", "share/stagehost/"),
    ("packaging/stagehost.toml", "share/stagehost/"),
    ("packaging/stagehost.service", "lib/systemd/system/"),
];

/// What the binary prints, and where that goes.
const GENERATED: [(&str, &str); 4] = [
    ("schema", "share/stagehost/stagehost.schema.json"),
    ("completions bash", "share/bash-completion/completions/stagehost"),
    ("completions zsh", "share/zsh/vendor-completions/_stagehost"),
    ("completions fish", "share/fish/vendor_completions.d/stagehost.fish"),
];

pub fn make(binary: &Path, folder: &Path) -> Result<()> {
    fs::remove_dir_all(folder).ok();
    let name = format!("stagehost-{VERSION}-{}-{}", std::env::consts::ARCH, std::env::consts::OS);
    let (prefix, tarball) = (folder.join(&name), folder.join(format!("{name}.tar.gz")));
    lay_out(binary, &prefix)?;
    let owner =
        if cfg!(target_os = "macos") { ["--uid=0", "--gid=0"] } else { ["--owner=0", "--group=0"] };
    execute(
        Command::new("tar").args(owner).arg("-czf").arg(&tarball).arg("-C").arg(folder).arg(&name),
    )?;
    println!("made {}", tarball.display());
    match printed(Command::new("dpkg").arg("--print-architecture")) {
        Ok(architecture) => package(&prefix, folder, architecture.trim()),
        Err(_) => {
            println!("there is no dpkg here, so there is no .deb");
            Ok(fs::remove_dir_all(prefix)?)
        }
    }
}

fn lay_out(binary: &Path, prefix: &Path) -> Result<()> {
    copy(binary, &prefix.join("bin"))?;
    execute(Command::new("strip").arg(prefix.join("bin/stagehost")))?;
    FILES.iter().try_for_each(|(source, place)| copy(source.as_ref(), &prefix.join(place)))?;
    for (arguments, place) in GENERATED {
        write(&prefix.join(place), &printed(Command::new(binary).args(arguments.split(' ')))?)?;
    }
    execute(Command::new(binary).arg("man").arg(prefix.join("share/man/man1")))?;

    let tree = [
        "tree",
        "--package=stagehost",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "--format={p}: {l}",
    ];
    let listed = printed(&mut cargo(&tree))?.replace(" (*)", "");
    let crates =
        std::collections::BTreeSet::from_iter(listed.lines().filter(|line| !line.contains(" (/")));
    let head = "The binary includes these crates. Each has its source and the text of its licence on crates.io.\n\n";
    write(
        &prefix.join("share/doc/stagehost/THIRD-PARTY"),
        &(head.to_owned() + &Vec::from_iter(crates).join("\n") + "\n"),
    )?;
    execute(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(prefix))
}

fn package(prefix: &Path, folder: &Path, architecture: &str) -> Result<()> {
    let (root, deb) =
        (folder.join("root"), folder.join(format!("stagehost_{VERSION}_{architecture}.deb")));
    copy("packaging/stagehost.toml".as_ref(), &root.join("etc/stagehost"))?;
    fs::rename(prefix, root.join("usr"))?;
    fs::rename(
        root.join("usr/share/doc/stagehost/LICENSE"),
        root.join("usr/share/doc/stagehost/copyright"),
    )?;
    copy("packaging/debian/.".as_ref(), &root.join("DEBIAN"))?;
    let libc = printed(Command::new("getconf").arg("GNU_LIBC_VERSION"))?.replace("glibc", "");
    let control = format!(
        "Package: stagehost\nVersion: {VERSION}\nArchitecture: {architecture}\nSection: devel\nPriority: optional\n\
         Maintainer: Stagehost <maintainers@stagehost.invalid>\n\
         Depends: libc6 (>= {}), libgcc-s1, git (>= 1:2.38), ca-certificates, passwd\n\
         Recommends: bubblewrap, git-lfs, openssh-client\n\
         Description: message pipelines of WebAssembly stages, and a speculative merge queue\n",
        libc.trim()
    );
    write(&root.join("DEBIAN/control"), &control)?;
    execute(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root))?;
    for script in ["postinst", "prerm"] {
        fs::set_permissions(root.join("DEBIAN").join(script), fs::Permissions::from_mode(0o755))?;
    }
    printed(
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "--build"])
            .arg(&root)
            .arg(&deb),
    )?;
    println!("made {}", deb.display());
    Ok(fs::remove_dir_all(root)?)
}

fn copy(source: &Path, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    execute(Command::new("cp").arg("-R").arg(source).arg(folder))
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(file))?;
    Ok(fs::write(file, text)?)
}

fn printed(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{:?} failed: {}",
        command.get_program(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
