//! Each transport against its real server. The names start with `brokers`, for `cargo xtask test brokers`.

mod brokers {
    mod channel;
    mod rabbitmq;
    mod redis;
    mod suite;
    mod webhooks;
}
