//! URLs and TLS.

use crate::*;

#[test]
fn a_remote_server_is_verified_unless_the_url_says_otherwise() {
    for (url, shown, is_verified) in [
        ("postgres://me:secret@db.example.com/app", "postgres://db.example.com:5432/app", true),
        (" mariadb://me:secret@db.example.com:33/app\n", "mysql://db.example.com:33/app", true),
        (
            "postgresql://me:s%40cret@localhost/app?host=db.example.com",
            "postgres://db.example.com:5432/app",
            true,
        ),
        (
            "postgres://me@db.example.com/app?sslmode=disable",
            "postgres://db.example.com:5432/app",
            false,
        ),
        (
            "mysql://me@db.example.com/app?ssl-mode=required",
            "mysql://db.example.com:3306/app",
            false,
        ),
        ("mysql://me@127.0.0.1/app", "mysql://127.0.0.1:3306/app", false),
        ("postgres://me@localhost/app?sslrootcert=ca.pem", "postgres://localhost:5432/app", true),
        ("sqlite:data/app.db", "data/app.db", false),
    ] {
        assert_eq!(
            (location(url).to_string().as_str(), location(url).is_verified()),
            (shown, is_verified)
        );
    }
}

#[test]
fn a_bad_url_is_refused_without_its_password() {
    for (url, expected) in [
        ("postgres://me:secret@host", "names no database"),
        ("postgres://me:12/secret@host/app", "percent-encode"),
        ("postgres://me:secret#1@host/app", "percent-encode"),
        ("postgres://me:secret@host/app?sslmode=yes", "yes"),
        ("postgres://me:secret@host/app?sslmod=verify-full", "an option that is none of: sslmode"),
        ("mysql://me:secret@host/app?sslrootcert=ca.pem", "an option that is none of: ssl-mode"),
        ("postgres://me:secret@host/app?statement-cache-capacity=0", "an option that is none of"),
        ("redis://me:secret@host/0", "no database that stagehost knows"),
        ("me:secret@tcp(host:3306)/app", "write it like"),
        ("sqlite::memory:", "names no SQLite file"),
    ] {
        let refusal = Location::parse(url, Path::new("")).err().unwrap();
        assert!(refusal.contains(expected) && !refusal.contains("secret"), "{url}: {refusal}");
    }
}

#[tokio::test]
async fn tls_checks_the_certificate_and_the_name() {
    for (kind, verify) in [
        (Kind::Postgres, "verify-full"),
        (Kind::MariaDb, "verify_identity"),
        (Kind::MySql, "verify_identity"),
    ] {
        if !kind.is_installed("the test of TLS") {
            continue;
        }
        let database = Database::start_with_tls(kind).await.unwrap();
        let (by_address, ca) = (
            format!("{}?sslmode={verify}", database.url()),
            format!("&ssl-ca={}", database.ca().display()),
        );
        let by_name = by_address.replace("127.0.0.1", "localhost");
        Member::join_as("host", &format!("{by_name}{ca}"), LEASE)
            .await
            .commit("q", [put("k", "1")])
            .await;
        for url in [by_name.clone(), format!("{by_address}{ca}")] {
            let refusal = Store::open(&location(&url), LEASE).await.err().unwrap();
            assert!(refusal.is_about_tls() && !refusal.is_away(), "{kind}: {refusal}");
        }
        let refusal =
            Store::open(&location(&format!("{by_name}{ca}").replace("sesame", "barley")), LEASE)
                .await;
        assert!(!refusal.err().unwrap().is_away());
    }
}
