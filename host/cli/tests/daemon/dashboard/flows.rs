//! What an operator clicks through.

use anyhow::Result;
use serde_json::json;
use stagehost_testbed::{Key, Kind};

use super::{confirm, open, photograph};
use crate::support::*;

#[tokio::test]
async fn a_queue_from_its_candidates_to_a_failed_requests_log_and_its_retry() -> Result<()> {
    let repo = Repo::new();
    // A build lasts for as long as it holds the file `slow`, and the test has not made `go`.
    let run = format!(
        "echo running 12 tests; ! grep -H broken *.txt || exit 1; while [ -e slow -a ! -e {:?} ]; do sleep 0.1; done",
        repo.beside("go")
    );
    let config = format!(
        "[commands.test]\nrun = '{run}'\nsandbox = false\n{}budget = 6\n",
        repo.queue().replace("queues.q", "queues.main")
    );
    let mut daemon = Daemon::start(&config).await;
    daemon.scope = "main".to_owned();
    let Some(browser) = open(&daemon, &daemon.token()).await? else { return Ok(()) };
    browser.sees("main", "No stage is failing").await?;
    browser.click("nav", "main").await?;
    browser.sees("main", "The queue is empty").await?;

    for (name, edit) in [
        ("fix-rounding", "a.txt=1"),
        ("new-tax-table", "b.txt=broken"),
        ("update-readme", "c.txt=1"),
        ("trim-logging", "d.txt=1"),
    ] {
        daemon.ended(&daemon.land(&repo.branch(name, &[edit])).await).await;
    }
    for (name, edit) in [
        ("faster-search", "slow=1"),
        ("dark-mode", "e.txt=1"),
        ("retry-uploads", "f.txt=1"),
        ("drop-old-api", "g.txt=1"),
    ] {
        daemon.land(&repo.branch(name, &[edit])).await;
    }
    // The page follows by itself.
    browser.sees(".figures", "3 of 4").await?;
    browser.sees(".tree", "drop-old-api").await?;
    browser.sees(".tree", "passed").await?;
    browser.sees(".figures", " of 6").await?;
    let order = browser.texts("[data-key=Requests] td:nth-child(2)").await?;
    assert_eq!(order, ["faster-search", "dark-mode", "retry-uploads", "drop-old-api"]);
    photograph(&browser, "queue").await?;

    browser.click("table", "main/5").await?;
    browser.sees(".notice", "It waits for its build").await?;
    browser.sees(".log", "running 12 tests").await?;
    browser.click("main", "main").await?;
    browser.click("table", "main/8").await?;
    confirm(&browser, "Cancel request", "Cancelling main/8").await?;
    browser.sees(".notice", "It was cancelled").await?;

    browser.click("nav", "main").await?;
    browser.click("table", "main/2").await?;
    browser.sees(".notice", "failed with exit code 1").await?;
    browser.sees(".log", "b.txt:broken").await?;
    browser.sees(".timeline", "validated").await?;
    photograph(&browser, "request").await?;
    confirm(&browser, "Retry", "Queued as main/9").await?;
    browser.sees("h1", "main/9").await?;

    browser.click("nav", "main").await?;
    confirm(&browser, "Pause", "main is paused").await?;
    browser.sees(".notice", "The queue is paused").await?;
    confirm(&browser, "Resume", "main is open").await?;
    std::fs::write(repo.beside("go"), "")?;
    browser.sees("main", "The queue is empty").await?;

    browser.click("nav", "merge-queue").await?;
    browser.sees(".graph", "speculate").await?;
    let stages = daemon.stages().await.into_iter().filter(|own| own.pipeline == "merge-queue");
    assert_eq!(browser.texts(".graph a.box").await?.len(), stages.count());
    let usual = [
        "gateway",
        "start",
        "validate",
        "landconflictsignal",
        "batch",
        "dependency-analysis",
        "speculate",
        "build",
    ];
    let mut drawn = browser.texts(".graph .name").await?;
    drawn.retain(|name| usual.contains(&&**name));
    assert_eq!(drawn, usual);
    photograph(&browser, "pipeline").await
}

#[tokio::test]
async fn from_a_broken_stage_to_its_backtrace_a_rollback_and_a_requeue() -> Result<()> {
    let probe = Probe::new().with("[retry]\nattempts = 1");
    let daemon = probe.start().await;
    daemon.deploy("trap", "--probation 0").await;
    for name in ["a", "b", "c", "d", "e"] {
        daemon.publish("probe work p", json!({ "name": name })).await;
    }
    let Some(browser) = open(&daemon, &daemon.token()).await? else { return Ok(()) };
    browser.sees("[data-key='Needs attention']", "5 dead letters").await?;
    photograph(&browser, "overview").await?;
    browser.click("nav", "probe").await?;
    browser.sees(".box.bad", "5 dead").await?;
    browser.click("*[local-name()='svg']", "first").await?;
    browser.sees("h1", "first").await?;
    confirm(&browser, "Roll back", "Rolled first back").await?;
    browser.sees("[data-key=History]", "rollback").await?;

    browser.click("nav", "Dead letters").await?;
    browser.sees("h1", "Dead letters").await?;
    photograph(&browser, "dead-letters").await?;
    browser.click("tbody", "").await?;
    browser.sees("[data-key=Failure]", "fixture_probe::").await?;
    browser.sees("[data-key=Payload]", "\"name\": \"e\"").await?;
    photograph(&browser, "dead-letter").await?;
    confirm(&browser, "Requeue", "Requeued 1 dead letter.").await?;
    assert_eq!(daemon.handled("first", 1).await, ["e"]);

    // A tick stays with its row while others come and go.
    browser.sees("h1", "Dead letters").await?;
    browser.run("document.querySelector('input[name=offset]').click()").await?;
    daemon.publish("probe work p", json!({ "reject_in": "first" })).await;
    browser.sees("tbody", "told to").await?;
    confirm(&browser, "Delete ticked", "Deleted 1 dead letter.").await?;
    confirm(&browser, "Requeue all", "Requeued 4 dead letters.").await?;
    assert_eq!(daemon.handled("first", 4).await, ["e", "a", "b", "c"]);

    browser.click("nav", "Topics").await?;
    browser.click("section[@data-key='probe']", "work").await?;
    browser.sees("tbody", r#"{"name":"c"}"#).await?;
    photograph(&browser, "topic").await?;
    confirm(&browser, "Purge", "Deleted").await?;
    browser.sees("main", "No such message is stored").await?;
    browser.click("nav", "Audit log").await?;
    browser.sees("tbody", "PurgeMessages").await?;
    photograph(&browser, "audit").await
}

#[tokio::test]
async fn shadows_canaries_pauses_and_hosts() -> Result<()> {
    let probe = Probe::new();
    let Some(mut cluster) = Cluster::of_probe(Kind::Postgres, &probe, 2, LONG_LEASE).await else {
        return Ok(());
    };
    let daemon = &cluster.hosts[0];
    let Some(browser) = open(daemon, &daemon.token()).await? else { return Ok(()) };
    daemon.deploy("two", "--shadow").await;
    daemon.served_by("p").await;
    browser.click("nav", "probe").await?;
    browser.click("table", "first").await?;
    browser.sees("[data-key='On trial']", "1 different").await?;
    browser.sees("[data-key='Where the shadow differs']", "two").await?;
    browser.click("nav", "Theme").await?;
    browser.click("nav", "Theme: light").await?;
    browser.sees("nav", "Theme: dark").await?;
    assert_eq!(
        browser.run("return getComputedStyle(document.body).backgroundColor").await?,
        "rgb(15, 17, 22)"
    );
    photograph(&browser, "stage").await?;
    confirm(&browser, "End trial", "The trial is over").await?;

    daemon.deploy("three", "--canary-percent 25").await;
    browser.sees("[data-key='On trial']", "25 % of partitions").await?;
    confirm(&browser, "Promote", "Promoted first").await?;
    assert_eq!(daemon.served_by("p").await, "three");

    confirm(&browser, "Pause", "Paused first").await?;
    daemon.publish("probe work waiting-here", json!({})).await;
    browser.sees("[data-key='Waiting partitions']", "waiting-here").await?;
    confirm(&browser, "Resume", "first is running").await?;
    browser.sees("[data-key='Waiting partitions']", "Nothing is waiting").await?;

    browser.click("nav", "Hosts").await?;
    browser.sees("tbody", "probe 32").await?;
    assert_eq!(browser.texts("[data-key=probe] .shard.host-1").await?.len(), 32);
    photograph(&browser, "hosts").await?;
    let address = cluster.hosts[1].address();
    cluster.hosts[1].kill();
    browser.click(&format!("tr[contains(., '{address}')]"), "Evict").await?;
    browser.click("dialog", "Evict").await?;
    browser.sees("tbody", "probe 64").await?;

    cluster.hosts[0].kill();
    browser.sees(".notice", "The daemon cannot be reached. What you see may be out of date.").await
}

#[tokio::test]
async fn the_keyboard_alone_will_do() -> Result<()> {
    let daemon = Daemon::start(FAKE).await;
    let Some(browser) = open(&daemon, &daemon.token()).await? else { return Ok(()) };
    let tab_to = async |words: &str| {
        for _ in 0..40 {
            browser.press(&Key::Tab).await?;
            if browser.texts(":focus").await? == [words] {
                return Ok(());
            }
        }
        anyhow::bail!("the keyboard never gets to {words:?}")
    };
    tab_to("q").await?;
    browser.press(&Key::Enter).await?;
    browser.sees("main", "The queue is empty").await?;
    tab_to("Pause").await?;
    // The focus outlasts a refresh.
    daemon.lands(&daemon.land("a").await).await;
    browser.sees("main", "q/1").await?;
    browser.press(&Key::Enter).await?;
    browser.sees("dialog", "Pause q?").await?;
    browser.press(&format!("a release{}", Key::Enter)).await?;
    browser.sees(".notice", "The queue is paused: a release").await
}
