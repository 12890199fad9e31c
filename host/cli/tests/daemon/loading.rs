//! Mistakes in configuration and wiring, which stop the daemon before a message moves.

use std::fs;

use crate::support::*;

#[tokio::test]
async fn mistakes_in_settings_come_in_one_report() {
    let config = "
        listne = 1
        [repositories.app]
        url = 'https://localhost/app'
        token_env = 'NOT_SET_ANYWHERE'
        [commands.test]
        run = 'true'
        pass_env = ['NOT_SET_ANYWHERE']
        [queues.typo]
        fake = true
        budgte = 4
        [queues.negative]
        fake = true
        budget = -1
        [queues.untested]
        repository = 'ap'
        [queues.scored]
        fake = true
        build = 'tset'
        scorer = { type = 'heuristic', buckets = [{ score = 2 }] }";
    let report = Daemon::refusal(config).await;
    let problems = [
        "unknown key `listne`; did you mean `listen`?",
        "[repositories.app]: the variable NOT_SET_ANYWHERE is not set",
        "[commands.test]: `pass_env` would show NOT_SET_ANYWHERE",
        "[queues.typo]: `budgte`: unknown field `budgte`, expected one of",
        "[queues.negative]: `budget`: invalid value",
        "[queues.untested]: set `build`",
        "[queues.untested]: stagehost.toml has no [repositories.ap]; did you mean `app`?",
        "[queues.scored]: stagehost.toml has no [commands.tset]; did you mean `test`?",
        "[queues.scored]: scorer: ",
    ];
    problems.iter().for_each(|problem| assert_has(&report, problem));
    assert_has(&report, &format!("{} problems", problems.len()));
}

#[tokio::test]
async fn a_file_that_cannot_be_read_is_refused_with_the_place() {
    for (config, cause) in [
        ("[commands.test]\nrun = 'true'\ntimout = '1h'", "line 6"),
        ("[commands.test]\nrun = 'true'\ntimeout = 60", "expected a duration"),
        ("[queues]\nfake = true", "such as [queues.main]"),
        ("database = 'oracle://root:hush@localhost/db'", "no database that stagehost knows"),
        ("database_env = 'postgres://root:hush@localhost/db'", "the name of a variable"),
        ("database = mysql://localhost/db?password=hush", "line 4"),
        ("lease = '10ms'", "from 1s to 10m"),
        ("advertise = 'elsewhere'", "a host and a port"),
        ("listen = 'nowhere'", "set `listen`"),
        ("[pipelines.mine]", "set `path`"),
    ] {
        let refusal = Daemon::refusal(config).await;
        assert_has(&refusal, cause);
        assert!(!refusal.contains("hush"));
    }
}

#[tokio::test]
async fn a_file_saved_on_windows_reads_the_same() {
    let mut daemon = Daemon::stopped();
    daemon.configure(FAKE);
    let clean = fs::read_to_string(daemon.path("stagehost.toml")).unwrap();
    fs::write(
        daemon.path("stagehost.toml"),
        format!("\u{feff}{}", clean.replace('\n', " \r\n\r\n")),
    )
    .unwrap();
    daemon.run().await;
    daemon.lands(&daemon.land("a").await).await;

    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(daemon.path("stagehost.toml"), utf16).unwrap();
    assert_has(&daemon.cli(&["list"]).await.stderr, "is not UTF-8 text");
}

#[tokio::test]
async fn components_that_do_not_fit_their_wiring_come_in_one_report() {
    let stages = "
        [stages.third]
        consumes = ['echoed']
        component = 'first.wasm'
        [stages.torn]
        consumes = ['work']
        [stages.absent]
        consumes = ['work']
        [stages.wrong]
        consumes = ['work']
        [stages.mute]
        consumes = ['work_dlq', 'wake_dlq']
        component = 'first.wasm'";
    let probe = Probe::new().with(stages).edit("probe.proto", "sint32 small", "string small");
    fs::write(probe.path("torn.wasm"), &fs::read(fixture("probe")).unwrap()[..5000]).unwrap();
    fs::copy(fixture("chain"), probe.path("wrong.wasm")).unwrap();
    let report = Daemon::refusal(&probe.config().replace("grant = ['git']", "")).await;
    for problem in [
        "stage `first` asks for `git`; add it to `grant` in [pipelines.probe]",
        "stage `first`: probe.Kinds.small is string in the contract but s32 in the component",
        "stage `torn`: its file is no usable component",
        "stage `absent`: cannot read",
        "stage `wrong`: it has no payload case for `work`",
        "stage `mute`: it uses `git`; add that to its `capabilities`",
        "stage `mute`: it is wired to `wake_dlq`, which the component `fixture-probe` does not consume",
    ] {
        assert_has(&report, problem);
    }
}

#[tokio::test]
async fn a_second_daemon_and_a_newer_database_are_refused() {
    let mut daemon = Daemon::start(FAKE).await;
    assert_has(&daemon.cli(&["run"]).await.stderr, "another daemon is using");
    daemon.kill();
    daemon.sql("UPDATE schema_version SET version = 999").await;
    assert_has(&daemon.cli(&["run"]).await.stderr, "from a newer stagehost");
}

#[tokio::test]
async fn a_git_that_is_too_old_is_refused() {
    let (repo, daemon) = (Repo::new(), Daemon::stopped());
    daemon.configure(&repo.tested_queue());
    write_script(&repo.beside("git"), "echo 'git version 2.37.9 (Apple Git-1)'");
    let output =
        stagehost(&daemon.path(""), &["run"], &[("PATH", repo.beside("").to_str().unwrap())]).await;
    assert_has(&output.stderr, "install git 2.38 or later");
}

#[tokio::test]
async fn messages_for_a_pipeline_that_is_not_run_wait_for_it() {
    let mut daemon = Daemon::stopped();
    daemon.configure(FAKE);
    daemon.args = vec!["--pipeline", "merge-queue"];
    daemon.run().await;
    let a = daemon.land("a").await;
    daemon.parked_at("runway-check").await;
    assert_has(
        &daemon.cli(&["status", &a]).await.stdout,
        "runway-check: this host does not run its pipeline",
    );
    daemon.args.clear();
    daemon.restart_with(FAKE).await;
    daemon.lands(&a).await;
}

#[tokio::test]
async fn a_topic_cannot_be_renamed_from_under_its_messages() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    daemon.pause("first").await;
    daemon.publish("probe work p", serde_json::json!({})).await;
    daemon.kill();
    let _probe = probe.edit("pipeline.toml", "[topics]", "[topics]\nwork = { name = 'toil' }");
    assert_has(&daemon.cli(&["run"]).await.stderr, "messages wait on the topic `work`");
}
