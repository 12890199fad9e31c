//! The daemon, and the commands that talk to it. `examples/embed.rs` runs one inside another program.

mod backup;
mod bridges;
mod check;
mod client;
mod command_line;
mod config;
mod daemon;
mod data;
mod demo;
mod doctor;
mod housekeeping;
mod init;
mod pipelines;
mod plugin;
mod simulate;
mod sources;
mod telemetry;
mod terminal;

pub use command_line::main;
use command_line::{Global, complain};
pub use config::Config;
pub use daemon::Daemon;
pub use stagehost_brokers as brokers;
