use merge_queue_model::uri::{ChangeUri, Location};
use merge_queue_model::{Path, ids, markers};

const SHA: &str = "0123456789abcdef0123456789abcdef01234567";

fn parse(uri: &str) -> Result<String, String> {
    Ok(match ChangeUri::parse(&uri.replace("SHA", SHA))? {
        ChangeUri::Git(pinned) | ChangeUri::GitHub(pinned) => {
            format!("{} {} {}", pinned.repository.host, pinned.label, pinned.r#ref)
        }
        ChangeUri::Phabricator { host, revision, diff } => format!("{host} {revision} {diff}"),
    })
}

#[test]
fn well_formed_uris() {
    for (uri, parts) in [
        (
            "git://h.example:22/a/B/refs%2Fheads%2Fx%2Fy/SHA?sq-fake=z#f",
            "h.example a/B@refs/heads/x/y refs/heads/x/y",
        ),
        ("git://[::1]:9/r/refs%2Fx/SHA", "[::1] r@refs/x refs/x"),
        (
            "github://github.com/org/team/app/pull/12/SHA",
            "github.com org/team/app#12 refs/pull/12/head",
        ),
        ("phab://p.example/D12/34", "p.example 12 34"),
    ] {
        assert_eq!(parse(uri).as_deref(), Ok(parts));
    }
}

#[test]
fn other_spellings_are_refused_with_the_cause() {
    for (uri, cause) in [
        ("", "does not start with"),
        ("https://h/o/r/pull/1", "does not start with"),
        ("git:///r/refs%2Fx/SHA", "host is empty"),
        ("git://Host/r/refs%2Fx/SHA", "lower case"),
        ("git://h:x/r/refs%2Fx/SHA", "port"),
        ("git://me@h/r/refs%2Fx/SHA", "user name"),
        ("git://h/refs%2Fx/SHA", "repository is missing"),
        ("git://h/r/refs/heads/x/SHA", "one escaped segment"),
        ("git://h/r/refs%2F/SHA", "one escaped segment"),
        ("git://h/r/refs%2Fx%zz/SHA", "bad % escape"),
        ("git://h/r/refs%2Fx%3A--force/SHA", "git does not allow"),
        ("git://h/r/refs%2Fx%2F/SHA", "git does not allow"),
        ("git://h/r/refs%2Fx.lock%2Fy/SHA", "git does not allow"),
        ("git://h/r/refs%2Fx/SHAf", "40 lower-case"),
        ("github://h/r/pull/1/SHA", "organization"),
        ("github://h/o/r/pulls/1/SHA", "does not end in pull"),
        ("github://h/o/r/pull/0/SHA", "plain number"),
        ("github://h/o/r/pull/-1/SHA", "plain number"),
        ("github://h/o/r/pull/007/SHA", "plain number"),
        ("phab://h/12/34", "plain numbers"),
        ("phab://h/D+1/99999999999999999999", "plain numbers"),
        ("phab://h/D1/2/3", "two parts"),
    ] {
        let error = parse(uri).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_remote_gives_uris_that_parse_back_to_it() {
    for (remote, prefix) in [
        ("https://Code.example:8443/org/app.git/", "git://code.example/org/app/"),
        ("ssh://git@code.example:2222/org/app", "git://code.example/org/app/"),
        ("git@code.example:org/app.git", "git://code.example/org/app/"),
        ("/srv/git/my app.git", "git://localhost/my%20app.git/"),
        ("file:///srv/app/.git", "git://localhost/app/"),
    ] {
        let location = Location::of_remote(remote);
        assert_eq!(location.prefix(), prefix);
        let Ok(ChangeUri::Git(pinned)) = ChangeUri::parse(&location.uri("refs/heads/ü#%/x", SHA))
        else {
            panic!("{remote}")
        };
        assert!(pinned.repository.is_same(&location) && pinned.r#ref == "refs/heads/ü#%/x");
    }
}

#[test]
fn a_damaged_uri_never_panics() {
    let mut random = fastrand::Rng::with_seed(0);
    let (mut accepted, valid) =
        (0, format!("git://[::1]:22/a/b/refs%2Fheads%2Fx/{SHA}?sq-files=a"));
    for _ in 0..20_000 {
        let mut uri: Vec<char> = valid.chars().collect();
        for _ in 0..random.u8(1..4) {
            uri[random.usize(..valid.len())] =
                random.choice("/:%[]@?#é0D ".chars().collect::<Vec<_>>()).unwrap();
        }
        accepted += usize::from(ChangeUri::parse(&String::from_iter(uri)).is_ok());
    }
    assert!((1..10_000).contains(&accepted));
}

#[test]
fn markers_are_read_from_the_first_uri_that_has_one() {
    let uris = ["a", "b?x=1&sq-fake=build-fail&y#z", "c?sq-fake=other"].map(String::from);
    assert_eq!(markers::fake(&uris), Some("build-fail"));
    assert_eq!(markers::files("a?sq-files=./x//1.rs,y%2F2.rs&sq-fake=z"), ["x/1.rs", "y/2.rs"]);
}

#[test]
fn a_path_id_hashes_the_head_and_its_assumptions_in_order() {
    // printf 'q/batch/3\nq/batch/1=fails\nq/batch/2=succeeds' | sha256sum
    let path = Path { base: vec![2], without: vec![1], ..Path::default() };
    assert_eq!(
        ids::path("q", 3, &path),
        "5b44cc9eae6e9dd6752403f3f32678089434d9ce43710716310082358d85d58d"
    );
}
