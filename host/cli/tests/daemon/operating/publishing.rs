//! `stagehost topic publish`, with files as people save them.

use std::fs;

use crate::support::*;

#[tokio::test]
async fn every_form_of_the_same_records_reads_alike() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    let forms = [
        "{\"name\":\"a\"}\n{\"name\":\"b\"}\n",
        "\u{feff}\r\n{\"name\":\"a\"}  \r\n\r\n\t{\"name\":\"b\"}",
        "[\n  {\n    \"name\": \"a\"\n  },\n  {\n    \"name\": \"b\"\n  }\n]\n",
        "{\n  \"name\": \"a\"\n}\n{\n  \"name\": \"b\"\n}\n",
    ];
    for (place, form) in forms.into_iter().enumerate() {
        fs::write(daemon.path("tasks"), form).unwrap();
        daemon.scope = format!("s{place}");
        let mut piped = command(&daemon.path(""));
        piped.args(["topic", "publish", "probe/work", "--id", "run", "--scope", &daemon.scope]);
        assert_eq!(
            piped.stdin(fs::File::open(daemon.path("tasks")).unwrap()).output().unwrap().stdout,
            b"published 2 messages\n"
        );
        // The ids make a second run harmless.
        daemon.ok(&format!("topic publish probe/work tasks --id run --scope s{place}")).await;
        daemon.quiet().await;
        assert_eq!(daemon.handled("first", 2).await, ["a", "b"]);
    }
}

#[tokio::test]
async fn a_bad_record_is_named_by_line_and_field_and_nothing_is_published() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    let long = "{\"name\":\"a\"}\n".repeat(2500) + "{\"nmae\":\"b\"}\n";
    for (text, expected) in [
        (&b"{}\n\n{\"hold\":{\"times\":\"often\"}}\n"[..], "tasks, line 3: field `hold.times`: "),
        (
            b"[{},\r\n {\"name\": \"a\",\r\n  \"misbehave\": \"POLITELY\"}]",
            "tasks, line 3: field `misbehave`: ",
        ),
        (long.as_bytes(), "tasks, line 2501: unrecognized field name 'nmae'"),
        (b"{}\n{\"name\": }\n", "expected value at line 2"),
        (b"{}\n7\n", "tasks, line 2: invalid type"),
        (b"\xff\xfe{\0}\0", "tasks is not UTF-8 text"),
        (b"\n", "tasks: it has no records"),
    ] {
        fs::write(daemon.path("tasks"), text).unwrap();
        assert_has(&daemon.refused("topic publish probe/work tasks").await, expected);
    }
    assert!(daemon.messages("probe", "work").await.is_empty());
}
