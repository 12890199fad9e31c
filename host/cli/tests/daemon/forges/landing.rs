//! How pull requests land, and how they look afterwards.

use super::hub::{Hub, QUICK};
use crate::support::*;

#[tokio::test]
async fn a_landed_pull_request_shows_as_merged_under_every_strategy() {
    let hub = Hub::new();
    let daemon = hub.daemon(QUICK).await;
    for (strategy, count) in ["promote", "rebase", "squash", "merge"].into_iter().zip(1..) {
        let number = hub.open(strategy);
        if strategy != "promote" {
            hub.commit(
                "refs/heads/main",
                "main",
                &format!("before-{strategy}"),
                ("other", "meanwhile"),
            );
        }
        hub.say(number, &format!("/land {strategy}"));
        hub.merged(number).await;
        daemon.lands(&format!("q/{count}")).await;
    }
    let subjects = hub.repo.log("%s").into_iter().filter(|subject| subject != "meanwhile");
    assert_eq!(
        Vec::from_iter(subjects),
        ["promote", "rebase", "Add squash (#3)", "Add merge (#4)"]
    );
    hub.tidy().await;
    assert_eq!(
        hub.repo.git(&["for-each-ref", "--format=%(refname)", "refs/heads"]),
        "refs/heads/main"
    );
}

#[tokio::test]
async fn a_head_that_must_not_or_cannot_move_is_closed_with_a_link() {
    let hub = Hub::new();
    hub.repo.hook("update", r#"test "$1" != refs/heads/stuck"#);
    let daemon = hub.daemon(QUICK).await;
    let names = ["fork", "guarded", "develop", "stuck"];
    let numbers = names.map(|name| hub.queue(name));
    let (heads, above) =
        (numbers.map(|number| hub.head(number)), hub.open_on("develop", "above", "above"));
    for (number, head) in numbers.into_iter().zip(heads) {
        assert_has(&hub.tells(number, "It is closed, since").await, "/org/app/commit/");
        until("it to be closed", async || hub.with(number, |pull| pull.is_closed)).await;
        assert_eq!(hub.head(number), head);
    }
    assert_eq!(hub.repo.files(), ["develop", "fork", "guarded", "shared", "stuck"]);
    assert_eq!(
        (hub.with(above, |pull| pull.base.clone()), daemon.dead_letters().await),
        ("develop".into(), vec![])
    );
}

#[tokio::test]
async fn a_squash_is_worded_by_the_template_and_credits_everyone() {
    let hub = Hub::new();
    let _daemon = hub
        .daemon(&format!(
            "{QUICK}strategy = 'squash'\nforge.message = \"{{title}} [{{number}}]\\n\\n{{body}}\"\n"
        ))
        .await;
    let a = hub.open("a");
    hub.push(a, "b", ("second", "More\n\nco-authored-by: third <third@example.invalid>"));
    hub.push(a, "c", ("author", "Last\n\nCo-authored-by: second <SECOND@example.invalid>"));
    hub.world().edit(a).title = "Escape {body} and $(this)".into();
    hub.world().edit(a).body =
        "<!-- Fill this in -->Why.\r\n\r\nCo-authored-by: fourth <fourth@example.invalid>\r\n"
            .into();
    hub.say(a, "/land");
    hub.merged(a).await;
    let credits = ["second", "third", "fourth"]
        .map(|name| format!("Co-authored-by: {name} <{name}@example.invalid>"));
    let message =
        format!("author\nEscape {{body}} and $(this) [1]\n\nWhy.\n\n{}", credits.join("\n"));
    assert_eq!(hub.repo.git(&["log", "-1", "--format=%an%n%B", "main"]), message);
}

#[tokio::test]
async fn html_comments_in_code_stay_in_the_commit_message() {
    let hub = Hub::new();
    let _daemon = hub.daemon(&format!("{QUICK}strategy = 'squash'\n")).await;
    let number = hub.open("a");
    let visible = "Use `<!-- span -->` or \\<!-- escaped -->.\n\n```html\n<!-- fenced -->\n```\n\n\
                   - item\n  ~~~\n  <!-- nested -->\n  ~~~\n\nIndented:\n\n    <!-- indented -->";
    hub.world().edit(number).body = format!(
        "<!-- template\n\n```\nhidden\n```\n-->Why.\n\n{visible}\n\nOne<!-- `inline` --> line.\n\n<p>a<!-- b --></p>"
    );
    hub.say(number, "/land");
    hub.merged(number).await;
    assert_eq!(
        hub.repo.git(&["log", "-1", "--format=%b", "main"]),
        format!("Why.\n\n{visible}\n\nOne line.\n\n<p>a</p>")
    );
}

#[tokio::test]
async fn the_credits_of_a_squash_join_the_trailers_that_it_has() {
    let hub = Hub::new();
    let _daemon = hub.daemon(&format!("{QUICK}strategy = 'squash'\n")).await;
    let a = hub.open("a");
    hub.push(a, "b", ("second", "More"));
    hub.push(a, "c", ("author", "Last"));
    let body = "Why.\n\nSigned-off-by: author <author@example.invalid>";
    hub.world().edit(a).body = body.into();
    hub.say(a, "/land");
    hub.merged(a).await;
    let message = format!("Add a (#1)\n\n{body}\nCo-authored-by: second <second@example.invalid>");
    assert_eq!(hub.repo.git(&["log", "-1", "--format=%B", "main"]), message);
}

#[tokio::test]
async fn after_a_restore_another_squash_of_the_same_subject_is_not_taken_for_a_landing() {
    let hub = Hub::new();
    let daemon =
        hub.daemon(&format!("{QUICK}strategy = 'squash'\nforge.message = 'Update'\n")).await;
    let [a, b] = ["a", "b"].map(|branch| hub.open(branch));
    hub.say(a, "/land");
    hub.merged(a).await;
    daemon.pause("runway-check").await;
    hub.say(b, "/land");
    daemon.parked_at("runway-check").await;
    daemon.ok("backup saved.db").await;
    daemon.ok("restore saved.db --yes").await;
    daemon.resume("runway-check").await;
    hub.merged(b).await;
    assert_eq!(hub.repo.log("%s"), ["Update", "Update"]);
}

#[tokio::test]
async fn m14_a_stack_lands_bottom_first_and_what_stands_on_it_is_retargeted_first() {
    let hub = Hub::new();
    let daemon = hub.daemon(&format!("{QUICK}strategy = 'squash'\n")).await;
    let (a, b, c) = (hub.open("a"), hub.open_on("a", "b", "b"), hub.open_on("b", "c", "c"));
    hub.say(b, "/land");
    hub.tells(b, "#1 has to land first").await;
    hub.say(a, "/land");
    hub.merged(b).await;
    assert_eq!(hub.repo.log("%s"), ["Add a (#1)", "Add b (#2)"]);
    assert_eq!(hub.with(c, |pull| (pull.is_closed, pull.base.clone())), (false, "main".into()));

    let (d, url) = (hub.open_on("c", "d", "d"), format!("{}/org/app/pull", hub.url));
    daemon.ok(&format!("land {url}/{c} {url}/{d} --wait")).await;
    for number in [c, d] {
        hub.merged(number).await;
    }
    assert_eq!(
        hub.repo.git(&["log", "-2", "--format=%s", "--name-only", "main"]),
        "Add d (#4)\n\nd\nAdd c (#3)\n\nc"
    );
}

#[tokio::test]
async fn m15_one_that_is_merged_or_closed_by_hand_ends_so_and_the_rest_go_on() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let (daemon, numbers) = (hub.daemon(QUICK).await, ["a", "b", "c"].map(|name| hub.open(name)));
    let [a, b, c] = daemon
        .land_each(numbers.map(|number| hub.uri(number)).each_ref().map(String::as_str))
        .await;
    daemon.shows(&c, "building").await;
    hub.world().edit(2).is_closed = true;
    assert_eq!(daemon.ends_as(&b, "cancelled").await.metadata["reason"], "#2 was closed");
    hub.repo.git(&["push", ".", "a:main"]);
    assert_eq!(daemon.lands(&a).await.metadata["revision"], hub.repo.rev("main"));

    hub.passing(daemon.lands(&c)).await;
    assert_eq!(hub.repo.log("%s"), ["a", "c"]);
}

#[tokio::test]
async fn the_queue_knows_its_own_push_to_a_head_when_the_landing_has_to_be_tried_again() {
    let hub = Hub::new();
    let locked = hub.repo.beside("locked");
    std::fs::write(&locked, "").unwrap();
    hub.repo.hook("update", &format!(r#"test "$1" != refs/heads/main -o ! -e {locked:?} || {{ echo '```'; echo @everyone; exit 1; }}"#));
    let (daemon, a) = (hub.daemon(&format!("{QUICK}forge.approvals = 1\n")).await, hub.queue("a"));
    let head = hub.head(a);
    hub.review(a, "writer", "APPROVED");
    let comment = hub.tells(a, "the remote refused the push").await;
    assert!(comment.contains("````text\n") && comment.contains("@everyone\n"), "{comment}");
    until("the head to be restored", async || hub.head(a) == head).await;
    std::fs::remove_file(locked).unwrap();
    daemon.lands("q/1").await;
    hub.merged(a).await;
}

#[tokio::test]
async fn a_comment_whose_answer_is_lost_in_a_crash_is_found_and_a_deleted_one_is_made_again() {
    let hub = Hub::new();
    hub.door().swallowed = Some("/comments");
    let (mut daemon, a) =
        (hub.daemon(&format!("{QUICK}forge.approvals = 3\n")).await, hub.queue("a"));
    until("the comment", async || !hub.comment(a).is_empty()).await;
    daemon.kill();
    daemon.run().await;
    hub.review(a, "writer", "APPROVED");
    hub.tells(a, "1 of 3 approvals").await;
    hub.world().edit(a).timeline.retain(|entry| entry["event"] != "commented");
    hub.review(a, "writer-too", "APPROVED");
    hub.tells(a, "2 of 3 approvals").await;
}
