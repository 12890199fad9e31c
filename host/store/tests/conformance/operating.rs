//! What operators read and repair.

use crate::*;

pub async fn messages_are_selected_counted_and_repaired(database: &Database) {
    let member = Member::join(database).await;
    let failure = Some(r#"{"stage":"s"}"#.to_owned());
    let dead = Message { topic: "t_dlq".into(), failure, ..message(4, "x") };
    let named = Message { id: Some("one".into()), ..message(1, "x") };
    let settled = [named, dead].map(|message| Change::Publish(Arc::new(message)));
    let delayed = Change::Send(id("far"), InboxEntry { message: message(5, "x"), due_at_ms: 99 });
    let waiting = deliver(message(2, "x")).into_iter().chain(deliver(message(3, "y")));
    member.commit("q", settled.into_iter().chain(waiting).chain([delayed])).await;

    let store = &member.store;
    let dead_letters = Selection { only_dead_letters: true, ..Selection::default() };
    for (selection, expected) in [
        (topic("t"), &[1, 2, 3][..]),
        (Selection { with_inbox: true, newest_first: true, ..topic("t") }, &[5, 3, 2, 1]),
        (Selection { after_offset: 1, before_offset: 3, ..topic("t") }, &[2]),
        (Selection { partition: "y".into(), scope: "q".into(), ..topic("t") }, &[3]),
        (Selection { id: "one".into(), ..topic("t") }, &[1]),
        (Selection { offsets: vec![2, 4], ..topic("t") }, &[2]),
        (Selection { failed_in: "s".into(), ..dead_letters.clone() }, &[4]),
        (Selection { failed_in: "other".into(), ..dead_letters }, &[]),
    ] {
        let places = store.places(&selection, 10).await.unwrap().rows;
        assert_eq!(Vec::from_iter(places.iter().map(|own| own.offset)), expected, "{selection:?}");
        let last = expected.iter().max().copied().unwrap_or(0);
        assert_eq!(store.count(&selection).await.unwrap(), (expected.len() as i64, last));
    }
    assert_eq!(store.count_partitions(&topic("t")).await.unwrap(), 2);
    assert_eq!(store.scopes_among(&topic("t")).await.unwrap(), [id("q")]);
    let counts = store.count_messages(&reach(Some("q"))).await.unwrap();
    assert_eq!(counts.iter().find(|own| own.topic == "t").unwrap().count, 3);
    let dead = store.count_dead_letters(&reach(None)).await.unwrap();
    assert_eq!((&*dead[0].failed_in, dead[0].count, dead.len()), ("s", 1, 1));

    let rewind = |offset| Change::Rewind { stage: "s".into(), offset };
    let removals = [3, 5].map(|offset| Change::Remove { offset });
    member.commit("q", [1, 2, 77].map(rewind).into_iter().chain(removals)).await;
    let lags = store.lags(&reach(None)).await.unwrap();
    let lags: Vec<_> =
        lags.iter().map(|own| (&*own.partition, own.pending, own.oldest, own.newest)).collect();
    assert_eq!(lags, [("x", 2, 1, 2)]);
    assert_eq!(store.waits(&[1, 4]).await.unwrap(), [(1, "s".into(), Wait::default())]);
    assert_eq!(store.count(&Selection { with_inbox: true, ..topic("t") }).await.unwrap(), (2, 2));

    let has_many = async |rows| store.has_many(rows, &reach(None)).await.unwrap();
    assert!(!has_many(Rows::Waiting).await && !has_many(Rows::Messages).await);
    member.commit("q", (10..10_010).flat_map(|offset| deliver(message(offset, "x")))).await;
    assert!(has_many(Rows::Waiting).await && has_many(Rows::Messages).await);
    assert!(!has_many(Rows::DeadLetters).await);
}

pub async fn old_state_and_audit_entries_are_found(database: &Database) {
    let Member { store, fence } = &Member::join(database).await;
    for (now_ms, keys) in [(10, ["a/1", "a/2", "b"]), (20, ["a/2", "a/3", "c"])] {
        let mut batch = Batch::default();
        keys.into_iter().for_each(|key| batch.push(&id("q"), put(key, "1")));
        batch.push(&id("q"), Change::Audit(entry(now_ms, "")));
        batch.push(&id("q"), Change::Audit(entry(10, &format!("at {now_ms}"))));
        store.commit(fence, &batch, now_ms).await.unwrap();
    }
    assert_eq!(store.old_keys(&id("q"), ["a/", "a0"], 15).await.unwrap().rows, ["a/1"]);
    assert_eq!(
        store.audit(["", "Land"], 99, 9).await.unwrap(),
        [entry(20, ""), entry(10, "at 20")]
    );
    store.shorten_audit(15).await.unwrap();
    assert_eq!(store.audit(["", ""], 99, 9).await.unwrap(), [entry(20, "")]);
}

pub async fn a_restore_keeps_the_tokens_and_the_audit_log(database: &Database) {
    let (member, backup) =
        (Member::join(database).await, Database::start(Kind::Sqlite).await.unwrap());
    let (store, here, file) = (&member.store, location(&database.url()), location(&backup.url()));
    let token =
        |name: &str| Token { name: name.into(), roles: vec!["read".into()], ..Token::default() };
    assert!(store.add_token(&token("leaked")).await.unwrap());
    assert!(!store.add_token(&token("leaked")).await.unwrap());
    member.commit("q", [Change::Audit(entry(1, ""))]).await;
    copy(&here, &file, Purpose::Backup).await.unwrap();

    assert!(
        store.remove_token("leaked").await.unwrap()
            && store.add_token(&token("new")).await.unwrap()
    );
    member.commit("q", [Change::Audit(entry(2, ""))]).await;
    store.leave(&member.fence).await.unwrap();
    copy(&file, &here, Purpose::Restore).await.unwrap();
    assert_eq!(store.tokens().await.unwrap(), [token("new")]);
    assert_eq!(store.audit(["", ""], 9, 9).await.unwrap().len(), 2);

    for number in 1..=3 {
        let session =
            Session { digest: number.to_string(), token_digest: "t".into(), expires_at_ms: number };
        store.add_session(&session, 2, 0).await.unwrap();
    }
    assert!(!store.remove_session("1").await.unwrap() && store.remove_session("2").await.unwrap());
    assert_eq!(store.sessions().await.unwrap()[0].digest, "3");
}

fn entry(offset: i64, error: &str) -> AuditEntry {
    AuditEntry { offset, action: "Land".into(), error: error.into(), ..AuditEntry::default() }
}
