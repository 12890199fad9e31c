//! A build that exceeds a limit fails, and says which. Each load here is small, and ends by itself.

use super::machine::*;
use crate::support::*;

#[tokio::test]
async fn a_build_that_exceeds_a_limit_fails_and_names_it() {
    let loads = [
        ("memory_mib", "python3 -c 'import time; data = b\"x\" * (200 << 20); time.sleep(30)'"),
        ("processes", "for index in $(seq 60); do sleep 30 & done; wait"),
        (
            "disk_mib",
            "for index in $(seq 100); do head -c 1000000 /dev/urandom >$TMPDIR/$index; sleep 0.05; done",
        ),
    ];
    for backend in [Backend::Bubblewrap, Backend::Landlock] {
        let repo = Repo::new();
        let mut daemon = create_daemon(backend);
        let limits = "limits = { memory_mib = 100, processes = 40, disk_mib = 4 }";
        daemon.configure(&format!(
            "{}[commands.test]\nrun = 'test ! -e load || sh load'\n{limits}",
            repo.queue()
        ));
        daemon.run().await;
        for (limit, load) in loads {
            let request = daemon.land(&push_files(&repo, limit, &[("load", load)])).await;
            assert_has(&daemon.fails(&request).await, &format!("exceeded `limits.{limit}`"));
        }
        land_and_get_log(&daemon, &push_files(&repo, "modest", &[("load", "sleep 0.6")])).await;
    }
}

#[tokio::test]
async fn limits_without_a_sandbox_are_refused() {
    let config =
        format!("[commands.test]\nrun = 'true'\nsandbox = false\nlimits.processes = 9\n{FAKE}");
    assert_has(&Daemon::refusal(&config).await, "`limits` apply only in a sandbox");
}
