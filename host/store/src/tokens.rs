//! Named tokens, and the dashboard's sessions. Only their digests are stored.

use crate::counters::{self, TOKENS, TOKENS_MADE};
use crate::db::{Connection, Row, Sql, sql, values};
use crate::{Result, Store};

const COLUMNS: &str = "name, digest, roles, scopes, created_at_ms, expires_at_ms";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub name: String,
    /// The SHA-256 of its secret, in hex.
    pub digest: String,
    pub roles: Vec<String>,
    /// Empty for all.
    pub scopes: Vec<String>,
    pub created_at_ms: i64,
    /// 0 for never.
    pub expires_at_ms: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Session {
    pub digest: String,
    /// That of the token that opened it.
    pub token_digest: String,
    pub expires_at_ms: i64,
}

impl Store {
    /// By name.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let list = |row: &mut Row| {
            serde_json::from_str(&row.text()?).map_err(|error| sqlx::Error::Decode(error.into()))
        };
        let mut db = self.pools.reads.get().await?;
        db.all(sql!("SELECT {COLUMNS} FROM tokens ORDER BY name"), |row| {
            Ok(Token {
                name: row.text()?,
                digest: row.text()?,
                roles: list(row)?,
                scopes: list(row)?,
                created_at_ms: row.int()?,
                expires_at_ms: row.int()?,
            })
        })
        .await
    }

    /// Returns false if the name is taken.
    pub async fn add_token(&self, token: &Token) -> Result<bool> {
        let Token { name, digest, roles, scopes, created_at_ms, expires_at_ms } = token;
        let mut db = self.begin_change().await?;
        if db.first(sql!("SELECT 1 FROM tokens WHERE name = ?", name), |_| Ok(())).await?.is_some()
        {
            return db.commit().await.and(Ok(false));
        }
        let [roles, scopes] = [roles, scopes].map(|list| serde_json::json!(list).to_string());
        let row = values![name, digest, &roles, &scopes, *created_at_ms, *expires_at_ms];
        db.insert(&format!("tokens ({COLUMNS})"), "", &[row]).await?;
        counters::advance(&mut db, TOKENS_MADE).await?;
        db.commit().await.and(Ok(true))
    }

    /// Returns whether there was one.
    pub async fn remove_token(&self, name: &str) -> Result<bool> {
        self.remove_one(sql!("DELETE FROM tokens WHERE name = ?", name)).await
    }

    pub async fn sessions(&self) -> Result<Vec<Session>> {
        let mut db = self.pools.reads.get().await?;
        db.all(sql!("SELECT digest, token_digest, expires_at_ms FROM sessions"), |row| {
            Ok(Session {
                digest: row.text()?,
                token_digest: row.text()?,
                expires_at_ms: row.int()?,
            })
        })
        .await
    }

    /// It ends those that have expired, and its token's oldest beyond `most`.
    pub async fn add_session(&self, session: &Session, most: u32, now_ms: i64) -> Result<()> {
        let Session { digest, token_digest, expires_at_ms } = session;
        let mut db = self.begin_change().await?;
        let own = sql!(
            "SELECT digest FROM sessions WHERE token_digest = ? ORDER BY expires_at_ms DESC",
            token_digest
        );
        let own = db.all(own, Row::text).await?;
        let surplus: Vec<_> = own.iter().skip(most as usize - 1).map(Into::into).collect();
        db.for_each_in(sql!("DELETE FROM sessions WHERE digest"), &surplus).await?;
        db.execute(sql!("DELETE FROM sessions WHERE expires_at_ms < ?", now_ms)).await?;
        let row = values![digest, token_digest, *expires_at_ms];
        db.insert("sessions (digest, token_digest, expires_at_ms)", "", &[row]).await?;
        db.commit().await
    }

    pub async fn remove_session(&self, digest: &str) -> Result<bool> {
        self.remove_one(sql!("DELETE FROM sessions WHERE digest = ?", digest)).await
    }

    async fn remove_one(&self, delete: Sql<'_>) -> Result<bool> {
        let mut db = self.begin_change().await?;
        let count = db.execute(delete).await?;
        db.commit().await.and(Ok(count > 0))
    }

    async fn begin_change(&self) -> Result<Connection> {
        let mut db = self.pools.writes.begin().await?;
        counters::advance(&mut db, TOKENS).await.and(Ok(db))
    }
}
