//! Promises 6 and 7 hold whatever the scheduler does.

use crate::support::*;

#[tokio::test]
async fn a_random_hostile_scheduler_lands_nothing_untested_and_blames_nobody_innocent() {
    for (seed, settings) in [(1, ""), (2, "max_batch = 3"), (3, "max_batch = 3\nlanes = 'file'")] {
        let repo = Repo::new();
        let passed = repo.beside("passed");
        let run = format!(
            "test ! -e bad && test ! -e worse && git rev-parse HEAD^{{tree}} >>{}",
            passed.display()
        );
        let queue = repo.queue().replace("queues.q", &format!("queues.random{seed}"));
        let mut daemon = Daemon::start(&format!(
            "[commands.test]\nrun = '{run}'\nsandbox = false\n{queue}{settings}"
        ))
        .await;
        daemon.scope = format!("random{seed}");
        daemon.ok(&format!("stage deploy speculate {}", fixture("saboteur").display())).await;

        let names = ["a", "bad", "b", "c", "worse", "d"];
        let uris = names.map(|name| repo.branch(name, &[&format!("{name}=1")]));
        let requests = daemon.land_each(uris.each_ref().map(String::as_str)).await;
        for (name, request) in names.iter().zip(&requests) {
            daemon.ends_as(request, if name.len() > 1 { "error" } else { "landed" }).await;
        }
        assert_eq!(repo.files(), ["a", "b", "c", "d", "shared"], "seed {seed}");
        // With lanes the operator has allowed trees that no build saw whole.
        for tip in repo.tips().iter().skip(1).filter(|_| !settings.contains("lanes")) {
            assert_has(
                &std::fs::read_to_string(&passed).unwrap(),
                &repo.rev(&format!("{tip}^{{tree}}")),
            );
        }
    }
}
