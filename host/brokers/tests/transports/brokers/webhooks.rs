use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Router;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use base64::prelude::{BASE64_STANDARD, Engine};
use stagehost_brokers::webhook::{Inlet, Outlet, Refusal, Secrets};
use stagehost_brokers::{Broker, Parcel, Receipt, label};
use stagehost_testbed::{scratch, write_certificates};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::suite::{Pair, conform, parcel};

const KEY: &str = "a key of thirty-two bytes, test!";

fn secrets(keys: &[&str]) -> Secrets {
    let all: Vec<_> =
        keys.iter().map(|key| format!("whsec_{}", BASE64_STANDARD.encode(key))).collect();
    Secrets::parse(&all.join(" ")).unwrap()
}

/// A slow request's receipt comes with a later submit.
async fn answer_to(outlet: &mut Outlet, parcel: &Parcel) -> Receipt {
    loop {
        match outlet.submit(std::slice::from_ref(parcel)).await.remove(0) {
            Receipt::NotTried => {}
            receipt => return receipt,
        }
    }
}

/// Returns its URL and its CA.
async fn serve_over_tls(router: Router) -> (String, Vec<u8>) {
    let folder = scratch().unwrap();
    write_certificates(folder.path()).unwrap();
    let read = |file| std::fs::read(folder.path().join(file)).unwrap();
    let certificate = CertificateDer::from_pem_slice(&read("cert.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_slice(&read("key.pem")).unwrap();
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key);
    let (acceptor, bind) =
        (TlsAcceptor::from(Arc::new(config.unwrap())), || TcpListener::bind("127.0.0.1:0"));
    let (plain, secure) = (bind().await.unwrap(), bind().await.unwrap());
    let (inner, port) = (plain.local_addr().unwrap(), secure.local_addr().unwrap().port());
    tokio::spawn(axum::serve(plain, router.layer(DefaultBodyLimit::disable())).into_future());
    tokio::spawn(async move {
        while let Ok((client, _)) = secure.accept().await {
            let acceptor = acceptor.clone();
            tokio::spawn(async move {
                let mut server = TcpStream::connect(inner).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                copy_bidirectional(&mut acceptor.accept(client).await?, &mut server).await
            });
        }
    });
    (format!("https://localhost:{port}/?token=hidden"), read("ca.pem"))
}

#[tokio::test]
async fn conforms_over_tls_while_a_secret_is_replaced() {
    let inlet = Arc::new(Inlet::new(secrets(&[KEY])));
    let receiver = Arc::new(inlet.channel.clone());
    let take = async move |headers: HeaderMap, body: Bytes| {
        inlet.channel.hand_over(inlet.verify(&headers, &body).unwrap()).await.unwrap()
    };
    let (url, ca) = serve_over_tls(Router::new().route("/", post(take))).await;
    let sender = Arc::new(Outlet::new(&url, Some(&ca), secrets(&[&"new".repeat(8), KEY])).unwrap());
    conform(Pair { sender, receiver, carries_ids: true, carries_labels: false }).await;

    let receipt =
        answer_to(&mut Outlet::new(&url, None, secrets(&[KEY])).unwrap(), &parcel(0, "")).await;
    let Receipt::Away(why) = &receipt else { panic!("{receipt:?}") };
    assert!(why.0.contains("UnknownIssuer") && !why.0.contains("hidden"), "{why}");
}

#[tokio::test]
async fn only_a_fault_of_the_message_is_fatal() {
    let answer = async |body: String| {
        (StatusCode::from_bytes(body.as_bytes()).unwrap(), [("location", "/")])
    };
    let (url, ca) = serve_over_tls(Router::new().route("/", post(answer))).await;
    let mut outlet = Outlet::new(&url, Some(&ca), secrets(&[KEY])).unwrap();
    for (statuses, expected) in [
        ("200 202 204", "Taken"),
        ("301 307 401 403 404 405 429 502 503 504", "Away"),
        ("408 409 500 501", "Transient"),
        ("400 410 413 415 422", "Fatal"),
    ] {
        for status in statuses.split(' ') {
            let receipt = answer_to(&mut outlet, &parcel(status.parse().unwrap(), status)).await;
            assert!(format!("{receipt:?}").starts_with(expected), "{status}: {receipt:?}");
        }
    }
}

#[tokio::test]
async fn a_signature_from_openssl_is_taken_and_nothing_else() {
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
    let signed = |id: &str, at: u64, key: &str| {
        let script = r#"printf %s "$0" | openssl dgst -sha256 -hmac "$1" -binary"#;
        let mac = std::process::Command::new("sh")
            .args(["-c", script, &format!("one.{at}.{{}}"), key])
            .output();
        let signature = format!("v1a,AAAA v1,{}", BASE64_STANDARD.encode(mac.unwrap().stdout));
        let pairs = [
            ("webhook-id", id),
            ("webhook-timestamp", &at.to_string()),
            ("webhook-signature", &signature),
            (label::SCOPE, "x"),
        ];
        HeaderMap::from_iter(
            pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
        )
    };
    let inlet = Inlet::new(secrets(&[KEY]));
    let taken = inlet.verify(&signed("one", now, KEY), b"{}").unwrap();
    assert_eq!((taken.id.as_deref(), taken.labels.len()), (Some("one"), 0));
    for (headers, body, refusal) in [
        (signed("one", now, KEY), "{ }", Refusal::Forged),
        (signed("two", now, KEY), "{}", Refusal::Forged),
        (signed("one", now, "another"), "{}", Refusal::Forged),
        (signed("one", now - 3600, KEY), "{}", Refusal::Stale),
        (signed("one", now + 3600, KEY), "{}", Refusal::Stale),
        (HeaderMap::new(), "{}", Refusal::Unsigned("webhook-id")),
    ] {
        assert_eq!(inlet.verify(&headers, body.as_bytes()), Err(refusal));
    }
    assert!(["", "whsec_c2hvcnQ=", "not base64!"].iter().all(|text| Secrets::parse(text).is_err()));
}

#[tokio::test]
async fn a_message_that_hangs_or_chokes_the_receiver_holds_up_no_other_partition() {
    let (release, released) = tokio::sync::watch::channel(false);
    let (seen, mut bodies) = tokio::sync::mpsc::unbounded_channel();
    let answer = async move |body: String| {
        seen.send(body.clone()).unwrap();
        released.clone().wait_for(|is_released| *is_released || body != "hangs").await.unwrap();
        if body == "chokes" { StatusCode::BAD_GATEWAY } else { StatusCode::OK }
    };
    let (url, ca) = serve_over_tls(Router::new().route("/", post(answer))).await;
    let mut outlet = Outlet::new(&url, Some(&ca), secrets(&[KEY])).unwrap();
    let (stuck, mut other) = ([parcel(0, "hangs"), parcel(1, "behind")], parcel(2, "other"));
    other.labels.insert(label::PARTITION.into(), "other".into());
    for _ in 0..2 {
        assert_eq!(outlet.submit(&stuck).await, [Receipt::NotTried, Receipt::NotTried]);
    }
    assert_eq!(bodies.recv().await.unwrap(), "hangs");
    assert_eq!(answer_to(&mut outlet, &other).await, Receipt::Taken);
    release.send_replace(true);
    for parcel in &stuck {
        assert_eq!(answer_to(&mut outlet, parcel).await, Receipt::Taken);
    }
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| bodies.try_recv().ok())), ["other", "behind"]);

    // Alone it could be an outage, however often it fails.
    for others_pass in [false, false, false, true, true] {
        assert!(matches!(answer_to(&mut outlet, &parcel(3, "chokes")).await, Receipt::Away(_)));
        if others_pass {
            assert_eq!(answer_to(&mut outlet, &other).await, Receipt::Taken);
        }
    }
    assert!(matches!(answer_to(&mut outlet, &parcel(3, "chokes")).await, Receipt::Transient(_)));
}
