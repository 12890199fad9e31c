//! Finds the credential files that lie among paths which a sandbox would otherwise show.

use std::path::{Path, PathBuf};

/// Relative to the user's home directory. They matter when `read` names a directory above them.
const IN_HOME: &str = ".ssh .gnupg .aws .azure .kube .docker .netrc .git-credentials .pgpass .my.cnf \
    .pypirc .config/gh .config/gcloud .config/git/credentials .gem/credentials \
    .local/share/gem/credentials .local/share/keyrings .cargo/credentials .cargo/credentials.toml";

/// Relative to any readable directory.
const IN_TOOLCHAIN: [&str; 2] = ["credentials", "credentials.toml"];

/// Settings that builds need, such as a registry's mirror, but that can also hold a credential. Relative
/// to any readable directory, and to `/`.
const SETTINGS_FILES: &str = "etc/npmrc etc/pip.conf etc/gitconfig etc/maven/settings.xml \
    local/etc/npmrc local/etc/gitconfig conf/settings.xml pip.conf .condarc .npmrc .gitconfig";

const CREDENTIAL_KEYWORDS: [&str; 5] = ["token", "password", "secret", "_auth", "extraheader"];

pub(super) fn find_credential_files(home: Option<&Path>, readable: &[PathBuf]) -> Vec<PathBuf> {
    let mut found = Vec::new();
    if let Some(home) = home {
        found.extend(IN_HOME.split(' ').map(|name| home.join(name)));
    }
    found.extend(std::env::var_os("SSH_AUTH_SOCK").map(PathBuf::from));
    let directories = readable.iter().map(PathBuf::as_path);
    let directories = directories.filter(|path| !path.starts_with("/etc") && path.is_dir());
    for directory in directories.chain([Path::new("/")]) {
        let always = IN_TOOLCHAIN.map(|name| directory.join(name));
        found.extend(always.into_iter().filter(|path| path.is_file()));
        let settings = SETTINGS_FILES.split(' ').map(|name| directory.join(name));
        found.extend(settings.filter(|path| file_has_credentials(path)));
    }
    found
}

pub(super) fn file_has_credentials(path: &Path) -> bool {
    path.is_file()
        && std::fs::read(path).is_ok_and(|bytes| has_credentials(&String::from_utf8_lossy(&bytes)))
}

fn has_credentials(settings: &str) -> bool {
    // Stock files describe passwords in their comments.
    let mut sections = settings.split("<!--");
    let first = sections.next().unwrap_or_default();
    let rest = sections.map(|section| section.split_once("-->").map_or(section, |(_, rest)| rest));
    let lines = [first].into_iter().chain(rest).flat_map(str::lines).map(str::trim);
    lines.filter(|line| !line.starts_with(['#', ';'])).any(|line| {
        let line = line.to_lowercase();
        CREDENTIAL_KEYWORDS.iter().any(|keyword| line.contains(keyword)) || has_http_login(&line)
    })
}

fn has_http_login(line: &str) -> bool {
    let urls = ["http://", "https://"].into_iter().flat_map(|scheme| line.split(scheme).skip(1));
    urls.filter_map(|url| url.split(['/', ' ']).next()).any(|authority| authority.contains('@'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_settings_with_a_credential_are_hidden() {
        for (settings, expected) in [
            ("registry=https://mirror.example/@scope/", false),
            ("//mirror.example/:_authToken=abc", true),
            ("[global]\nindex-url = https://user:abc@mirror.example/simple", true),
            ("# token = \"abc\"\n[net]\nretry = 3", false),
            ("<settings><!-- <password>x</password>\n--></settings>", false),
            ("<!-- a --><server><password>x</password></server>", true),
            ("[url \"ssh://git@example.com/\"]", false),
        ] {
            assert_eq!(has_credentials(settings), expected, "{settings}");
        }
    }
}
