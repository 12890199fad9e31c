//! Tests of the real daemon, with real components, databases and git. Run them with `cargo xtask test`,
//! which builds the fixture components first.
//!
//! A name that starts with `s` and a number is that acceptance scenario, or in `hosts` and `outages`, up
//! to `s5`, a fault that other SQL queues have shipped. One with `m` or `p` is a fault of other merge
//! queues or plugin hosts.

mod authoring;
mod backups;
mod brokers;
mod builds;
mod cancellation;
mod chaos;
mod checkouts;
mod client;
mod crashes;
mod dashboard;
mod delivery;
mod faults;
mod forges;
mod gateway;
mod git;
mod hosts;
mod http;
mod landing;
mod loading;
mod model;
mod operating;
mod outages;
mod probation;
mod released;
mod reloading;
mod remotes;
mod routing;
mod runway;
mod sandbox;
mod scheduling;
mod speculation;
mod support;
mod swapping;
mod trials;
