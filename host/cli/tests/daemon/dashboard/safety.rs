//! What the dashboard does not let happen.

use anyhow::Result;
use axum::response::Html;
use serde_json::json;
use stagehost_testbed::Key;

use super::open;
use crate::operating::hostile::{BRANCH, OUTPUT};
use crate::support::*;

#[tokio::test]
async fn hostile_text_stays_text() -> Result<()> {
    let repo = Repo::new();
    repo.branch("plain", &["a.txt=1"]);
    repo.git(&["update-ref", &format!("refs/heads/{BRANCH}"), "refs/heads/plain"]);
    let run = toml::Value::from(format!("{OUTPUT}; test ! -e a.txt"));
    let daemon = Daemon::start(&format!("[commands.test]\nrun = {run}\n{}", repo.queue())).await;
    daemon.cli(&["land", "--wait", "--", BRANCH]).await;
    let Some(browser) = open(&daemon, &daemon.token()).await? else { return Ok(()) };
    browser.click("nav", "q").await?;
    browser.sees("tbody", "<img/src=x/onerror=alert(1)>").await?;
    browser.click("table", "q/1").await?;
    browser.sees(".log", "<script>document.title=1</script>").await?;
    assert!(browser.texts("main script, main img").await?.is_empty());
    assert!(!browser.texts("main").await?[0].contains(['\x1b', '\u{202e}']));
    let refusal = browser
        .run("try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; }")
        .await?;
    assert_eq!(refusal, "TypeError", "the browser itself must refuse markup");
    Ok(())
}

#[tokio::test]
async fn a_reader_gets_no_buttons_and_is_signed_out_with_the_token() -> Result<()> {
    let daemon = Daemon::start(&format!("{FAKE}[queues.other]\nfake = true\n")).await;
    let token = daemon.new_token("viewer --role read --queue q").await;
    let Some(browser) = open(&daemon, &token).await? else { return Ok(()) };
    assert!(
        !browser
            .run("return JSON.stringify(localStorage) + document.cookie")
            .await?
            .to_string()
            .contains(&token)
    );
    assert!(!browser.texts("body").await?[0].contains("other"));
    for (link, words) in [
        ("q", "The queue is empty"),
        ("merge-queue", "speculate"),
        ("Topics", "buildsignal"),
        ("Dead letters", "no such dead letters"),
    ] {
        browser.click("nav", link).await?;
        browser.sees("main", words).await?;
        assert!(browser.texts("main .actions button").await?.is_empty());
    }
    browser.run("location.hash = '#/queue/other'").await?;
    browser.sees("main", "`viewer` is limited to q").await?;

    daemon.ok("token revoke viewer --yes").await;
    browser.sees("h1", "Sign in").await?;
    browser.press(&format!("{token}{}", Key::Enter)).await?;
    browser.sees("[role=alert]", "That token is wrong").await
}

/// Behind a proxy that signs every request in, as one does for a browser that has its cookie.
#[tokio::test]
async fn another_site_can_neither_call_it_nor_frame_it() -> Result<()> {
    let mut daemon = Daemon::stopped();
    daemon.configure(&format!("[proxy]\nuser_header = 'x-user'\nsecret_env = 'PROXY'\nusers.ops.roles = ['operate']\n{FAKE}"));
    daemon.env = vec![("PROXY", "sixteen-or-more-letters".into())];
    daemon.run().await;
    let Some(browser) = open(&daemon, &daemon.token()).await? else { return Ok(()) };
    let target = daemon.address();
    let relay = async move |request: axum::extract::Request| {
        let (head, body) = request.into_parts();
        let sent = reqwest::Client::new()
            .request(head.method, format!("http://{target}{}", head.uri))
            .headers(head.headers);
        let sent = sent
            .header("x-user", "ops")
            .header("stagehost-proxy-secret", "sixteen-or-more-letters");
        let answer =
            sent.body(axum::body::to_bytes(body, usize::MAX).await.unwrap()).send().await.unwrap();
        (answer.status(), answer.headers().clone(), answer.bytes().await.unwrap())
    };
    let proxy = serve(axum::Router::new().fallback(relay)).await?;
    let elsewhere = serve(axum::Router::new().fallback(Html("<body>"))).await?;

    browser.client.goto(&elsewhere).await?;
    let attack = r#"
        const [site, body, done] = arguments;
        const url = `${site}/stagehost.admin.v1.Admin/PauseStage`;
        const calls = ["no-cors", "cors"].map((mode) => fetch(url, { method: "POST", mode, body, headers: { "content-type": "application/json" } }));
        const frame = Object.assign(document.createElement("iframe"), { src: site });
        const framed = new Promise((resolve) => (frame.onload = resolve));
        document.body.append(frame);
        Promise.allSettled([...calls, framed]).then(() => done());"#;
    browser
        .client
        .execute_async(
            attack,
            vec![proxy.clone().into(), json!({ "stage": "land" }).to_string().into()],
        )
        .await?;
    assert!(daemon.stage("land").await.pauses.is_empty());
    browser.client.enter_frame(0).await?;
    assert!(browser.texts("#app").await?.is_empty());

    browser.client.goto(&format!("{proxy}/#/stage/merge-queue/land")).await?;
    browser.sees("nav", "Signed in as user:ops").await?;
    super::confirm(&browser, "Pause", "Paused land").await
}

async fn serve(router: axum::Router) -> Result<String> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(url)
}
