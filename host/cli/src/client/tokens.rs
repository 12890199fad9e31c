//! `stagehost token create`, `list` and `revoke`, and `stagehost audit`.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use stagehost_api::admin::*;
use stagehost_server::Role;

use super::{Connection, at_most};
use crate::terminal::{self, Consent, brief, line, report, table};

#[derive(Subcommand)]
pub enum Command {
    /// Make a token, and print it. It cannot be shown again.
    Create {
        /// The audit log goes by it.
        name: String,
        /// What it may do. Every role includes read.
        #[arg(long = "role", value_name = "ROLE", required = true, value_delimiter = ',', value_parser = Role::ALL.map(Role::word))]
        roles: Vec<String>,
        /// Limit it to this queue or other scope. A * stands for any text.
        #[arg(long = "queue", visible_alias = "scope", value_name = "QUEUE")]
        queues: Vec<String>,
        /// How long it lasts, as in 90d [default: until it is revoked].
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        expires: Option<Duration>,
    },
    /// Show the named tokens.
    List,
    /// End a token and its sessions, on every host.
    Revoke {
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub struct Audit {
    /// Only what this token or user did.
    #[arg(long)]
    actor: Option<String>,
    /// Only calls of this method, such as Deploy.
    #[arg(long)]
    action: Option<String>,
    /// The most to show; 0 for all.
    #[arg(long, default_value_t = 50)]
    limit: usize,
}

impl Command {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        let mut admin = daemon.client.admin();
        match self {
            Self::Create { name, roles, queues, expires } => {
                for queue in queues.iter().filter(|queue| !queue.contains('*')) {
                    if let Err(error) = super::names::check_scope(daemon, "", queue).await {
                        terminal::remark(&line(&format!("For now, {error}")));
                    }
                }
                let lifetime_ms =
                    expires.map_or(0, |own| own.as_millis().clamp(1, i64::MAX as u128) as i64);
                let created = admin
                    .create_token(CreateTokenRequest { name, roles, scopes: queues, lifetime_ms })
                    .await?;
                report(daemon.as_json, created.get_ref(), || line(&created.get_ref().token))
            }
            Self::List => {
                let listed = admin.list_tokens(ListTokensRequest {}).await?.into_inner();
                let row = |own: &Token| {
                    let queues = if own.scopes.is_empty() {
                        "all".to_owned()
                    } else {
                        line(&own.scopes.join(" "))
                    };
                    let expires = if own.expires_at_ms == 0 {
                        "never".to_owned()
                    } else {
                        terminal::time(own.expires_at_ms)
                    };
                    [
                        line(&own.name),
                        line(&own.roles.join(" ")),
                        queues,
                        terminal::time(own.created_at_ms),
                        expires,
                    ]
                };
                report(daemon.as_json, &listed, || {
                    table(
                        ["NAME", "ROLES", "QUEUES", "CREATED", "EXPIRES"],
                        listed.tokens.iter().map(row),
                    )
                })
            }
            Self::Revoke { name, consent } => {
                consent.ask(&format!("Revoke the token `{name}`"))?;
                let revoked = admin.revoke_token(RevokeTokenRequest { name: name.clone() }).await?;
                report(daemon.as_json, revoked.get_ref(), || line(&format!("revoked {name}")))
            }
        }
    }
}

impl Audit {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        let ([actor, action], mut all) = (
            [self.actor, self.action].map(Option::unwrap_or_default),
            ListAuditResponse::default(),
        );
        let limit = at_most(self.limit);
        let mut request = ListAuditRequest { actor, action, ..Default::default() };
        while all.entries.len() < limit {
            request.limit = (limit - all.entries.len()).min(1000) as u32;
            let page =
                daemon.client.admin().list_audit(request.clone()).await?.into_inner().entries;
            let last = page.get(request.limit as usize - 1).map(|last| last.offset);
            all.entries.extend(page);
            let Some(last) = last else { break };
            request.before_offset = last;
        }
        let row = |own: &AuditEntry| {
            [
                terminal::time(own.at_ms),
                line(&own.actor),
                line(&own.action),
                brief(&own.detail, 160),
                brief(&own.error, 120),
            ]
        };
        report(daemon.as_json, &all, || {
            table(["TIME", "ACTOR", "ACTION", "DETAIL", "ERROR"], all.entries.iter().map(row))
        })
    }
}
