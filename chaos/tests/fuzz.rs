//! Feeds mutated input to the parsers that are our own. None may panic, and what one accepts must
//! survive being written and read again. Set `FUZZ_ROUNDS` for a longer run.

use std::path::Path;

use merge_queue_model::uri::{ChangeUri, Location};
use merge_queue_model::{CandidateId, Settings, ids, markers};
use stagehost_contract::{Definition, Problems, Registry, json, wit};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

const PIECES: &[&str] = &[
    "",
    " ",
    "\0",
    "\n",
    "\r\n",
    "\u{feff}",
    "é",
    "😀",
    "%",
    "%2F",
    "%ff",
    "/",
    "//",
    ":",
    "@",
    "?",
    "#",
    "&",
    "=",
    ".",
    "..",
    "[",
    "]",
    "{",
    "}",
    "\"",
    "\\",
    ",",
    "-",
    "_",
    "_dlq",
    "0",
    "-1",
    "1e999",
    "18446744073709551616",
    "null",
    "9999999999y",
];

/// Runs `parse` on mutations of the samples. `cost` says how much slower it is than the quickest.
fn fuzz(samples: &[&str], cost: u64, parse: impl Fn(&str)) {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap());
    for seed in 0..rounds / cost {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut input = random.choice(samples).unwrap().to_string();
        for _ in 0..random.u8(..4) {
            let mut part_of = |text: &str| {
                let start = text.floor_char_boundary(random.usize(..=text.len()));
                let longest = [0, 1, 4, 40][random.usize(..4)];
                start..text.floor_char_boundary(start + random.usize(..=longest))
            };
            let donor = samples[seed as usize % samples.len()];
            let (replaced, spliced) = (part_of(&input), &donor[part_of(donor)]);
            input.replace_range(
                replaced,
                if random.bool() { spliced } else { random.choice(PIECES).unwrap() },
            );
        }
        let survived = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parse(&input)));
        assert!(survived.is_ok(), "seed {seed}: {input:?}");
    }
}

fn probe(manifest: &str, proto: &str) -> Definition {
    let option = include_str!("../../proto/uber/base/messagequeue/messagequeue.proto");
    let files = [("probe.proto", proto), ("uber/base/messagequeue/messagequeue.proto", option)];
    Definition {
        manifest: manifest.into(),
        files: files.map(|(path, text)| (path.into(), text.into())).into(),
    }
}

const MANIFEST: &str = include_str!("../../stages/fixtures/probe/pipeline.toml");
const PROTO: &str = include_str!("../../stages/fixtures/probe/probe.proto");

#[test]
fn change_uris_and_remotes() {
    let git = format!(
        "git://example.com:22/team/app/refs%2Fheads%2Ffix/{COMMIT}?sq-files=a,b&sq-fake=build-fail"
    );
    let github = format!("github://[::1]/org/app/pull/7/{COMMIT}");
    fuzz(
        &[
            &git,
            &github,
            "phab://host/D1/2",
            "git@host:team/app.git",
            "https://u:p@host/app/",
            "file:///srv/app.git",
        ],
        1,
        |text| {
            let _ = (
                Location::of_remote(text).prefix(),
                markers::files(text),
                markers::fake(&[text.into()]),
            );
            if let Ok(ChangeUri::Git(pinned)) = ChangeUri::parse(text) {
                let written = pinned.repository.uri(&pinned.r#ref, &pinned.commit);
                assert_eq!(ChangeUri::parse(&written), Ok(ChangeUri::Git(pinned)));
            }
        },
    );
}

#[test]
fn ids_have_one_spelling() {
    fuzz(
        &["q/17", "q/batch/18446744073709551615", &CandidateId { head: 3, serial: 40 }.to_string()],
        1,
        |text| {
            ids::request_number("q", text)
                .inspect(|&number| assert_eq!(ids::request("q", number), text));
            ids::batch_number("q", text)
                .inspect(|&number| assert_eq!(ids::batch("q", number), text));
            text.parse::<CandidateId>().into_iter().for_each(|id| assert_eq!(id.to_string(), text));
        },
    );
}

#[test]
fn queue_settings() {
    let scorer = r#"{"fake":true,"budget":4,"lanes":"file","scorer":{"type":"heuristic","buckets":[{"score":0.9}]}}"#;
    fuzz(
        &[scorer, r#"{"repository":"app","branch":"main","build":"test","max_batch":3}"#],
        1,
        |text| {
            if let Ok(settings) = serde_json::from_str::<Settings>(text) {
                let _ = (settings.problems(), settings.window(), settings.target());
            }
        },
    );
}

#[test]
fn database_urls() {
    let urls = [
        "postgres://me:secret@db:5432/app?sslmode=require",
        "mysql://me:secret@[::1]/app?ssl-ca=ca.pem",
        "sqlite:a.db",
    ];
    fuzz(&urls, 2, |text| {
        drop(stagehost_store::Location::parse(text, Path::new("")).map(|own| own.to_string()))
    });
}

#[test]
fn payloads() {
    let (_, contract) = probe(MANIFEST, PROTO).compile().unwrap();
    let numbers = r#"{"small":-3,"large":"9007199254740993","single":1.5,"raw":"AAE=","colours":["RED",7],"count":0}"#;
    let nested = r#"{"by_number":{"1":{"times":2}},"tree":{"children":[{"label":"a"}]},"facts":{"a":[1,null]},"at":"2020-01-01T00:00:00Z"}"#;
    fuzz(&[numbers, nested], 2, |text| {
        let kinds = &contract.topics()["kinds"];
        let _ = json::decode_request(kinds, text.as_bytes());
        if let Ok(written) =
            json::decode_payload(kinds, text.as_bytes()).and_then(|own| json::encode_payload(&own))
        {
            let read = json::decode_payload(kinds, written.as_bytes()).unwrap();
            let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
            assert_eq!(parse(&json::encode_payload(&read).unwrap()), parse(&written));
        }
    });
}

#[test]
fn pipelines_and_contracts() {
    let wire = |definition: Definition| {
        if let Ok(compiled) = definition.compile() {
            let _ = wit::generate("probe", &compiled.1);
            for registry in Registry::wire(&[compiled], &mut Problems::default()) {
                let _ = registry.by_key("work").map(|topic| {
                    [1, u32::MAX].map(|failed| registry.topic(topic).retry.after(failed))
                });
            }
        }
    };
    let more = "[[periodic]]\ntopic = 'tick'\npartition = 'p'\nevery = '1s'\n[retry]\nattempts = 3\n\
                [stages.guard]\nbefore = 'first'\nconsumes = ['work']\n";
    fuzz(&[MANIFEST, &format!("{MANIFEST}{more}")], 100, |text| wire(probe(text, PROTO)));
    fuzz(&[PROTO], 100, |text| wire(probe(MANIFEST, text)));
}
