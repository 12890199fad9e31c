//! `stagehost hosts`.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use stagehost_api::admin::{EvictHostRequest, ListHostsRequest};

use super::Connection;
use crate::terminal::{Consent, elapsed, line, report, table};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Hosts {
    #[command(subcommand)]
    command: Option<Command>,
    /// Only those that have not renewed their leases for this long, as in 3s.
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    silent_for: Option<Duration>,
}

#[derive(Subcommand)]
enum Command {
    /// Free the shards of a host that is dead, without waiting for its leases to expire.
    Evict {
        /// Its name or its address.
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

impl Hosts {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        if let Some(Command::Evict { name, consent }) = self.command {
            consent.ask(&format!("Take the shards of {name}, which must really be dead"))?;
            let evicted =
                daemon.client.admin().evict_host(EvictHostRequest { name: name.clone() }).await?;
            return report(daemon.as_json, evicted.get_ref(), || line(&format!("evicted {name}")));
        }
        let mut listed = daemon.client.admin().list_hosts(ListHostsRequest {}).await?.into_inner();
        listed.hosts.retain(|host| {
            host.silent_ms as u128 >= self.silent_for.unwrap_or_default().as_millis()
        });
        let rows = listed.hosts.iter().flat_map(|host| {
            host.pipelines.iter().map(|own| {
                let shards = format!(
                    "{}{}",
                    own.shards,
                    if own.takes_shards { "" } else { ", standing aside" }
                );
                [
                    &host.name,
                    &host.address,
                    &elapsed(0, host.silent_ms),
                    &own.name,
                    &own.files,
                    &shards,
                ]
                .map(|cell| line(cell))
            })
        });
        report(daemon.as_json, &listed, || {
            table(["HOST", "ADDRESS", "SILENT", "PIPELINE", "FILES", "SHARDS"], rows)
        })
    }
}
