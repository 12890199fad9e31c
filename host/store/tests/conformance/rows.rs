//! What goes in comes out, in the same order on every database.

use crate::*;

/// In byte order. Some collation takes each of them for another, or sorts it elsewhere.
const KEYS: [&str; 14] =
    ["%", "A", "_", "a", "a\t", "a ", "a  ", "a'?\\", "ss", "ß", "ä", "\u{ff5e}", "😀", "😁"];

pub async fn keys_are_bytes(database: &Database) {
    let member = Member::join(database).await;
    assert!(KEYS.is_sorted());
    for (offset, key) in (1..).zip(KEYS) {
        let message = Message { id: Some(key.into()), ..message(offset, key) };
        member.commit("q", deliver(message).into_iter().chain([put(key, "1")])).await;
        member.commit(key, [put(key, "1")]).await;
    }
    for (place, key) in KEYS.into_iter().enumerate() {
        assert_eq!(member.keys("q", key).await, KEYS[place..]);
        assert_eq!(member.keys("q", &format!("{key}\0z")).await, KEYS[place + 1..]);
        assert_eq!(member.keys(key, "").await, [key]);
        let stored = member.store.deliveries(&id("q"), &"s".into(), "t", key, 0, 10).await.unwrap();
        assert_eq!(stored.rows.len(), 1, "{key:?}");
        let start = MessageId { topic: "t".into(), partition: key.into(), id: key.into() };
        let ids = member.store.ids(&id("q"), &start, 100).await.unwrap().rows;
        assert_eq!(ids.iter().map(|(own, _)| &own.id).collect::<Vec<_>>(), KEYS[place..]);
    }
    member.commit("q", [Change::State("a".into(), None)]).await;
    assert_eq!(member.keys("q", "").await.len(), KEYS.len() - 1);
}

pub async fn text_comes_back_as_it_went_in(database: &Database) {
    let member = Member::join(database).await;
    let text = "{\"a\":\"\\u0000 ' \\\\ ? $1 😀 \u{202e}\" }  ";
    let (metadata, failure) = (Some(text.into()), Some(text.into()));
    let sent = Message { payload: text.into(), metadata, failure, ..message(i64::MAX - 1, "x") };
    let mut held = delivery("s", &sent);
    held.wait.reason = Some("a\0b".into());
    member
        .commit("q", [Change::Publish(held.message.clone()), Change::Deliver(held), put("k", text)])
        .await;

    let store = &member.store;
    assert_eq!(&*store.state(&id("q"), "", 1).await.unwrap().rows[0].1, text);
    assert_eq!(stored_in(store, "t").await, [sent]);
    assert_eq!(
        store.backlogs(&reach(None), 0).await.unwrap()[0].waiting_for.as_deref(),
        Some("a\u{fffd}b")
    );
    assert!(store.backlogs(&reach(Some("q\0")), 0).await.unwrap().is_empty());
    assert_eq!(store.next_offset().await.unwrap(), i64::MAX);
    assert_eq!(database.sql("SELECT payload FROM messages").await.unwrap(), [text]);
}

pub async fn the_largest_rows_and_batches_fit(database: &Database) {
    let member = Member::join(database).await;
    let (large, longest) = ("😀".repeat(1 << 20), "k".repeat(255));
    let messages = (1..=5).map(|offset| Message {
        payload: large.clone(),
        id: Some(longest.clone()),
        ..message(offset, &longest)
    });
    let keys = (0..20_000).map(|number| put(&format!("{number:05}"), "1"));
    let changes = messages.flat_map(deliver).chain(keys).chain([put(&"k".repeat(1024), &large)]);
    member.commit(&longest, changes).await;

    // Each page ends early, and the next read is none the worse for it.
    for offset in 0..4 {
        let page = member
            .store
            .deliveries(&id(&longest), &"s".into(), "t", &longest, offset, 100)
            .await
            .unwrap();
        assert!(
            page.rows.len() == 2
                && page.rows[0].message.payload == large
                && page.is_last == (offset == 3)
        );
    }
    member
        .commit(&longest, (0..20_000).map(|number| Change::State(format!("{number:05}"), None)))
        .await;
    assert_eq!(member.keys(&longest, "").await, ["k".repeat(1024)]);

    let wasm: Vec<u8> = (0..18_000_000_u32).map(|place| (place % 251) as u8).collect();
    let release = Release { number: 1, components: vec![("digest", &wasm)], ..Release::default() };
    member.store.release(&release).await.unwrap();
    member.store.check_room(2 << 20).await.unwrap();
    assert!(member.store.component("digest").await.unwrap() == wasm);
    assert_eq!(database.sql("SELECT DISTINCT digest FROM components").await.unwrap(), ["digest"]);
}

pub async fn deliveries_wait_until_they_are_settled(database: &Database) {
    let member = Member::join(database).await;
    let entry = |offset, due_at_ms| InboxEntry { message: message(offset, "x"), due_at_ms };
    let sent =
        [entry(10, 500), entry(11, 0), entry(12, 0)].map(|entry| Change::Send(id("far"), entry));
    member.commit("q", (1..=3).flat_map(|offset| deliver(message(offset, "x"))).chain(sent)).await;
    let wait = Wait { failures: 2, due_at_ms: 99, reason: Some("why".into()) };
    let retried = Delivery { wait, cleared_by: " guard".into(), ..delivery("s", &message(2, "x")) };
    member
        .commit(
            "q",
            [Change::Settle { stage: "s".into(), offset: 1 }, Change::Postpone(retried.clone())],
        )
        .await;
    member.commit("far", [Change::Receive { offset: 11 }]).await;

    let store = &member.store;
    let stored = store.deliveries(&id("q"), &"s".into(), "t", "x", 0, 10).await.unwrap();
    assert_eq!(stored.rows, [retried, delivery("s", &message(3, "x"))]);
    assert_eq!(store.inbox(&id("far"), 10).await.unwrap().rows, [entry(12, 0), entry(10, 500)]);
    let unread = store.unread("p", 2).await.unwrap().rows;
    assert_eq!(unread.iter().map(|message| message.offset).collect::<Vec<_>>(), [3, 10, 12]);
    let mut topics = store.waiting_topics("p").await.unwrap();
    topics.sort();
    assert_eq!(topics, [("t".into(), None), ("t".into(), Some("s".into()))]);

    let counted = async |scope| {
        let backlogs = store.backlogs(&reach(scope), 100).await.unwrap().into_iter();
        backlogs
            .map(|own| (own.stage, [own.pending, own.held, own.retrying], own.waiting_for))
            .collect::<Vec<_>>()
    };
    assert!(counted(None).await.contains(&(Some("s".into()), [2, 0, 1], Some("why".into()))));
    assert_eq!(counted(Some("far")).await, [(None, [1, 0, 0], None)]);
}

pub async fn ids_and_retention(database: &Database) {
    let member = Member::join(database).await;
    let named = |offset: i64| Message { id: Some(offset.to_string()), ..message(offset, "x") };
    let dead = Message { topic: "t_dlq".into(), failure: Some("{}".into()), ..named(3) };
    let settled =
        [named(1), message(2, "x"), dead].map(|message| Change::Publish(Arc::new(message)));
    member.commit("q", settled.into_iter().chain(deliver(named(4)))).await;
    member.commit("other", [Change::Publish(Arc::new(named(5)))]).await;

    let (store, start) =
        (&member.store, MessageId { topic: "".into(), partition: "".into(), id: "".into() });
    let ids = async || {
        store
            .ids(&id("q"), &start, 10)
            .await
            .unwrap()
            .rows
            .into_iter()
            .map(|(_, offset)| offset)
            .collect::<Vec<_>>()
    };
    assert_eq!(ids().await, [1, 4]);
    assert!(store.sweep(|_| true, 1000, 0).await.unwrap().expired.is_empty());
    let sweep = store.sweep(|scope| *scope == id("q"), 1001, 0).await.unwrap();
    assert_eq!(sweep.expired.iter().map(|own| own.offset).collect::<Vec<_>>(), [1]);
    assert_eq!(ids().await, [4]);
    assert_eq!(
        database.sql("SELECT seq FROM messages ORDER BY seq").await.unwrap(),
        ["3", "4", "5"]
    );
    assert_eq!(stored_in(store, "t_dlq").await.len(), 1);
}

pub async fn retention_never_counts_from_before_the_settling(database: &Database) {
    let member = Member::join(database).await;
    let commit = async |now_ms, changes: Vec<Change>| {
        let mut batch = Batch::default();
        batch.grace_ms = 100;
        changes.into_iter().for_each(|change| batch.push(&id("q"), change));
        member.store.commit(&member.fence, &batch, now_ms).await.unwrap();
    };
    let settle = |offset| Change::Settle { stage: "s".into(), offset };
    let named = Message { id: Some("a".into()), ..message(4, "x") };
    let published = (1..=3).flat_map(|offset| deliver(message(offset, "x")));
    commit(1000, published.chain(deliver(named)).chain([settle(1)]).collect()).await;
    commit(1050, vec![settle(2), settle(4)]).await;
    commit(1200, vec![settle(3)]).await;
    let times = database.sql("SELECT settled_at_ms FROM messages ORDER BY seq").await.unwrap();
    assert_eq!(times, ["1000", "1100", "1200", "1050"]);
}

pub async fn walks_find_every_scope_and_partition(database: &Database) {
    let member = Member::join(database).await;
    let names: Vec<_> = (0..700).map(|number| format!("{number:03}")).collect();
    // Some have more rows than a step reads.
    let partitions = names.iter().chain(std::iter::repeat_n(&names[3], 1500));
    let mut batch = Batch::default();
    for (offset, name) in (1..).zip(partitions) {
        deliver(message(offset, name))
            .into_iter()
            .for_each(|change| batch.push(&id("000"), change));
        batch.push(&id(name), put(&offset.to_string(), "1"));
    }
    member.store.commit(&member.fence, &batch, 0).await.unwrap();

    let (mut scopes, mut is_last) = (Vec::<String>::new(), false);
    while !is_last {
        let page = member
            .store
            .scopes("p", Holding::State, scopes.last().map_or("", |own| own))
            .await
            .unwrap();
        is_last = page.is_last;
        scopes.extend(page.rows);
    }
    assert_eq!(scopes, names);
    assert_eq!(member.store.scopes("p", Holding::Deliveries, "").await.unwrap().rows, ["000"]);
    assert!(member.store.scopes("p", Holding::Inbox, "").await.unwrap().rows.is_empty());

    let (mut found, mut after, mut is_last) = (Vec::new(), PartitionId::default(), false);
    while !is_last {
        let page = member.store.partitions(&id("000"), &after).await.unwrap();
        (after, is_last) = (page.rows.last().unwrap().0.clone(), page.is_last);
        found.extend(page.rows.into_iter().map(|(id, oldest)| (id.partition, oldest)));
    }
    assert_eq!(found, names.into_iter().zip(1..).collect::<Vec<_>>());
}

pub async fn a_refused_row_fails_the_whole_batch(database: &Database) {
    let member = Member::join(database).await;
    let recorded = |offset| {
        Change::Record(Recorded {
            stage: "s".into(),
            is_dead_letter: false,
            offset,
            json: "{}".into(),
        })
    };
    member.commit("q", [recorded(1)]).await;
    let error = member.try_commit("q", [put("k", "1"), recorded(1)]).await.unwrap_err();
    assert!(!error.is_transient() && !error.is_away(), "{error}");
    member.commit("q", [put("next", "1")]).await;
    assert_eq!(member.keys("q", "").await, ["next"]);
}

pub async fn releases_build_on_each_other(database: &Database) {
    let Member { store, .. } = Member::join(database).await;
    let release = |number, digest: &'static str, unused: &[&str]| Release {
        number,
        components: vec![(digest, b"\0asm"), ("both", b"\xff")],
        unused: unused.iter().map(|digest| digest.to_string()).collect(),
        stages: vec![("p".into(), "s".into(), digest.into())],
        pipelines: vec![("p".into(), digest.into())],
        history: vec![Deploy {
            pipeline: "p".into(),
            stage: "s".into(),
            number,
            digest: digest.into(),
            ..Deploy::default()
        }],
    };
    store.release(&release(1, "one", &[])).await.unwrap();
    let (two, rival) = (release(2, "two", &["one"]), release(2, "two", &["one"]));
    let results = tokio::join!(store.release(&two), store.release(&rival));
    assert!(
        matches!(results, (Ok(()), Err(Error::Outdated)) | (Err(Error::Outdated), Ok(()))),
        "{results:?}"
    );

    assert_eq!(store.revisions().await.unwrap().deploys, 2);
    assert_eq!(store.stages().await.unwrap(), two.stages);
    assert_eq!(store.definition("p").await.unwrap().as_deref(), Some("two"));
    assert_eq!(store.deploys("p", "s", 1).await.unwrap(), two.history);
    assert!(store.component("one").await.unwrap().is_empty());
    assert_eq!(store.component("both").await.unwrap(), b"\xff");
}

pub async fn recordings_and_pauses(database: &Database) {
    let member = Member::join(database).await;
    let recorded = |offset| Recorded {
        stage: "s".into(),
        is_dead_letter: offset == 0,
        offset,
        json: "{}".into(),
    };
    member.commit("q", (0..=130).map(recorded).map(Change::Record)).await;
    let (store, kept) = (&member.store, member.store.recordings("p", "s", false).await.unwrap());
    assert_eq!(
        kept.iter().map(|(offset, _)| *offset).collect::<Vec<_>>(),
        (31..=130).collect::<Vec<_>>()
    );
    assert_eq!(store.recordings("p", "s", true).await.unwrap().len(), 1);

    let pause = |scope: &str, reason: &str| Pause {
        pipeline: "p".into(),
        stage: "s".into(),
        scope: scope.into(),
        reason: reason.into(),
        ..Pause::default()
    };
    for pause in [pause("", "all"), pause("q", "old"), pause("q", "new"), pause("q ", "apart")] {
        store.pause(&pause).await.unwrap();
    }
    assert_eq!(
        store.pauses().await.unwrap(),
        [pause("", "all"), pause("q", "new"), pause("q ", "apart")]
    );
    assert_eq!(store.resume(&pause("q", "")).await.unwrap(), 1);
    assert_eq!(store.resume(&pause("", "")).await.unwrap(), 2);
    assert_eq!(store.revisions().await.unwrap().pauses, 6);
}

pub async fn reminders_are_found_by_range_once_they_are_stale(database: &Database) {
    let member = Member::join(database).await;
    let reminder = |(class, key, fresh_until_ms): (&str, &str, i64)| {
        Arc::new(Reminder {
            class: class.into(),
            id: key.repeat(16),
            fresh_until_ms,
            failures: 0,
            created_at_ms: 3,
            scope: id("q"),
            labels: r#"{"name":"\u0000é"}"#.into(),
            content_type: "application/x-protobuf".into(),
            payload: (0..=255).collect(),
        })
    };
    let all = [("a", "00", 10), ("a", "7f", 11), ("a", "80", 10), ("a", "ff", 10), ("b", "01", 10)]
        .map(reminder);
    member.commit("q", all.clone().map(Change::Remind)).await;
    let of = ("p".into(), "a".into());
    let stale = async |span, now_ms| {
        member.store.stale_reminders((&of.0, &of.1), span, now_ms, 9).await.unwrap().rows
    };
    assert_eq!(stale(["00", "80"], 10).await, [Reminder::clone(&all[0])]);
    assert_eq!((stale(["00", "80"], 11).await.len(), stale(["80", "g"], 10).await.len()), (2, 2));

    let snooze = |place: usize| Change::Snooze { id: all[place].id.clone(), until_ms: 20 };
    member
        .commit(
            "q",
            [Change::Forget(all[0].id.clone()), Change::Forget(all[1].id.clone()), snooze(2)],
        )
        .await;
    member.commit("q", [snooze(0)]).await;
    assert_eq!(stale(["00", "g"], 19).await, [Reminder::clone(&all[3])]);
    assert_eq!(
        stale(["00", "g"], 20).await[0],
        Reminder { failures: 1, fresh_until_ms: 20, ..Reminder::clone(&all[2]) }
    );
    let mut counts: Vec<_> = member
        .store
        .outstanding()
        .await
        .unwrap()
        .into_iter()
        .map(|own| (own.class, own.count))
        .collect();
    counts.sort();
    assert_eq!(counts, [("a".into(), 2), ("b".into(), 1)]);
}

pub async fn many_ids_are_looked_up_together(database: &Database) {
    let member = Member::join(database).await;
    let stored = (1..=100)
        .map(|offset| Message { id: Some((2 * offset).to_string()), ..message(offset, "p") });
    member.commit("q", stored.map(|own| Change::Publish(Arc::new(own)))).await;
    let ids = (1..=150).map(|number| MessageId {
        topic: "t".into(),
        partition: "p".into(),
        id: number.to_string(),
    });
    let ids: Vec<_> = ids.collect();
    let expected: Vec<_> =
        (1..=150).map(|number| (number % 2 == 0).then_some(number / 2)).collect();
    assert_eq!(member.store.offsets_of(&id("q"), &ids).await.unwrap(), expected);
    assert_eq!(member.store.offsets_of(&id("other"), &ids[..2]).await.unwrap(), [None, None]);
}
