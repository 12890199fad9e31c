//! Real changes through the whole queue, and the faults that other merge queues have shipped.

use stagehost_api::Strategy;

use crate::support::*;

async fn with_repo(settings: &str) -> (Daemon, Repo) {
    let repo = Repo::new();
    (Daemon::start(&(repo.tested_queue() + settings)).await, repo)
}

async fn with_ci(settings: &str) -> (Daemon, Repo, Ci) {
    let (repo, ci) = (Repo::new(), Ci::new());
    (Daemon::start(&[&ci.command(), &repo.queue(), settings].concat()).await, repo, ci)
}

#[tokio::test]
async fn every_strategy_lands_the_commit_that_was_built() {
    let (daemon, repo, ci) = with_ci("strategy = 'MERGE'").await;
    for (strategy, subject) in [
        (Strategy::Rebase, "REBASE=2"),
        (Strategy::SquashRebase, "SQUASH_REBASE=1"),
        (Strategy::Default, "merge: q/3 (app@refs/heads/DEFAULT)"),
        (Strategy::Promote, "PROMOTE=2"),
    ] {
        let name = strategy.as_str_name();
        let request = daemon
            .land_as(strategy, &[&repo.branch(name, &[&format!("{name}=1"), &format!("{name}=2")])])
            .await;
        let build = ci.build(name).await;
        build.end(0);
        assert_eq!(daemon.lands(&request).await.metadata["revision"], build.commit);
        assert_eq!(
            (repo.rev("main"), repo.log("%s").pop().unwrap()),
            (build.commit, subject.to_owned())
        );
    }
    assert_eq!(repo.rev("main"), repo.rev("PROMOTE"));
}

#[tokio::test]
async fn s35_a_conflict_with_the_branch_moves_no_ref() {
    let (daemon, repo) = with_repo("").await;
    let (conflicting, clean) = (repo.branch("a", &["shared=a"]), repo.branch("b", &["b=1"]));
    repo.branch("main", &["shared=main"]);
    let refs = repo.git(&["for-each-ref"]);
    assert_has(&daemon.fails(&daemon.land(&conflicting).await).await, "conflict in shared");
    assert_eq!(repo.git(&["for-each-ref"]), refs);
    daemon.lands(&daemon.land(&clean).await).await;
}

#[tokio::test]
async fn a_conflict_with_a_queued_change_counts_only_if_that_lands() {
    for first_passes in [true, false] {
        let (daemon, repo, ci) = with_ci("").await;
        let [a, b] = daemon
            .land_each([&repo.branch("a", &["shared=a"]), &repo.branch("b", &["shared=b"])])
            .await;
        ci.pass("b").await;
        daemon.shows(&b, "waiting").await;
        ci.build("a").await.end(u8::from(!first_passes));
        let (winner, loser) = if first_passes { (a, b) } else { (b, a) };
        daemon.lands(&winner).await;
        assert_eq!(daemon.fails(&loser).await.contains("conflict in shared"), first_passes);
    }
}

#[tokio::test]
async fn s36_a_head_branch_moves_before_the_target() {
    let (daemon, repo) = with_repo("update_head_branch = true").await;
    let a = repo.branch("a", &["a=1"]);
    repo.branch("main", &["other=1"]);
    // The first try at the target is refused, so the head is moved, restored, and moved again.
    repo.hook("update", r#"[ "$1" != refs/heads/main ] || ! mkdir refused 2>/dev/null"#);
    repo.hook("post-receive", "cut -d' ' -f3 >>pushed");
    daemon.lands(&daemon.land(&a).await).await;
    assert_eq!(
        std::fs::read_to_string(repo.path().join("pushed")).unwrap(),
        "refs/heads/a\n".repeat(3) + "refs/heads/main\n"
    );
    assert_eq!(repo.rev("a"), repo.rev("main"));

    assert_has(&daemon.fails(&daemon.land(&a).await).await, "stale");
    assert_eq!(repo.tips().len(), 3);
}

#[tokio::test]
async fn a_pass_is_reused_for_the_same_tree_and_a_failure_is_not() {
    let (daemon, repo, ci) = with_ci("").await;
    let [a, b] = daemon.land_each([&repo.branch("a", &["a=1"]), &repo.branch("b", &["b=1"])]).await;
    ci.pass("a+b").await;
    ci.pass("b").await;
    daemon.lands(&b).await;
    // On top of `b` it is the very tree that passed as `a+b`.
    daemon.lands(&a).await;
    assert_eq!((repo.log("%s"), ci.builds().len()), (vec!["b=1".into(), "a=1".into()], 3));

    let flaky = repo.branch("flaky", &["flaky=1"]);
    let first = daemon.land(&flaky).await;
    ci.fail("flaky").await;
    daemon.fails(&first).await;
    ci.passing(daemon.lands(&daemon.land(&flaky).await)).await;
}

#[tokio::test]
async fn a_failure_on_a_tip_that_has_moved_blames_nobody() {
    let (daemon, repo, ci) = with_ci("").await;
    let a = daemon.land(&repo.branch("a", &["a=1"])).await;
    let doomed = ci.build("a").await;
    repo.branch("main", &["fix=1"]);
    doomed.end(1);
    ci.pass("a").await;
    daemon.lands(&a).await;
}

#[tokio::test]
async fn in_lanes_a_result_survives_only_moves_outside_them() {
    let (daemon, repo, ci) = with_ci("lanes = 'directory'").await;
    repo.branch("main", &["x/old=content x/stays=1 y/1=1"]);
    repo.branch("renamed", &[]);
    repo.work(&["mv", "x/old", "y/new"]);
    repo.commit("y/2=2");
    let uris = [repo.push("renamed"), repo.branch("apart", &["z/1=1"])];
    let [renamed, apart] = daemon.land_each([&uris[0], &uris[1]]).await;
    let builds = [ci.build("renamed").await, ci.build("apart").await];
    // This is in the lane that the file was renamed out of.
    repo.branch("main", &["x/sibling=1"]);
    builds[1].end(0);
    daemon.lands(&apart).await;
    builds[0].end(0);
    assert_eq!(ci.build("renamed").await.tip, repo.rev("main"));
    ci.passing(daemon.lands(&renamed)).await;
    assert_eq!(
        (daemon.count(&apart, "building").await, daemon.count(&renamed, "building").await),
        (1, 2)
    );
    assert_eq!(repo.files(), ["shared", "x/sibling", "x/stays", "y/1", "y/2", "y/new", "z/1"]);
}

#[tokio::test]
async fn a_uri_that_is_malformed_or_elsewhere_ends_its_request_with_the_fix() {
    let (daemon, repo) = with_repo("").await;
    let good = repo.branch("a", &["a=1"]);
    for (uri, cause) in [
        ("a".to_owned(), "git://<host>/<repo>/<ref>/<sha>"),
        (good.replace("%2F", "/"), "refs%2F"),
        (good.replace("/app/", "/other/"), "start with git://localhost/app.git/"),
        (good.replace("localhost", "example.com"), "not in this queue's repository"),
        (
            format!("{}{}", &good[..good.len() - 40], repo.rev("a^{tree}")),
            "the remote has no commit",
        ),
    ] {
        assert_has(&daemon.fails(&daemon.land(&uri).await).await, cause);
    }
    // Markers are for the fakes alone.
    daemon.lands(&daemon.land(&format!("{good}?sq-fake=build-fail")).await).await;
    repo.git(&["update-ref", "refs/pull/7/head", "a"]);
    let pull = format!("github://localhost/org/app/pull/7/{}", repo.rev("a"));
    assert_has(&daemon.fails(&daemon.land(&pull).await).await, "not in this queue's repository");
}

#[tokio::test]
async fn m1_squashes_from_old_bases_hold_only_their_own_changes() {
    let (daemon, repo, ci) = with_ci("max_batch = 3").await;
    let mut requests = Vec::new();
    let uris = ["a", "b", "c"].map(|name| {
        let uri = repo.branch(name, &[&format!("{name}=1"), &format!("{name}=2")]);
        repo.branch("main", &[&format!("shared=after-{name}")]);
        uri
    });
    for uri in &uris {
        requests.push(daemon.land_as(Strategy::SquashRebase, &[uri]).await);
    }
    let build = ci.build("a+b+c").await;
    build.end(0);
    for (request, name) in requests.iter().zip(["a", "b", "c"]) {
        let revision = &daemon.lands(request).await.metadata["revision"];
        assert_eq!(repo.git(&["show", "--format=", "--name-only", revision]), name);
    }
    assert_eq!(repo.tips()[4..], [build.commit]);
    assert_eq!(repo.git(&["show", "main:shared"]), "after-c");
}

#[tokio::test]
async fn m2_a_branch_that_moves_after_it_was_queued_does_not_land() {
    for base in ["main", "a"] {
        let (daemon, repo, ci) = with_ci("max_batch = 2").await;
        let [a, b] =
            daemon.land_each([&repo.branch("a", &["a=1"]), &repo.branch("b", &["b=1"])]).await;
        let together = ci.build("a+b").await;
        repo.branch_from(base, "a", &["unreviewed=1"]);
        together.end(0);
        assert_has(&daemon.fails(&a).await, "refs/heads/a has moved");
        ci.passing(daemon.lands(&b)).await;
        assert_eq!(repo.files(), ["b", "shared"]);
    }
}

#[tokio::test]
async fn m3_a_push_during_a_build_stays_and_the_candidate_is_built_again() {
    let (daemon, repo, ci) = with_ci("").await;
    let a = daemon.land(&repo.branch("a", &["a=1"])).await;
    let first = ci.build("a").await;
    repo.branch("main", &["outside=1"]);
    first.end(0);
    let second = ci.build("a").await;
    assert_eq!(
        (second.tip.clone(), daemon.status(&a).await),
        (repo.rev("main"), "speculating".into())
    );
    second.end(0);
    daemon.lands(&a).await;
    assert_eq!(
        (repo.log("%s"), repo.rev("main")),
        (vec!["outside=1".into(), "a=1".into()], second.commit)
    );
}

#[tokio::test]
async fn a_branch_that_was_rewound_does_not_get_its_commits_back() {
    let (daemon, repo, ci) = with_ci("").await;
    let a = repo.branch("a", &["a=1"]);
    repo.branch("main", &["leaked=1"]);
    let a = daemon.land(&a).await;
    ci.build("a").await;
    repo.git(&["update-ref", "refs/heads/main", "main~"]);
    ci.passing(daemon.lands(&a)).await;
    assert_eq!(repo.files(), ["a", "shared"]);
}

#[tokio::test]
async fn m4_a_change_that_merges_but_does_not_rebase_costs_no_build() {
    let (daemon, repo) = with_repo("").await;
    let a = repo.branch("a", &["shared=detour a=1", "shared=one"]);
    repo.branch("main", &["shared=main"]);
    let rebased = daemon.land(&a).await;
    assert_has(&daemon.fails(&rebased).await, "conflict in shared");
    assert_eq!(daemon.count(&rebased, "building").await, 0);
    daemon.lands(&daemon.land_as(Strategy::SquashRebase, &[&a]).await).await;
}

#[tokio::test]
async fn m5_content_that_landed_another_way_ends_landed_with_no_commit() {
    let (daemon, repo, ci) = with_ci("").await;
    let uris = ["a", "twin", "late"].map(|name| repo.branch(name, &["same=1"]));
    let [a, twin] = daemon.land_each([&uris[0], &uris[1]]).await;
    daemon.shows(&twin, "speculating").await;
    ci.pass("a").await;
    daemon.lands(&a).await;
    daemon.lands(&twin).await;
    let late = daemon.land_as(Strategy::Merge, &[&uris[2]]).await;
    daemon.lands(&late).await;
    assert_eq!(daemon.count(&late, "building").await, 0);
    ci.passing(daemon.lands(&daemon.land(&repo.branch("next", &["next=1"])).await)).await;
    assert_eq!(repo.log("%s"), ["same=1", "next=1"]);
}

#[tokio::test]
async fn m6_a_refused_push_shows_the_remotes_words_and_loses_nothing() {
    let (daemon, repo) = with_repo("").await;
    let uris = ["a", "b", "c"].map(|name| repo.branch(name, &[&format!("{name}=1")]));
    repo.hook("pre-receive", "echo . >>tries; echo 'main is frozen until Monday'; exit 1");
    let [a, b, c] = daemon.land_each([&uris[0], &uris[1], &uris[2]]).await;
    assert_has(&daemon.held_back(&a).await, "main is frozen until Monday");
    daemon.cancel(&b, "").await;
    daemon.ends_as(&b, "cancelled").await;
    until("another try", async || {
        std::fs::read_to_string(repo.path().join("tries")).unwrap().len() > 4
    })
    .await;
    repo.hook("pre-receive", "exit 0");
    daemon.lands(&a).await;
    daemon.lands(&c).await;
    assert_eq!(repo.files(), ["a", "c", "shared"]);
}
