//! Change URIs. They are compared as text, so other spellings are refused instead of normalized.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::ids::number;

const GIT_FORM: &str =
    "git://<host>/<repo>/<ref>/<sha>, with the ref escaped as in refs%2Fheads%2Ffix";
const GITHUB_FORM: &str = "github://<host>/<org>/<repo>/pull/<number>/<sha>";
const PHABRICATOR_FORM: &str = "phab://<host>/D<revision>/<diff>";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Clone, Debug, PartialEq)]
pub enum ChangeUri {
    Git(Pinned),
    GitHub(Pinned),
    Phabricator { host: String, revision: u64, diff: u64 },
}

/// A commit, and the ref that held it when the change was queued.
#[derive(Clone, Debug, PartialEq)]
pub struct Pinned {
    pub repository: Location,
    pub r#ref: String,
    pub commit: String,
    /// How a commit message names the change.
    pub label: String,
}

/// A repository as URIs name it.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    /// Without a port, since SSH and HTTPS reach one repository on different ones.
    pub host: String,
    pub repo: String,
}

impl ChangeUri {
    /// The error names the URI, what is wrong with it, and the right form.
    pub fn parse(uri: &str) -> Result<Self, String> {
        let address = uri.split(['?', '#']).next().unwrap_or_default();
        let (scheme, rest) = address.split_once("://").unwrap_or_default();
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let segments: Vec<&str> = path.split('/').collect();
        let (parsed, form) = match scheme {
            "git" => (host(authority).and_then(|host| git(host, &segments)), GIT_FORM),
            "github" => (host(authority).and_then(|host| github(host, &segments)), GITHUB_FORM),
            "phab" => {
                (host(authority).and_then(|host| phabricator(host, &segments)), PHABRICATOR_FORM)
            }
            _ => (Err("it does not start with git://, github:// or phab://"), GIT_FORM),
        };
        parsed.map_err(|why| format!("{uri:?} is not a change URI: {why}. Write it as {form}"))
    }
}

impl Pinned {
    /// The number of its pull request, if its ref is one's head.
    pub fn pull(&self) -> Option<u64> {
        number(self.r#ref.strip_prefix("refs/pull/")?.strip_suffix("/head")?)
    }
}

impl Location {
    /// Of a remote's URL or absolute path. A local one is on `localhost`, under its folder's name.
    pub fn of_remote(remote: &str) -> Self {
        let remote = remote.trim_end_matches('/').trim_end_matches("/.git");
        let (authority, path) = match remote.split_once("://") {
            Some(("file", _)) => ("", remote),
            Some((_, rest)) => rest.split_once('/').unwrap_or((rest, "")),
            None if remote.starts_with('/') => ("", remote),
            None => remote.split_once(':').unwrap_or(("", remote)),
        };
        if authority.is_empty() {
            return Self {
                host: "localhost".into(),
                repo: path.rsplit('/').next().unwrap_or_default().into(),
            };
        }
        let host = split_port(authority.rsplit('@').next().unwrap_or_default()).0.to_lowercase();
        Self { host, repo: path.trim_start_matches('/').trim_end_matches(".git").into() }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let (own, others) =
            (self.repo.trim_end_matches(".git"), other.repo.trim_end_matches(".git"));
        self.host == other.host && own.eq_ignore_ascii_case(others)
    }

    /// What every `git://` URI of this repository starts with.
    pub fn prefix(&self) -> String {
        let repo: Vec<_> = self
            .repo
            .split('/')
            .map(|part| utf8_percent_encode(part, ESCAPED).to_string())
            .collect();
        format!("git://{}/{}/", self.host, repo.join("/"))
    }

    pub fn uri(&self, r#ref: &str, commit: &str) -> String {
        format!("{}{}/{commit}", self.prefix(), utf8_percent_encode(r#ref, ESCAPED))
    }
}

/// The repository and the number in the web address of a pull request, or of one of its tabs.
pub fn pull_request(url: &str) -> Option<(Location, u64)> {
    let address = url.trim().split(['?', '#']).next().filter(|own| own.starts_with("http"))?;
    let (repository, rest) = address.rsplit_once("/pull/").or(address.rsplit_once("/pulls/"))?;
    Some((Location::of_remote(repository), number(rest.split('/').next()?)?))
}

/// The rules of `git check-ref-format`.
pub fn is_ref_name(name: &str) -> bool {
    gix_validate::reference::name_partial(name.into()).is_ok()
}

type Parsed<T> = Result<T, &'static str>;

fn git(host: String, segments: &[&str]) -> Parsed<ChangeUri> {
    let [repo @ .., name, commit] = segments else { return Err("it has too few parts") };
    let name = unescape(name)?;
    if name.strip_prefix("refs/").is_none_or(str::is_empty) {
        return Err("its ref is not one escaped segment that starts with refs%2F");
    } else if !is_ref_name(&name) {
        return Err("its ref is a name that git does not allow");
    }
    let repo = repository(repo)?;
    let label = format!("{repo}@{name}");
    Ok(ChangeUri::Git(Pinned {
        repository: Location { host, repo },
        r#ref: name,
        commit: sha(commit)?,
        label,
    }))
}

fn github(host: String, segments: &[&str]) -> Parsed<ChangeUri> {
    let [repo @ .., "pull", pull, commit] = segments else {
        return Err("it does not end in pull/<number>/<sha>");
    };
    let pull = number(pull).ok_or("its pull request number is not a plain number from 1")?;
    if repo.len() < 2 {
        return Err("it lacks the organization or the repository");
    }
    let repo = repository(repo)?;
    let (r#ref, label) = (format!("refs/pull/{pull}/head"), format!("{repo}#{pull}"));
    Ok(ChangeUri::GitHub(Pinned {
        repository: Location { host, repo },
        r#ref,
        commit: sha(commit)?,
        label,
    }))
}

fn phabricator(host: String, segments: &[&str]) -> Parsed<ChangeUri> {
    let [revision, diff] = segments else { return Err("it does not have exactly two parts") };
    let numbers = revision.strip_prefix('D').and_then(number).zip(number(diff));
    let (revision, diff) = numbers.ok_or("its revision and diff are not plain numbers from 1")?;
    Ok(ChangeUri::Phabricator { host, revision, diff })
}

fn host(authority: &str) -> Parsed<String> {
    let (host, port) = split_port(authority);
    let allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.' | '_' | '[' | ']' | ':');
    if authority.contains('@') {
        Err("it holds a user name")
    } else if host.is_empty() || !host.chars().all(allowed) {
        Err("its host is empty or not in lower case")
    } else if port
        .is_some_and(|port| port.is_empty() || !port.bytes().all(|byte| byte.is_ascii_digit()))
    {
        Err("its port is not a number")
    } else {
        Ok(host.to_owned())
    }
}

fn split_port(authority: &str) -> (&str, Option<&str>) {
    let after_ipv6 = authority.rfind(']').unwrap_or(0);
    match authority[after_ipv6..].find(':') {
        Some(colon) => {
            (&authority[..after_ipv6 + colon], Some(&authority[after_ipv6 + colon + 1..]))
        }
        None => (authority, None),
    }
}

fn repository(segments: &[&str]) -> Parsed<String> {
    let repo = unescape(&segments.join("/"))?;
    if repo.split('/').any(str::is_empty) {
        return Err("its repository is missing or has an empty part");
    }
    Ok(repo)
}

fn sha(text: &str) -> Parsed<String> {
    let is_sha =
        text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    is_sha.then(|| text.to_owned()).ok_or("it does not end in 40 lower-case hex digits")
}

fn unescape(text: &str) -> Parsed<String> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let decoded = percent_decode_str(text)
        .decode_utf8()
        .ok()
        .filter(|_| text.split('%').skip(1).all(is_escape));
    decoded.map(String::from).ok_or("it has a bad % escape")
}
