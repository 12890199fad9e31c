//! Keeps tokens, sessions and the audit log. The server decides what they mean.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use stagehost_store::{AuditEntry, Change, ScopeId, Session, Store, Token};

use crate::committer::Ticket;
use crate::message::{clip, clip_to};
use crate::tenure::Tenure;
use crate::{Engine, Error};

/// For each token. Opening another ends the oldest.
const MOST_SESSIONS: u32 = 100;
const LONGEST_NAME: usize = 255;
const LONGEST_DETAIL: usize = 64 << 10;

/// By digest. They are all in memory, so that a wrong token costs the database nothing.
#[derive(Default)]
pub struct Credentials {
    pub tokens: HashMap<String, Token>,
    pub sessions: HashMap<String, Session>,
    revision: i64,
}

#[derive(Default)]
pub(crate) struct Keyring(RwLock<Arc<Credentials>>);

/// An entry of the audit log, on its way to the database.
pub struct Audited {
    entry: AuditEntry,
    tenure: Arc<Tenure>,
    ticket: Ticket,
}

impl Keyring {
    /// `revision` was read before this call.
    pub async fn catch_up(&self, store: &Store, revision: i64) -> stagehost_store::Result<()> {
        if self.0.read().revision < revision {
            let tokens =
                store.tokens().await?.into_iter().map(|own| (own.digest.clone(), own)).collect();
            let sessions =
                store.sessions().await?.into_iter().map(|own| (own.digest.clone(), own)).collect();
            let mut current = self.0.write();
            if current.revision < revision {
                *current = Arc::new(Credentials { tokens, sessions, revision });
            }
        }
        Ok(())
    }
}

impl Engine {
    pub fn credentials(&self) -> Arc<Credentials> {
        self.shared.keyring.0.read().clone()
    }

    /// Returns false if the name is taken.
    pub async fn add_token(&self, token: &Token) -> Result<bool, Error> {
        self.changing_credentials(self.shared.store.add_token(token)).await
    }

    pub async fn remove_token(&self, name: &str) -> Result<bool, Error> {
        self.changing_credentials(self.shared.store.remove_token(name)).await
    }

    pub async fn add_session(&self, session: &Session) -> Result<(), Error> {
        self.changing_credentials(self.shared.store.add_session(
            session,
            MOST_SESSIONS,
            self.now_ms(),
        ))
        .await
    }

    pub async fn remove_session(&self, digest: &str) -> Result<bool, Error> {
        self.changing_credentials(self.shared.store.remove_session(digest)).await
    }

    async fn changing_credentials<T>(
        &self,
        change: impl Future<Output = stagehost_store::Result<T>>,
    ) -> Result<T, Error> {
        let (store, changed) = (&self.shared.store, change.await?);
        self.shared.keyring.catch_up(store, store.revisions().await?.tokens).await?;
        Ok(changed)
    }

    /// Notes a change that is about to be made. It commits no later than the deliveries that come after it.
    pub async fn audit(&self, actor: &str, action: &str, detail: &str) -> Result<Audited, Error> {
        let (clock, [actor, action]) =
            (&self.shared.clock, [actor, action].map(|own| clip_to(LONGEST_NAME, own)));
        let (at_ms, offset) = (clock.now_ms(), clock.offset());
        self.submit_entry(AuditEntry {
            offset,
            at_ms,
            actor,
            action,
            detail: clip_to(LONGEST_DETAIL, detail)
                + if detail.len() > LONGEST_DETAIL { "…" } else { "" },
            error: String::new(),
        })
        .await
    }

    /// Returns once the entry is durable, with the error if the change came to one.
    pub async fn confirm_audit(&self, audited: &Audited, error: Option<&str>) -> Result<(), Error> {
        if error.is_none() && audited.is_stored().await {
            return Ok(());
        }
        let entry = AuditEntry { error: clip(error.unwrap_or_default()), ..audited.entry.clone() };
        self.submit_entry(entry)
            .await?
            .is_stored()
            .await
            .then_some(())
            .ok_or_else(|| self.interrupted())
    }

    pub async fn shorten_audit(&self, kept: Duration) -> Result<(), Error> {
        Ok(self.shared.store.shorten_audit(self.offset_before(kept)).await?)
    }

    async fn submit_entry(&self, entry: AuditEntry) -> Result<Audited, Error> {
        let (_gate, tenure) = self.enter().await?;
        let nowhere = ScopeId { pipeline: Arc::default(), scope: Arc::default() };
        let ticket =
            tenure.committer.submit(&nowhere, vec![Change::Audit(entry.clone())], None).await;
        Ok(Audited { entry, ticket: ticket.map_err(|_| self.interrupted())?, tenure })
    }
}

impl Audited {
    async fn is_stored(&self) -> bool {
        self.tenure.committer.wait_for(self.ticket).await.is_ok()
    }
}
