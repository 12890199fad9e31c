//! Migrations.

use crate::*;

/// Writes the rows of `populated.sql` in the first schema.
pub async fn populate(database: &Database) {
    Store::open_with(&location(&database.url()), LEASE, &MIGRATIONS[..1])
        .await
        .unwrap()
        .close()
        .await;
    database.sql(include_str!("populated.sql")).await.unwrap();
}

/// Checks those rows through today's reads.
pub async fn assert_populated(store: &Store) {
    let stored = store.deliveries(&id("q"), &"s".into(), "t", "x", 0, 10).await.unwrap().rows;
    let (one, metadata) = (Some("one".into()), Some(r#"{"k":"v"}"#.into()));
    let first = Message {
        id: one,
        payload: r#"{"n":1}"#.into(),
        metadata,
        published_at_ms: 5,
        ..message(1, "x")
    };
    let wait = Wait { failures: 2, due_at_ms: 99, reason: Some("why".into()) };
    assert_eq!(stored, [Delivery { wait, cleared_by: " guard".into(), ..delivery("s", &first) }]);
    let start = MessageId { topic: "t".into(), partition: "x".into(), id: "one".into() };
    assert_eq!(store.ids(&id("q"), &start, 10).await.unwrap().rows, [(start, 1)]);
    assert_eq!(stored_in(store, "t_dlq").await[0].payload, r#"{"n":"ü😀"}"#);
    assert_eq!(store.inbox(&id("far"), 10).await.unwrap().rows[0].due_at_ms, 500);
    assert_eq!(
        store.state(&id("q"), "", 10).await.unwrap().rows,
        [("a".into(), "1".into()), ("a ".into(), "2".into())]
    );
    assert_eq!(store.pauses().await.unwrap()[0].reason, "because");
    assert_eq!(store.definition("p").await.unwrap().unwrap(), "{}");
    assert_eq!(store.stages().await.unwrap().len(), 1);
    assert_eq!(store.component("digest").await.unwrap(), b"asm");
    assert_eq!(store.deploys("p", "s", 10).await.unwrap()[0].actor, "start");
    let stale =
        store.stale_reminders((&"p".into(), &"out".into()), ["", "g"], 7, 9).await.unwrap().rows;
    assert_eq!(
        (&*stale[0].id, &*stale[0].labels, &stale[0].payload[..]),
        ("ab", r#"{"k":"v"}"#, &b"body"[..])
    );
    assert_eq!(store.recordings("p", "s", true).await.unwrap(), [(2, "{}".into())]);
    assert_eq!(store.tokens().await.unwrap()[0].scopes, ["q"]);
    assert_eq!(store.audit(["ci", ""], 2, 9).await.unwrap()[0].action, "Land");
    assert_eq!(store.revisions().await.unwrap().deploys, 1);
}

pub async fn migrations_run_once_and_keep_the_rows(database: &Database) {
    let at = location(&database.url());
    // A SQLite file has one host.
    let hosts = if database.kind == Kind::Sqlite { 1 } else { 6 };
    let together = async |migrations: &[&str]| {
        futures::future::try_join_all((0..hosts).map(|_| Store::open_with(&at, LEASE, migrations)))
            .await
    };
    together(&MIGRATIONS[..1]).await.unwrap();
    populate(database).await;
    assert_populated(&together(MIGRATIONS).await.unwrap()[0]).await;

    let next = "ALTER TABLE state ADD COLUMN runs BIGINT NOT NULL DEFAULT 0; CREATE TABLE more (name {key} PRIMARY KEY);";
    let cut_short = format!("{next} UPDATE missing SET runs = 1");
    assert!(together(&[MIGRATIONS, &[&cut_short]].concat()).await.is_err());
    let whole = format!("{next} UPDATE state SET runs = runs + 1");
    assert_populated(&together(&[MIGRATIONS, &[&whole]].concat()).await.unwrap()[0]).await;
    assert_eq!(database.sql("SELECT runs FROM state").await.unwrap(), ["1", "1"]);

    let refusal = Store::open(&at, LEASE).await.err().unwrap();
    assert!(
        refusal.to_string().contains("from a newer stagehost") && !refusal.is_away(),
        "{refusal}"
    );
}

pub async fn foreign_tables_are_left_alone(database: &Database) {
    database.sql("CREATE TABLE messages (mine BIGINT)").await.unwrap();
    let refusal = Store::open(&location(&database.url()), LEASE).await.err().unwrap().to_string();
    assert!(refusal.contains("a table `messages` that stagehost did not make"), "{refusal}");
    database.sql("ALTER TABLE messages RENAME TO letters").await.unwrap();
    Member::join(database).await.commit("q", deliver(message(1, "x"))).await;
}
