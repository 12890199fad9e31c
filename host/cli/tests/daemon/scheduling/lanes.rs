//! Lanes from path patterns and from build targets.

use crate::support::*;

#[tokio::test]
async fn patterns_keep_lanes_apart_and_an_unclaimed_path_meets_them_all() {
    let (daemon, ci) =
        with_ci("budget = 16\nlanes = { web = ['web/', '*.css'], api = ['api/**/*.rs'] }").await;
    let [web, api] =
        daemon.land_each(["web?sq-files=web/a/b.ts", "api?sq-files=api/main.rs"]).await;
    ci.pass("api").await;
    daemon.lands(&api).await;
    daemon.land("style?sq-files=site.css").await;
    ci.build("web+style").await;
    daemon.land_each(["other?sq-files=api/x.rs", "root?sq-files=api/y.rs,Makefile"]).await;
    ci.build("web+style+other+root").await;
    // Only its own build, as a request that has passed with and without it could land first.
    ci.pass("web").await;
    daemon.lands(&web).await;
    assert_eq!(daemon.count(&web, "building").await, 1);
}

#[tokio::test]
async fn targets_from_the_caller_make_lanes() {
    let (repo, ci) = (Repo::new(), Ci::new());
    let daemon =
        Daemon::start(&format!("{}{}lanes = 'targets'\nbudget = 16", ci.command(), repo.queue()))
            .await;
    ["a", "b", "c", "d"]
        .into_iter()
        .for_each(|name| drop(repo.branch(name, &[&format!("{name}=1")])));
    let a = daemon.land_with("a --target //x").await;
    let b = daemon.land_with("b --target //y").await;
    let c = daemon.land_with("c --target //z --target //x").await;
    ci.pass("b").await;
    daemon.lands(&b).await;
    ci.pass("a+c").await;
    ci.pass("a").await;
    daemon.lands(&a).await;
    daemon.lands(&c).await;

    // Nobody has said which targets a direct push affects.
    let d = daemon.land_with("d --target //y").await;
    let before = ci.build("d").await;
    repo.branch("main", &["direct=1"]);
    before.end(0);
    ci.pass("d").await;
    daemon.lands(&d).await;
    assert_eq!(daemon.count(&d, "built").await, 2);
}

#[tokio::test]
async fn a_command_lists_targets_and_its_failure_meets_every_lane() {
    let (repo, ci) = (Repo::new(), Ci::new());
    let list = "[commands.list]\nrun = 'cat $(git diff --name-only $SQ_TIP...HEAD) | grep //'\n";
    let daemon = Daemon::start(&format!(
        "{list}{}{}lanes = 'targets'\ntargets = 'list'\nbudget = 16",
        ci.command(),
        repo.queue()
    ))
    .await;
    let uris = [("a", "//x"), ("b", "//y"), ("c", "//x"), ("d", "none")]
        .map(|(name, target)| repo.branch(name, &[&format!("{name}={target}")]));
    let [_, b, ..] = daemon.land_each(uris.each_ref().map(String::as_str)).await;
    ci.build("a+c").await;
    ci.build("a+b+c+d").await;
    ci.pass("b").await;
    daemon.lands(&b).await;
}

#[tokio::test]
async fn a_pass_across_lanes_that_one_of_them_has_outrun_does_not_stall_the_other() {
    let (daemon, ci) = with_ci("budget = 3\nlanes = 'file'\nmax_batch = 8\nretries = 2").await;
    let [a, b] = daemon.land_each(["a?sq-files=x", "b?sq-files=y"]).await;
    let alone = ci.build("a").await;
    ci.build("b").await;
    let c = daemon.land("c?sq-files=x,y").await;
    let across = ci.build("a+b+c").await;
    ci.pass("b").await;
    daemon.lands(&b).await;
    across.end(0);
    daemon.shows(&c, "built").await;
    alone.end(1);
    ci.passing(daemon.lands(&a)).await;
    ci.passing(daemon.lands(&c)).await;
}
