//! Mistakes in `[bridges]`. Nothing here connects to anything.

use super::{SECRET, receiving, relay, sending};
use crate::support::*;

#[tokio::test]
async fn mistakes_come_in_one_report_that_shows_no_password() {
    let redis = "url = 'redis://:hush@127.0.0.1:1'\n";
    let (amqp, hooks) = (redis.replace("redis", "amqp"), "secret_env = 'SECRET'\n");
    let stream = format!("{redis}stream = 's'\n");
    let cases = [
        (sending(""), "set `url` or `url_env`"),
        (sending("url = 'kafka://hush@127.0.0.1:1'"), "its URL must start with amqp://"),
        (
            sending("url = 'amqp://me:hush/x@127.0.0.1:1'\nqueue = 'q'"),
            "its URL or its `ca` is not usable",
        ),
        (sending("url_env = 'UNSET_BROKER'"), "the variable UNSET_BROKER is not set"),
        (sending(redis), "name the Redis key in either `list` or `stream`"),
        (sending(&format!("{redis}list = 'l'")), "a list carries only bodies"),
        (sending(&format!("{stream}queue = 'q'")), "`queue` means nothing to this kind of bridge"),
        (sending(&format!("{stream}scope = 's'")), "`scope` means nothing to this kind of bridge"),
        (
            sending(&format!("{stream}encoding = 'jsno'")),
            "there is no encoding `jsno`; did you mean `json`?",
        ),
        (sending(&format!("{stream}ca = 'stagehost.toml'")), "`ca` needs a URL with TLS"),
        (
            sending(&format!("{stream}instead_of = 'runway'")),
            "`instead_of` names `runway`, which gets nothing",
        ),
        (sending(&format!("{stream}receive = ['third']")), "it goes one way"),
        (sending(&stream).replace("second", "first"), "`relay` does not export `first`"),
        (
            sending(&stream).replace("'relay'", "'rely'"),
            "there is no pipeline `rely`; did you mean `relay`?",
        ),
        (
            receiving("second", &format!("{redis}stream = 'loop'\nfresh = '1s'")),
            "`fresh` means nothing",
        ),
        (
            sending(&format!("{redis}stream = 'loop'")),
            "`b14` would bring what it sends back onto the same topic",
        ),
        (sending(&amqp), "name the `exchange` or the `queue` to send to"),
        (
            sending(&format!("{amqp}queue = '{}'", "q".repeat(256))),
            "an exchange's or a queue's name has 1 to 255 bytes",
        ),
        (sending("url = 'http://127.0.0.1:1/hush'"), "webhooks are signed; set `secret_env`"),
        (
            receiving("third", "secret_env = 'SHORT'"),
            "SHORT: a secret is 24 or more bytes in base64",
        ),
        (receiving("third', 'fourth", hooks), "nothing would tell its topics apart"),
        (
            receiving("third", &format!("{hooks}scope_field = 'shop'")),
            "chain.Hop has no string or integer field `shop`",
        ),
        (receiving("thrid", hooks), "the contract has no topic `thrid`; did you mean `third`?"),
    ];
    let name = |(place, (table, _)): (usize, &(String, _))| {
        format!("[bridges.b{place}{}", &table[table.find(']').unwrap()..])
    };
    let (daemon, tables) =
        (Daemon::stopped(), cases.iter().enumerate().map(name).collect::<String>());
    daemon.configure(&format!(
        "{}{tables}[commands.build]\nrun = 'true'\npass_env = ['SECRET']",
        relay()
    ));
    let output =
        stagehost(&daemon.path(""), &["check"], &[("SECRET", SECRET), ("SHORT", "hush")]).await;
    for (place, (_, problem)) in cases.iter().enumerate() {
        assert_has(&output.stderr, &format!("[bridges.b{place}]: {problem}"));
    }
    assert_has(&output.stderr, "`pass_env` would show SECRET to untested code");
    assert!(output.code == 1 && !output.stderr.contains("hush"), "{}", output.stderr);
}
