//! Retargeting the pull requests of a stack.

use serde_json::json;

use super::hub::{Hub, QUICK};
use crate::support::*;

/// Opens three approved pull requests, each on the one before, where retargeting dismisses approvals.
fn open_approved_stack(hub: &Hub) -> [usize; 3] {
    let parameters =
        json!({ "required_approving_review_count": 1, "dismiss_stale_reviews_on_push": true });
    hub.world().rules = vec![json!({ "type": "pull_request", "parameters": parameters })];
    hub.world().exempt_queue();
    let numbers =
        [("main", "a"), ("a", "b"), ("b", "c")].map(|(base, name)| hub.open_on(base, name, name));
    numbers.iter().for_each(|number| hub.review(*number, "writer", "APPROVED"));
    numbers
}

fn count_pull_request_edits(hub: &Hub) -> usize {
    let door = hub.door();
    door.counted
        .iter()
        .filter(|call| call.starts_with("PATCH") && call.ends_with("/{pull_number}"))
        .count()
}

fn get_base(hub: &Hub, number: usize) -> String {
    hub.with(number, |pull| pull.base.clone())
}

/// Makes the remote refuse every push to `main`.
fn reject_pushes_to_main(hub: &Hub) {
    hub.repo.hook("update", r#"test "$1" != refs/heads/main"#);
}

#[tokio::test]
async fn stack_in_one_request_lands_although_retargeting_dismisses_its_approvals() {
    let hub = Hub::new();
    let numbers = open_approved_stack(&hub);
    let daemon = hub.daemon(&format!("{QUICK}strategy = 'squash'\n")).await;
    let urls = numbers.map(|number| format!("{}/org/app/pull/{number}", hub.url));
    daemon.ok(&format!("land {} --wait", urls.join(" "))).await;
    for number in numbers {
        hub.merged(number).await;
    }
    assert_eq!(count_pull_request_edits(&hub), 2);
}

#[tokio::test]
async fn stack_in_separate_requests_keeps_the_approvals_that_retargeting_dismisses() {
    for deletes_branches in [true, false] {
        let hub = Hub::new();
        hub.world().settings = json!({ "delete_branch_on_merge": deletes_branches });
        let [bottom, middle, top] = open_approved_stack(&hub);
        let _daemon = hub.daemon(&format!("{QUICK}strategy = 'squash'\n")).await;
        for number in [top, middle] {
            hub.say(number, "/land");
            hub.tells(number, "has to land first").await;
        }
        hub.say(bottom, "/land");
        hub.merged(top).await;
        assert_eq!(hub.repo.log("%s"), ["Add a (#1)", "Add b (#2)", "Add c (#3)"]);
    }
}

#[tokio::test]
async fn dependent_is_untouched_if_its_parent_does_not_land() {
    let hub = Hub::new();
    hub.world().settings = json!({ "delete_branch_on_merge": false });
    let [bottom, middle, _] = open_approved_stack(&hub);
    reject_pushes_to_main(&hub);
    let daemon = hub.daemon(&format!("{QUICK}strategy = 'merge'\n")).await;
    hub.say(bottom, "/land");
    hub.tells(bottom, "the remote refused the push").await;
    daemon.cancel("q/1", "").await;
    until("the request's record to be deleted", async || daemon.state("review/").await.is_empty())
        .await;
    assert_eq!(count_pull_request_edits(&hub), 0);
    assert_eq!(hub.with(middle, |pull| pull.reviews[0]["state"].clone()), "APPROVED");
}

#[tokio::test]
async fn early_retargeting_is_undone_and_grants_no_approval_if_the_parent_does_not_land() {
    let hub = Hub::new();
    let [bottom, middle, _] = open_approved_stack(&hub);
    reject_pushes_to_main(&hub);
    let daemon = hub.daemon(&format!("{QUICK}strategy = 'merge'\n")).await;
    hub.say(bottom, "/land");
    hub.tells(bottom, "the remote refused the push").await;
    assert_eq!(get_base(&hub, middle), "main");
    daemon.cancel("q/1", "").await;
    until("the base to be restored", async || get_base(&hub, middle) == "a").await;
    // Against `main`, its diff includes the cancelled change.
    hub.world().retarget(middle, "author", "main");
    daemon.land(&hub.uri(middle)).await;
    hub.tells(middle, "0 of 1 approvals").await;
}

#[tokio::test]
async fn refused_retargeting_is_not_repeated() {
    let hub = Hub::new();
    hub.door().forbidden = vec!["/pulls/{pull_number}"];
    hub.door().forbidden_method = Some("PATCH");
    hub.world().settings = json!({ "delete_branch_on_merge": false });
    let bottom = hub.open("a");
    let dependents = ["b", "c"].map(|name| hub.open_on("a", name, name));
    let daemon = hub.daemon(&format!("{QUICK}strategy = 'merge'\n")).await;
    hub.say(dependents[0], "/land");
    hub.tells(dependents[0], "#1 has to land first").await;
    hub.say(bottom, "/land");
    hub.tells(dependents[0], "refused to retarget it (403 Resource not accessible").await;
    until("the parent's record to be deleted", async || daemon.state("review/").await.len() == 1)
        .await;
    assert_eq!(count_pull_request_edits(&hub), 2);
}

#[tokio::test]
async fn native_stack_is_never_retargeted_and_a_stale_base_is_explained() {
    let hub = Hub::new();
    let numbers = [("main", "a"), ("a", "b"), ("b", "c"), ("c", "d")]
        .map(|(base, name)| hub.open_on(base, name, name));
    numbers.iter().for_each(|number| hub.world().edit(*number).is_stacked = true);
    let daemon = hub.daemon(&format!("{QUICK}strategy = 'merge'\n")).await;
    // GitHub retargets the next member as it deletes the merged branch.
    hub.say(numbers[0], "/land");
    hub.merged(numbers[0]).await;
    hub.world().settings = json!({ "delete_branch_on_merge": false });
    daemon.lands(&daemon.land(&hub.uri(numbers[1])).await).await;
    hub.say(numbers[2], "/land");
    hub.tells(numbers[2], "unstack it and change its base to main").await;
    assert_eq!(count_pull_request_edits(&hub), 0);

    hub.world().edit(numbers[2]).is_stacked = false;
    hub.world().retarget(numbers[2], "author", "main");
    hub.merged(numbers[2]).await;
}
