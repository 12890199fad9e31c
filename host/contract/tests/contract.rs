//! The bundled contract, payloads as JSON, wiring mistakes, and the generated worlds.

use std::collections::BTreeMap;
use std::path::Path;

use expect_test::{Expect, expect, expect_file};
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value};
use serde_json::json;
use stagehost_contract::{Contract, ExchangeType, Manifest, Problems, Registry, json, wit};

const OPTION: &str = "uber/base/messagequeue/messagequeue.proto";

fn files(folder: &str) -> BTreeMap<String, String> {
    let root = Path::new("../..").join(folder);
    let paths = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let protos =
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "proto"));
    let name = |path: &Path| path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
    protos.map(|path| (name(&path), std::fs::read_to_string(path).unwrap())).collect()
}

fn submitqueue() -> Contract {
    Contract::compile(
        files("proto"),
        &["uber/".into(), "stagehost/forge/".into(), "stagehost/queue/".into()],
    )
    .unwrap()
}

fn with_option(mut own: BTreeMap<String, String>) -> Result<Contract, Problems> {
    own.insert(OPTION.into(), files("proto").remove(OPTION).unwrap());
    Contract::compile(own, &[])
}

/// `KEY(x)` in the source binds the topic `x`.
fn inline(source: &str) -> Result<Contract, Problems> {
    let source = source
        .replace("KEY(", "option (uber.base.messagequeue.topic_keys) = \"")
        .replace(");", "\";");
    with_option(
        [(
            "t.proto".into(),
            format!("syntax = \"proto3\"; package t; import \"{OPTION}\";\n{source}"),
        )]
        .into(),
    )
}

#[test]
fn committed_worlds_are_current() {
    let fixture = |name: &str| with_option(files(&format!("stages/fixtures/{name}"))).unwrap();
    for (name, contract) in [
        ("submitqueue", submitqueue()),
        ("automation", with_option(files("plugins/automation")).unwrap()),
        ("chain", fixture("chain")),
        ("probe", fixture("probe")),
    ] {
        // If this fails, run `cargo xtask wit`.
        let committed = expect_file![format!("../../../wit/contracts/{name}.wit")];
        committed.assert_eq(&wit::generate(name, &contract).unwrap());
    }
}

#[test]
fn each_key_has_exactly_its_message() {
    let topics = submitqueue();
    let bound =
        topics.topics().iter().map(|(key, message)| format!("{key} {}\n", message.full_name()));
    expect![[r#"
        batch uber.submitqueue.messagequeue.Batch
        build uber.submitqueue.messagequeue.Build
        buildsignal uber.submitqueue.messagequeue.BuildSignal
        cancel uber.submitqueue.messagequeue.Cancel
        clearance stagehost.forge.v1.Clearance
        clearance-signal stagehost.forge.v1.Clearance
        compose-signal uber.runway.messagequeue.ComposeResult
        conclude uber.submitqueue.messagequeue.Conclude
        dependency-analysis uber.submitqueue.messagequeue.DependencyAnalysis
        expiry stagehost.queue.v1.Expiry
        hook uber.base.hook.HookEvent
        log uber.submitqueue.messagequeue.Log
        merge-conflict-check uber.runway.messagequeue.MergeRequest
        merge-conflict-check-signal uber.runway.messagequeue.MergeResult
        merge-signal uber.runway.messagequeue.MergeResult
        order stagehost.forge.v1.Order
        progress stagehost.forge.v1.Progress
        pull-nudge stagehost.forge.v1.Nudge
        report-nudge stagehost.forge.v1.Nudge
        review stagehost.forge.v1.Review
        review-nudge stagehost.forge.v1.Nudge
        run-nudge stagehost.forge.v1.Nudge
        run-request stagehost.forge.v1.RunRequest
        run-result stagehost.forge.v1.RunResult
        runway-compose uber.runway.messagequeue.ComposeRequest
        runway-merge uber.runway.messagequeue.MergeRequest
        speculate uber.submitqueue.messagequeue.Speculate
        start uber.submitqueue.messagequeue.Start
        submitqueue-land uber.submitqueue.messagequeue.Merge
        sweep stagehost.forge.v1.Nudge
        validate uber.submitqueue.messagequeue.Validate
        webhook stagehost.forge.v1.Webhook
    "#]]
    .assert_eq(&bound.collect::<String>());
}

#[test]
fn field_numbers_stay_as_clients_know_them() {
    let contract = submitqueue();
    let mut lines: Vec<String> = (contract.pool().all_messages())
        .filter(|message| message.full_name().starts_with("uber.") && !message.is_map_entry())
        .map(|message| {
            let field = |f: FieldDescriptor| {
                format!(
                    " {}:{}:{:?}{}",
                    f.number(),
                    f.name(),
                    f.kind(),
                    if f.is_list() { "[]" } else { "" }
                )
            };
            format!("{}{}\n", message.full_name(), message.fields().map(field).collect::<String>())
        })
        .collect();
    lines.sort();
    expect_file!["wire.txt"].assert_eq(&lines.concat());
}

fn random_message(descriptor: &MessageDescriptor, random: &mut fastrand::Rng) -> DynamicMessage {
    if descriptor.full_name() == "google.protobuf.Struct" {
        let facts =
            json!({ "text": "a", "list": [1.5, null, true], "nested": { "n": random.u8(..) } });
        return json::decode_payload(descriptor, facts.to_string().as_bytes()).unwrap();
    }
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        let count = random.usize(1..4);
        let value = match field.kind() {
            _ if random.u8(..5) == 0 => continue,
            Kind::Message(_) if field.is_map() => Value::Map(
                (0..count)
                    .map(|n| (MapKey::String(n.to_string()), random_value(&Kind::String, random)))
                    .collect(),
            ),
            kind if field.is_list() => {
                Value::List((0..count).map(|_| random_value(&kind, random)).collect())
            }
            kind => random_value(&kind, random),
        };
        message.set_field(&field, value);
    }
    message
}

fn random_value(kind: &Kind, random: &mut fastrand::Rng) -> Value {
    match kind {
        Kind::String => {
            Value::String((0..random.u8(1..9)).map(|_| random.char('\0'..'\u{400}')).collect())
        }
        Kind::Bool => Value::Bool(true),
        Kind::Uint64 => Value::U64(random.u64(1..)),
        Kind::Int32 => Value::I32(random.i32(1..)),
        Kind::Int64 => Value::I64(random.i64(1..)),
        Kind::Enum(values) => Value::EnumNumber(random.i32(1..values.values().len() as i32)),
        Kind::Message(inner) => Value::Message(random_message(inner, random)),
        other => panic!("no payload has a {other:?}"),
    }
}

#[test]
fn every_payload_round_trips() {
    for (key, descriptor) in submitqueue().topics() {
        for seed in 0..50 {
            let message = random_message(descriptor, &mut fastrand::Rng::with_seed(seed));
            let text = json::encode_payload(&message).unwrap();
            assert_eq!(
                json::decode_payload(descriptor, text.as_bytes()).unwrap(),
                message,
                "{key}: {text}"
            );
        }
    }
}

#[test]
fn payloads_are_read_leniently_and_written_one_way() {
    let contract = submitqueue();
    let read =
        |key: &str, text: &str| json::decode_payload(&contract.topics()[key], text.as_bytes());
    for (key, given, written) in [
        (
            "log",
            r#"{"requestId":"q/1","timestamp_ms":17,"request_version":"2"}"#,
            json!({"request_id":"q/1","timestamp_ms":"17","request_version":2}),
        ),
        ("log", r#"{"status":"","timestamp_ms":"0","metadata":null,"later":{"a":[1]}}"#, json!({})),
        (
            "start",
            r#"{"land_strategy":2,"change":{"uris":["a"]}}"#,
            json!({"land_strategy":"SQUASH_REBASE","change":{"uris":["a"]}}),
        ),
        ("start", r#"{"land_strategy":"SOMETHING_NEW","change":null}"#, json!({})),
        ("hook", r#"{"payload":{"id":"x","id":"y"}}"#, json!({"payload":{"id":"y"}})),
    ] {
        let text = json::encode_payload(&read(key, given).unwrap()).unwrap();
        assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap(), written, "{given}");
    }
    for (key, given, cause) in [
        ("start", r#"{"id":"#, "EOF"),
        ("start", r#"{"id":7}"#, "invalid type"),
        ("start", r#"{} {}"#, "trailing"),
        ("start", r#"{"id":"a","id":"b"}"#, "`id` is given twice"),
        ("log", r#"{"request_id":"a","requestId":"b"}"#, "`request_id` is given twice"),
        (
            "runway-merge",
            r#"{"steps":[{"change":{"uris":[],"uris":[]}}]}"#,
            "`uris` is given twice",
        ),
        ("hook", &format!(r#"{{"payload":{{"a":{}"#, "[".repeat(100_000)), "recursion limit"),
    ] {
        let error = read(key, given).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_key_bound_twice_is_refused() {
    let problems = inline("message A { KEY(one); } message B { KEY(one); KEY(Two); KEY(x_dlq); }")
        .unwrap_err();
    expect![[r#"
        3 problems:
        - topic key `one` is bound to both t.A and t.B; keep one
        - t.B: topic "Two" must have 1 to 251 of a-z, 0-9, `_`, `-` and `.`
        - t.B: topic `x_dlq` ends in `_dlq`, which is kept for dead letters"#]]
    .assert_eq(&problems.to_string());
    assert!(
        inline("message A { strin x = 1; }").unwrap_err().to_string().starts_with("t.proto:2:")
    );
}

#[test]
fn names_that_collide_in_wit_are_refused() {
    let contract =
        inline("message A { KEY(a.b); KEY(a-b); E e = 1; } enum E { UNRECOGNIZED = 0; }");
    expect![[r#"
        2 problems:
        - t.E: `the case for undefined numbers` and `UNRECOGNIZED` are both `unrecognized` in WIT; rename one
        - payload: `a-b` and `a.b` are both `a-b` in WIT; rename one"#]].assert_eq(&wit::generate("t", &contract.unwrap()).unwrap_err().to_string());
}

fn wire(manifests: &[&str], expected: Expect) -> Vec<Registry> {
    let contract = inline("message A { KEY(placed); KEY(paid); }").unwrap();
    let manifest =
        |text| toml::from_str::<Manifest>(&format!("contract = {{ root = '.' }}\n{text}")).unwrap();
    let mut problems = Problems::default();
    let pipelines: Vec<_> =
        manifests.iter().map(|text| (manifest(text), contract.clone())).collect();
    let registries = Registry::wire(&pipelines, &mut problems);
    expected
        .assert_eq(&problems.or(()).err().map(|problems| problems.to_string()).unwrap_or_default());
    registries
}

#[test]
fn wiring_mistakes_come_in_one_report() {
    let shop = "name = 'shop'
        topics = { plaecd = {}, paid = { name = 'placed' } }
        stages.till = { consumes = ['payed'], publishes = ['paid_dlq'] }
        stages.Idle = {}
        stages.clerk = { consumes = ['placed'] }
        stages.api = { service = { name = 't.Api', scope = 'shop' } }
        periodic = [{ topic = 'placed', partition = 'p', every = '1s', payload = { size = 1 } }]";
    let books = "name = 'books'
        topics = { paid = { from = 'shop' }, placed = { from = 'shpo' } }
        stages.ledger = { consumes = ['paid'] }";
    wire(
        &[shop, books],
        expect![[r#"
            10 problems:
            - pipeline `shop`: topics `paid` and `placed` are both named `placed`
            - pipeline `shop`: [topics]: the contract has no topic `plaecd`; did you mean `placed`?
            - pipeline `shop`: stage `Idle`: the name "Idle" must have 1 to 64 of a-z, 0-9, `_` and `-`
            - pipeline `shop`: stage `Idle`: it would never run; give it `consumes`, `consumers` or a `service`
            - pipeline `shop`: stage `api`: the contract has no service `t.Api`; there are none
            - pipeline `shop`: stage `till`: the contract has no topic `payed`; did you mean `paid`?
            - pipeline `shop`: stage `till`: cannot publish to `paid_dlq`; reject a message instead
            - pipeline `shop`: [[periodic]] `placed`: not valid JSON for t.A: unrecognized field name 'size' at line 1 column 7
            - pipeline `books`: topic `paid`: it is private to `shop`; set `export = true` on it there
            - pipeline `books`: topic `placed`: there is no other pipeline `shpo`; did you mean `shop`?"#]],
    );
}

#[test]
fn no_stage_may_be_taken_for_the_routing() {
    wire(
        &["name = 'shop'\nstages.routing = { consumes = ['paid'] }"],
        expect![
            "pipeline `shop`: stage `routing`: dead letters use the name `routing`; give the stage another"
        ],
    );
}

#[test]
fn the_registry_gives_each_key_its_name_settings_and_readers() {
    let shop = "name = 'shop'
        topics.paid = { name = 'shop-paid', export = true, wakeups = true, retry = { attempts = 9, longest = '5s' } }
        stages.till = { consumes = ['paid', 'placed_dlq'] }";
    let books =
        "name = 'books'\ntopics.paid = { from = 'shop' }\nstages.ledger = { consumes = ['paid'] }";
    let shop = &wire(&[shop, books], expect![""])[0];
    let topic = |key| shop.topic(shop.by_key(key).unwrap());
    let waits = |key| {
        (1..)
            .map_while(|failed| topic(key).retry.after(failed))
            .map(|wait| wait.as_secs())
            .collect::<Vec<_>>()
    };
    assert_eq!((&*topic("paid").name, &*topic("paid_dlq").name), ("shop-paid", "shop-paid_dlq"));
    assert_eq!((topic("paid").wakeups, topic("placed").wakeups), (true, false));
    assert_eq!((waits("placed"), waits("paid")), (vec![1, 2], vec![1, 2, 4, 5, 5, 5, 5, 5]));
    assert_eq!(waits("placed_dlq").len(), 999);
    assert_eq!(topic("paid").importers, [("books".into(), "paid".into())]);
    assert_eq!(
        (&topic("placed").subscribers, &topic("placed_dlq").subscribers),
        (&vec![], &vec![0])
    );
}

#[test]
fn a_pattern_full_of_wildcards_does_not_blow_up() {
    let (pattern, key) = (["#.a"; 60].join("."), ["a"; 120].join("."));
    assert!(ExchangeType::Topic.matches(&pattern, &key));
    assert!(!ExchangeType::Topic.matches(&format!("{pattern}.b"), &key));
}
