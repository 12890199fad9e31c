//! Exchanges, queues and instances, on the pipeline of `plugins/automation`.

use serde_json::{Value, json};

use crate::support::*;

impl Daemon {
    async fn tell(&self, key: &str, payload: Value) {
        self.publish(&format!("automation {key} p"), payload).await;
        self.quiet().await;
    }

    async fn rule(&self, name: &str, needs_approval: bool) {
        let rule = json!({ "rule": name, "trigger": name, "action": "ops.clean", "needs_approval": needs_approval });
        self.tell("rule.created", rule).await;
    }

    async fn fire(&self, trigger: &str) {
        self.tell("event.created", json!({ "trigger": trigger, "subject": "db-1" })).await;
    }

    /// Its output, with the columns one space apart.
    async fn rows(&self, line: &str) -> Vec<String> {
        self.ok(line)
            .await
            .lines()
            .skip(1)
            .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect()
    }
}

/// What `check` says, once a start has been refused in the same words.
async fn refusal(automation: Automation) -> String {
    let daemon = automation.daemon("");
    let (checked, started) =
        (daemon.refused("check").await, daemon.refused("run --pipeline automation").await);
    assert_eq!(checked, started);
    checked
}

#[tokio::test]
async fn an_event_becomes_an_execution_and_a_notification() {
    let automation = Automation::new();
    let daemon = automation.start().await;
    daemon.rule("tidy", false).await;
    daemon.fire("tidy").await;
    assert_eq!(daemon.stage("scheduler").await.waiting_for, "no worker has the pack `ops`");

    daemon.tell("pack.registered", json!({ "pack": "ops" })).await;
    assert_eq!(daemon.state("pack/").await, [r#"pack/ops/a="a""#, r#"pack/ops/b="b""#]);
    until("a worker", async || {
        daemon.state("execution/1").await[0].contains(r#""scheduled","worker":"b""#)
    })
    .await;
    daemon.tell("execution.completed", json!({ "execution_id": 1, "outcome": "succeeded" })).await;

    daemon.rule("risky", true).await;
    for (id, approved) in [(2, true), (3, false)] {
        daemon.fire("risky").await;
        assert_has(
            &daemon.state(&format!("notice/{id}")).await[0],
            "may `risky` run ops.clean on db-1?",
        );
        daemon.tell("inquiry.responded", json!({ "inquiry_id": id, "approved": approved })).await;
    }
    assert_has(&daemon.state("execution/2").await[0], r#""scheduled","worker":"a""#);
    let notices = daemon.state("notice/").await;
    assert_eq!(
        [&notices[0], &notices[2]],
        [r#"notice/1="ops.clean on db-1: succeeded""#, r#"notice/3="ops.clean on db-1: refused""#]
    );

    daemon.tell("rule.disabled", json!({ "rule": "tidy" })).await;
    daemon.fire("tidy").await;
    assert_eq!(daemon.state("execution/").await.len(), 3);
    daemon.tell("rule.enabled", json!({ "rule": "tidy" })).await;
    daemon.fire("tidy").await;
    assert_eq!(daemon.state("execution/").await.len(), 4);
    assert!(daemon.dead_letters().await.is_empty());
}

#[tokio::test]
async fn a_stage_gets_one_copy_however_many_bindings_match() {
    let automation = Automation::new()
        .edit(r##"["#"] }"##, "['#', '*.created', 'event.#'] }\nagain = { events = ['event.*'] }")
        .edit(
            r#"[{ queue = "events" }]"#,
            "[{ queue = 'events' }, { queue = 'again' }]\nconsumes = ['event.created']",
        );
    let daemon = automation.start().await;
    daemon.fire("none").await;
    assert_eq!(daemon.state("seen/").await, ["seen/event.created=1"]);
}

#[tokio::test]
async fn each_instance_has_a_queue_of_its_own_and_all_take_a_deploy() {
    let automation = Automation::new();
    let mut daemon = automation.daemon("stages.worker.instances = ['x', 'y', 'z']");
    daemon.run().await;
    daemon.pause("worker.y").await;
    daemon.tell("pack.registered", json!({ "pack": "ops" })).await;
    assert_eq!(daemon.state("pack/").await, [r#"pack/ops/x="x""#, r#"pack/ops/z="z""#]);
    daemon.resume("worker.y").await;
    daemon.quiet().await;
    assert_eq!(daemon.state("pack/").await.len(), 3);

    // A custom section makes it another version.
    let old = std::fs::read(automation.0.path().join("worker.wasm")).unwrap();
    std::fs::write(daemon.path("new.wasm"), [old, vec![0, 1, 0]].concat()).unwrap();
    let serving = async || [daemon.serving("worker.x").await, daemon.serving("worker.z").await];
    let before = serving().await;
    daemon.ok("stage deploy worker new.wasm").await;
    let after = serving().await;
    assert!(after[0] == after[1] && after != before);
    assert_has(
        &daemon.refused("stage pause worker").await,
        "name one of: worker.x, worker.y, worker.z",
    );

    let path = automation.0.path();
    daemon.configure(&format!(
        "[pipelines.automation]\npath = {path:?}\nstages.worker.instances = ['w', 'x', 'z']"
    ));
    daemon.ok("reload").await;
    assert_eq!(daemon.serving("worker.w").await, after[0]);
    daemon.ok("stage rollback worker.x").await;
    daemon.ok("stage rollback automation/worker").await;
    assert_eq!((daemon.serving("worker.w").await, serving().await), (before[0].clone(), before));
}

#[tokio::test]
async fn an_inquiry_handler_on_the_status_queue_is_refused() {
    let automation = Automation::new().edit(
        r#"{ queue = "inquiry.responses", tag"#,
        "{ queue = 'inquiry.responses' }, { queue = 'execution.status', tag",
    );
    let said = refusal(automation).await;
    assert_has(
        &said,
        "stage `inquiry`: its queue `execution.status` gets `execution.status.changed` from `executions`, which \
         the component `automation-inquiry` cannot decode",
    );
}

#[tokio::test]
async fn a_manager_and_a_completion_listener_on_one_queue_are_refused() {
    let automation = Automation::new()
        .edit(
            r#"["execution.status.changed"] }"#,
            "['execution.status.changed', 'execution.completed'] }",
        )
        .edit(r#""execution.completed" = { executions = ["execution.completed"] }"#, "")
        .edit(r#"queue = "execution.completed""#, "queue = 'execution.status'");
    let said = refusal(automation).await;
    assert_has(
        &said,
        "stages `completion` and `execution` would compete for the queue `execution.status`",
    );
    assert_has(&said, "the component `automation-execution` cannot decode");
}

#[tokio::test]
async fn other_mistakes_come_in_one_report() {
    let automation = Automation::new()
        .edit("[exchanges.executions]\ntype = \"topic\"", "[exchanges.executions]\ntype = 'direct'")
        .edit(r#""worker.{id}.packs" = "#, "packs = ")
        .edit("worker.{id}.packs", "packs")
        .edit(r#""rule.disabled"] }"#, "'rule.disbled'] }\nidle = { evnts = ['#'] }")
        .edit("{ notifications = [] }", "{ notification = [] }");
    let said = refusal(automation).await;
    for problem in [
        "queue `enforcements`: `enforcement.#` has a wildcard, but `executions` is a direct exchange",
        "exchange `executions`: no binding matches `enforcement.created`",
        "stage `worker`: its instances would compete for the queue `packs`; put {id} in its name",
        "`rule.disbled` matches no topic of the exchange `events`; did you mean `rule.disabled`?",
        "queue `idle`: no stage reads it",
        "there is no exchange `notification`; did you mean `notifications`?",
    ] {
        assert_has(&said, problem);
    }
}

#[tokio::test]
async fn an_unbound_key_is_refused_unless_the_pipeline_says_what_to_do() {
    let unbound = |policy: &str| {
        Automation::new()
            .edit(r#""inquiry.requests" = { executions = ["inquiry.created"] }"#, "")
            .edit(r#"{ queue = "inquiry.requests", tag = "executor.inquiry.requests" },"#, "")
            .edit("[exchanges.executions]", &format!("[exchanges.executions]\n{policy}"))
    };
    assert_has(
        &refusal(unbound("")).await,
        "exchange `executions`: no binding matches `inquiry.created`",
    );
    for (policy, letters) in [("dead-letter", 1), ("discard", 0)] {
        let automation = unbound(&format!("unmatched = '{policy}'"));
        let daemon = automation.start().await;
        daemon.rule("risky", true).await;
        daemon.fire("risky").await;
        let dead = daemon.dead_letters().await;
        assert!(
            dead.len() == letters
                && dead.iter().all(|own| own["reason"] == "no binding matches its key")
        );
        assert!(daemon.messages("automation", "inquiry.created").await.is_empty());
        assert_eq!(
            daemon.rows("topic route inquiry.created").await,
            [format!("automation - - - {policy}")]
        );
    }
}

#[tokio::test]
async fn the_wiring_can_be_seen() {
    let automation = Automation::new();
    let daemon = automation.start().await;
    assert_eq!(
        daemon.ok("check").await,
        "No problems in automation, forge, merge-queue, runway.\n"
    );
    assert_eq!(
        daemon.rows("topic route pack.registered").await,
        [
            "automation events # events stage sensor",
            "automation events pack.registered worker.a.packs stage worker.a",
            "automation events pack.registered worker.b.packs stage worker.b",
        ]
    );
    assert_eq!(
        daemon.rows("topic route automation/enforcement.done").await,
        [
            "automation executions enforcement.# enforcements stage enforcement",
            "automation notifications - notifications stage notification",
            "automation events # events stage sensor",
            "That is if `enforcement.done` were a topic of those exchanges. It is none yet.",
        ]
    );
    assert_eq!(
        daemon.rows("topic route merge-queue/runway-merge").await,
        ["merge-queue - - - pipeline runway"]
    );
    let bindings = daemon.rows("topic bindings").await;
    assert_eq!(bindings.len(), 14);
    assert!(bindings.contains(
        &"automation executions topic enforcement.# enforcements enforcement.created".into()
    ));
    let consumers = daemon.rows("topic consumers").await;
    for row in [
        "automation event executor.events executor.event event.created",
        "automation rule rules.lifecycle rule rule.created rule.disabled rule.enabled",
        "merge-queue start - - start",
    ] {
        assert!(consumers.contains(&row.into()), "{row} is not in {consumers:#?}");
    }
    assert_has(&daemon.refused("topic bindings automaton").await, "did you mean `automation`?");
}
