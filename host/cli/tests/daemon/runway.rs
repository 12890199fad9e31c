//! Runway, addressed directly: the strategies, stacks, and what it refuses.

use serde_json::{Value, json};
use stagehost_api::admin::{ListMessagesRequest, Message, Selection};

use crate::support::*;

const UNTESTED: &str = "allow_untested_merges = true\n";

/// Results stay unread, since no batch waits for them.
async fn runway(config: &str) -> Daemon {
    let daemon = Daemon::start(config).await;
    daemon.pause("landsignal").await;
    daemon.pause("landconflictsignal").await;
    daemon
}

pub async fn with_repo(settings: &str) -> (Daemon, Repo) {
    let repo = Repo::new();
    (runway(&format!("{}{UNTESTED}{settings}", repo.tested_queue())).await, repo)
}

async fn get_newest_result(daemon: &Daemon, topic: &str) -> Option<Message> {
    let selection =
        Selection { pipeline: "merge-queue".into(), topic: topic.into(), ..Default::default() };
    let request = ListMessagesRequest {
        selection: Some(selection),
        limit: 1,
        newest_first: true,
        ..Default::default()
    };
    daemon.client.admin().list_messages(request).await.unwrap().into_inner().messages.pop()
}

async fn ask(daemon: &Daemon, topic: &str, strategy: Value, steps: &[&[&str]]) -> Value {
    let signal =
        if topic == "runway-merge" { "merge-signal" } else { "merge-conflict-check-signal" };
    let previous_offset = get_newest_result(daemon, signal).await.map_or(0, |result| result.offset);
    let step = |(n, uris)| json!({ "step_id": format!("step-{n}"), "change": { "uris": uris }, "strategy": strategy });
    let steps: Vec<_> = steps.iter().enumerate().map(step).collect();
    let id = format!("id-{previous_offset}");
    daemon
        .publish(
            &format!("runway {topic} part"),
            json!({ "id": id, "queue_name": "q", "steps": steps }),
        )
        .await;
    let message = eventually("a result", async || {
        get_newest_result(daemon, signal).await.filter(|result| result.offset > previous_offset)
    })
    .await;
    let result: Value = message.payload.parse().unwrap();
    assert_eq!(
        (&result["id"], &result["queue_name"], &*message.partition),
        (&json!(id), &json!("q"), "part")
    );
    result
}

/// Merges one step. Returns its outputs, or the reason that it failed.
pub async fn merge(daemon: &Daemon, strategy: &str, uris: &[&str]) -> Result<Vec<String>, String> {
    let result = ask(daemon, "runway-merge", json!(strategy), &[uris]).await;
    let outputs = result["steps"][0]["outputs"].as_array().into_iter().flatten();
    match result["outcome"].as_str().unwrap() {
        "SUCCEEDED" => {
            Ok(outputs.map(|output| output["id"].as_str().unwrap().to_owned()).collect())
        }
        _ => Err(result["reason"].as_str().unwrap().to_owned()),
    }
}

#[tokio::test]
async fn s31_a_result_mirrors_its_request() {
    let daemon = runway(&format!("{FAKE}{UNTESTED}")).await;
    let step = |n: u8| json!({ "step_id": format!("step-{n}"), "outputs": [{ "id": format!("{:040x}", n + 1) }] });
    let merged = ask(&daemon, "runway-merge", json!(0), &[&["a"], &["b"]]).await;
    assert_eq!(
        (&merged["outcome"], &merged["steps"]),
        (&json!("SUCCEEDED"), &json!([step(0), step(1)]))
    );
    let checked = ask(&daemon, "merge-conflict-check", json!(0), &[&["a"], &["b"]]).await;
    assert_eq!(
        (&checked["outcome"], &checked["steps"]),
        (&json!("SUCCEEDED"), &json!([{ "step_id": "step-0" }, { "step_id": "step-1" }]))
    );
}

#[tokio::test]
async fn s32_bad_requests_get_one_failure_each_and_block_nothing() {
    let mut daemon = runway(&format!("{FAKE}{UNTESTED}")).await;
    assert!(
        !merge(&daemon, "REBASE", &["a?sq-fake=merge-invalid"])
            .await
            .unwrap_err()
            .starts_with("dead-lettered: ")
    );
    assert!(
        merge(&daemon, "REBASE", &["a?sq-fake=merge-error"])
            .await
            .unwrap_err()
            .starts_with("dead-lettered: ")
    );
    assert_has(&merge(&daemon, "REBASE", &[]).await.unwrap_err(), "no change URI");
    assert_eq!(
        ask(&daemon, "runway-merge", json!(0), &[]).await["reason"],
        "the request has no steps"
    );
    assert_eq!(
        ask(&daemon, "runway-merge", json!(77), &[&["a"]]).await["reason"],
        "its strategy is unknown"
    );

    daemon.inject("runway runway-merge part", "x'ff00fe'").await;
    assert!(merge(&daemon, "REBASE", &["a"]).await.is_ok());
    assert_has(
        daemon.dead_letters().await[1]["reason"].as_str().unwrap(),
        "not valid JSON for uber.runway.messagequeue.MergeRequest",
    );
    assert_eq!(daemon.messages("merge-queue", "merge-signal").await.len(), 6);
}

#[tokio::test]
async fn a_merge_must_name_its_tested_tree_unless_the_operator_allows_otherwise() {
    let repo = Repo::new();
    let daemon = runway(&repo.tested_queue()).await;
    let a = repo.branch("a", &["a=1"]);
    assert_has(&merge(&daemon, "REBASE", &[&a]).await.unwrap_err(), "allow_untested_merges");

    let tested = json!({ "tip": repo.rev("main"), "commit": repo.rev("main"), "tree": repo.rev("main^{tree}") });
    let steps = json!([{ "step_id": "s", "change": { "uris": [a] } }]);
    daemon
        .publish(
            "runway runway-merge q",
            json!({ "id": "x", "queue_name": "q", "steps": steps, "tested": tested }),
        )
        .await;
    let result = eventually("a result", async || {
        daemon.payloads("merge-queue", "merge-signal").await.into_iter().nth(1)
    })
    .await;
    assert_eq!((&result["outcome"], repo.tips().len()), (&json!("FAILED"), 1));
}

#[tokio::test]
async fn s33_a_rebased_stack_keeps_its_commits_and_authors() {
    let (daemon, repo) = with_repo("committer_name = 'The Queue'").await;
    // Each rewrites the line that the one below it wrote.
    let a = repo.branch("a", &["shared=a1", "shared=a2"]);
    let b = repo.branch_from("a", "b", &["shared=b"]);
    let c = repo.branch_from("b", "c", &["shared=c"]);
    repo.branch("main", &["other=1"]);
    let outputs = merge(&daemon, "REBASE", &[&a, &b, &c]).await.unwrap();
    let expected = [
        "shared=a1 a The Queue",
        "shared=a2 a The Queue",
        "shared=b b The Queue",
        "shared=c c The Queue",
    ];
    assert_eq!(repo.log("%s %an %cn")[1..], expected);
    assert_eq!((&repo.log("%H")[1..], repo.tips().len()), (&outputs[..], 3));
    assert_eq!(
        repo.git(&["log", "-1", "--format=%ad", "main"]),
        repo.git(&["log", "-1", "--format=%ad", "c"])
    );
}

#[tokio::test]
async fn s34_squash_and_merge_make_a_commit_for_each_change() {
    for (strategy, expected_log, parents) in [
        ("SQUASH_REBASE", ["a shared=a1", "b shared=b"], 1),
        ("MERGE", ["a merge: step-0 (app@refs/heads/a)", "b merge: step-0 (app@refs/heads/b)"], 2),
    ] {
        let (daemon, repo) = with_repo("").await;
        let a = repo.branch("a", &["shared=a1", "shared=a2"]);
        let b = repo.branch_from("a", "b", &["shared=b", "b=1"]);
        let outputs = merge(&daemon, strategy, &[&a, &b]).await.unwrap();
        assert_eq!(repo.log("%an %s"), expected_log);
        assert_eq!(repo.log("%H"), outputs);
        assert!(repo.log("%P").iter().all(|line| line.split(' ').count() == parents));
        assert_eq!(repo.rev("main^{tree}"), repo.rev("b^{tree}"));
        assert_eq!(repo.git(&["branch", "--merged", "main", "b"]).is_empty(), parents == 1);
    }
}

#[tokio::test]
async fn s37_a_push_that_wins_the_race_survives() {
    let (daemon, repo) = with_repo("").await;
    let a = repo.branch("a", &["a=1"]);
    repo.branch("outside", &["outside=1"]);
    repo.hook(
        "pre-receive",
        "rm hooks/pre-receive; env -u GIT_QUARANTINE_PATH git update-ref refs/heads/main outside",
    );
    merge(&daemon, "REBASE", &[&a]).await.unwrap();
    assert_eq!(repo.log("%s"), ["outside=1", "a=1"]);
}

#[tokio::test]
async fn s38_what_the_branch_already_has_lands_as_nothing() {
    let strategies = ["REBASE", "SQUASH_REBASE", "MERGE"];
    let (daemon, repo) = with_repo("").await;
    for first in strategies {
        let change =
            repo.branch(first, &[&format!("shared={first}-1"), &format!("shared={first}-2")]);
        merge(&daemon, first, &[&change]).await.unwrap();
        let tip = repo.rev("main");
        for again in strategies {
            assert_eq!(
                merge(&daemon, again, &[&change]).await,
                Ok(Vec::new()),
                "{again} after {first}"
            );
            assert_eq!(repo.rev("main"), tip);
        }
    }
}

#[tokio::test]
async fn a_change_on_top_of_a_squashed_one_brings_only_its_own_commits() {
    for strategy in ["REBASE", "SQUASH_REBASE"] {
        let (daemon, repo) = with_repo("").await;
        let lower = repo.branch("lower", &["shared=l1", "shared=l2 lower=1"]);
        // It takes the line back to where it was, which a three-way merge would not notice.
        let upper = repo.branch_from("lower", "upper", &["shared=one"]);
        merge(&daemon, "SQUASH_REBASE", &[&lower]).await.unwrap();
        assert_eq!(merge(&daemon, strategy, &[&upper]).await.unwrap().len(), 1);
        assert_eq!(repo.rev("main^{tree}"), repo.rev("upper^{tree}"));
    }
}

#[tokio::test]
async fn a_change_that_was_reverted_lands_again() {
    let (daemon, repo) = with_repo("").await;
    let a = repo.branch("a", &["shared=a"]);
    merge(&daemon, "REBASE", &[&a]).await.unwrap();
    repo.branch("main", &["shared=one"]);
    assert_eq!(merge(&daemon, "REBASE", &[&a]).await.unwrap().len(), 1);
    assert_eq!(repo.git(&["show", "main:shared"]), "a");
}

#[tokio::test]
async fn a_rebase_drops_merge_commits_but_never_their_changes() {
    let (daemon, repo) = with_repo("").await;
    for (name, has_own_changes) in [("plain", false), ("edited", true)] {
        repo.branch(name, &[&format!("{name}=1")]);
        repo.branch("main", &[&format!("under-{name}=1")]);
        repo.work(&["checkout", name]);
        repo.work(&["merge", "--no-commit", "main"]);
        if has_own_changes {
            repo.commit("hidden=1")
        } else {
            drop(repo.work(&["commit", "--no-edit"]))
        }
        let uri = repo.push(name);
        if has_own_changes {
            assert_has(
                &merge(&daemon, "REBASE", &[&uri]).await.unwrap_err(),
                "merge commit with changes of its own",
            );
        }
        let strategy = if has_own_changes { "SQUASH_REBASE" } else { "REBASE" };
        assert_eq!(merge(&daemon, strategy, &[&uri]).await.unwrap().len(), 1);
        assert_eq!(repo.rev("main^{tree}"), repo.rev(&format!("{name}^{{tree}}")));
    }
}

#[tokio::test]
async fn s39_promote_only_fast_forwards() {
    let (daemon, repo) = with_repo("").await;
    let a = repo.branch("a", &["a=1"]);
    let b = repo.branch_from("a", "b", &["b=1"]);
    let diverged = repo.branch("diverged", &["d=1"]);
    assert_has(&merge(&daemon, "PROMOTE", &[&a, &b]).await.unwrap_err(), "one URI");
    assert_eq!(
        ask(&daemon, "runway-merge", json!("PROMOTE"), &[&[&a], &[&b]]).await["reason"],
        "PROMOTE must be the only step"
    );
    assert_eq!(merge(&daemon, "PROMOTE", &[&b]).await, Ok(vec![repo.rev("b")]));
    assert_eq!(merge(&daemon, "PROMOTE", &[&a]).await, Ok(vec![repo.rev("a")]));
    assert_has(&merge(&daemon, "PROMOTE", &[&diverged]).await.unwrap_err(), "diverged");
    assert_eq!(repo.tips()[1..], [repo.rev("b")]);
}

#[tokio::test]
async fn s40_missing_commits_and_unrelated_histories_are_invalid() {
    let (mut daemon, repo) = with_repo("").await;
    let missing = format!("git://localhost/app/refs%2Fheads%2Fgone/{}", "1".repeat(40));
    assert_has(
        &merge(&daemon, "REBASE", &[&missing]).await.unwrap_err(),
        "the remote has no commit",
    );
    repo.work(&["switch", "--orphan", "unrelated"]);
    repo.commit("unrelated=1");
    let unrelated = repo.push("unrelated");
    for strategy in ["REBASE", "MERGE"] {
        assert_has(
            &merge(&daemon, strategy, &[&unrelated]).await.unwrap_err(),
            "shares no history",
        );
    }
    assert!(daemon.dead_letters().await.is_empty());
    daemon
        .restart_with(&format!("{}{UNTESTED}allow_unrelated_histories = true", repo.tested_queue()))
        .await;
    merge(&daemon, "MERGE", &[&unrelated]).await.unwrap();
    assert_eq!(repo.files(), ["shared", "unrelated"]);
}

#[tokio::test]
async fn a_landed_commit_is_skipped_even_after_others_changed_its_lines() {
    let (daemon, repo) = with_repo("").await;
    let lower = repo.branch("lower", &["shared=lower"]);
    let upper = repo.branch_from("lower", "upper", &["upper=1"]);
    merge(&daemon, "REBASE", &[&lower]).await.unwrap();
    repo.branch("main", &["shared=later"]);
    merge(&daemon, "REBASE", &[&upper]).await.unwrap();
    assert_eq!(repo.log("%s"), ["shared=lower", "shared=later", "upper=1"]);
}
