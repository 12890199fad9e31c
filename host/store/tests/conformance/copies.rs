//! Backups and moves.

use std::cell::Cell;

use crate::schema::{assert_populated, populate};
use crate::*;

/// Every column of every table that has rows, so that one which a copy leaves out is noticed.
async fn dump(file: &Database) -> Vec<Vec<String>> {
    let (mut session, mut rows) = (file.connect().await.unwrap(), Vec::new());
    let tables = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT IN ('counters', 'hosts', 'leases', 'sessions') ORDER BY 1";
    for table in session.sql(tables).await.unwrap() {
        let own = session.rows(&format!("SELECT * FROM {table}")).await.unwrap();
        assert!(!own.is_empty(), "add a row of `{table}` to the samples");
        rows.extend(own);
    }
    rows
}

pub async fn everything_survives_a_move_out_and_back(database: &Database) {
    let (first, last) = (
        Database::start(Kind::Sqlite).await.unwrap(),
        Database::start(Kind::Sqlite).await.unwrap(),
    );
    let [from, here, to] = [&first, database, &last].map(|own| location(&own.url()));
    populate(&first).await;
    copy(&from, &here, Purpose::Move).await.unwrap();
    let refusal = Store::open(&from, LEASE).await.err().unwrap().to_string();
    assert!(refusal.contains("has moved its data"), "{refusal}");

    let member = Member::join(database).await;
    assert_populated(&member.store).await;
    if member.store.is_shared {
        assert!(
            copy(&here, &to, Purpose::Move)
                .await
                .unwrap_err()
                .to_string()
                .contains("stop it first")
        );
    }
    member.store.leave(&member.fence).await.unwrap();
    assert!(
        copy(&from, &here, Purpose::Move).await.unwrap_err().to_string().contains("has been used")
    );
    copy(&here, &to, Purpose::Move).await.unwrap();
    assert!(member.store.join(&host("late")).await.is_err());
    assert_eq!(dump(&last).await, dump(&first).await);
    assert_eq!(Member::join(&last).await.store.id_floor(), 0);
}

pub async fn a_backup_is_one_moment(database: &Database) {
    let (member, is_over) = (Member::join(database).await, Cell::new(false));
    let backup = Database::start(Kind::Sqlite).await.unwrap();
    let step = |offset: i64| {
        deliver(message(offset, "x")).into_iter().chain([put(&offset.to_string(), "1")])
    };
    member.commit("q", (1..=5000).flat_map(step)).await;
    let (here, file) = (location(&database.url()), location(&backup.url()));
    let load = async {
        for offset in (5001..).take_while(|_| !is_over.get()) {
            member.commit("q", step(offset)).await;
        }
    };
    tokio::join!(load, async {
        copy(&here, &file, Purpose::Backup).await.unwrap();
        is_over.set(true);
    });
    let counts = ["messages", "deliveries", "state"]
        .map(|table| format!("SELECT COUNT(*) FROM {table}"))
        .join(" UNION ");
    let counted = backup.sql(&counts).await.unwrap();
    assert!(counted.len() == 1 && counted != database.sql(&counts).await.unwrap(), "{counted:?}");

    member.store.leave(&member.fence).await.unwrap();
    copy(&file, &here, Purpose::Restore).await.unwrap();
    assert_eq!(database.sql(&counts).await.unwrap(), counted);
    member.store.join(&host("host")).await.unwrap();
    assert!(member.store.id_floor() > 1 << 32);
}
