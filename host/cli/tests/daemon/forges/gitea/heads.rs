//! What a landed pull request shows on Gitea.

use serde_json::json;

use super::Team;
use super::rules::shorten_intervals;
use crate::support::*;

#[tokio::test]
async fn landed_pull_requests_keep_their_branches_diffs_and_approvals() {
    let Some(team) = Team::start().await else { return };
    team.call("admin", "PATCH .", json!({ "has_pull_requests": true, "allow_manual_merge": true }))
        .await;
    let protection = json!({
        "rule_name": "main", "enable_push": true, "required_approvals": 1,
        "dismiss_stale_approvals": true,
    });
    team.call("admin", "POST ./branch_protections", protection).await;
    let strategies = ["rebase", "rebase", "squash", "squash", "merge", "rebase"];
    let mut heads = Vec::new();
    for (number, strategy) in (1..).zip(strategies) {
        let name = format!("change-{number}");
        team.local.branch(&name, &[&format!("{name}=1"), &format!("{name}=2")]);
        heads.push(team.open("author", "main", &name).await["head"]["sha"].clone());
        let approval = json!({ "event": "APPROVED" });
        team.call("reviewer", &format!("POST ./pulls/{number}/reviews"), approval).await;
        team.say("author", number, &format!("/land {strategy}")).await;
    }
    let mut daemon = team.init("--build true", shorten_intervals).await;
    daemon.run().await;

    for (number, head) in (1..).zip(heads) {
        let name = format!("change-{number}");
        let pull = eventually(&format!("#{number} to be merged"), async || {
            Some(team.get(&format!("/pulls/{number}")).await)
                .filter(|pull| pull["state"] == "closed")
        })
        .await;
        assert_eq!(pull["merged"], true, "#{number}");
        assert_eq!(team.get(&format!("/branches/{name}")).await["commit"]["id"], head);
        let files = team.get(&format!("/pulls/{number}/files")).await;
        let files: Vec<_> =
            files.as_array().unwrap().iter().map(|file| &file["filename"]).collect();
        // After a merge commit, Gitea may move the merge base to the head before it can be told.
        if strategies[number - 1] != "merge" {
            assert_eq!(files, [&json!(name)], "#{number}");
        }
        let review = &team.get(&format!("/pulls/{number}/reviews")).await[0];
        assert_eq!([&review["dismissed"], &review["stale"]], [false; 2], "#{number}");
    }
}
