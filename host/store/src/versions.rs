//! Components, the versions that each stage runs, and the history of deploys.

use crate::counters::{self, DEPLOYS};
use crate::db::{Row, sql, values};
use crate::{Deploy, Error, Result, Store};

const PART_BYTES: usize = 1 << 20;

const DEPLOY_COLUMNS: &str =
    "pipeline, stage, number, action, digest, version, actor, at_ms, reason";

/// Changes to what runs, which are stored together or not at all.
#[derive(Default)]
pub struct Release<'a> {
    /// One above that of the last release, on which these changes build.
    pub number: i64,
    /// By digest.
    pub components: Vec<(&'a str, &'a [u8])>,
    /// The digests that no stage can go back to any more.
    pub unused: Vec<String>,
    /// Each pipeline, stage, and JSON of its versions.
    pub stages: Vec<(String, String, String)>,
    /// Each pipeline, and JSON of its definition.
    pub pipelines: Vec<(String, String)>,
    pub history: Vec<Deploy>,
}

impl Store {
    /// Fails with [`Error::Outdated`] if another release has taken its number.
    pub async fn release(&self, release: &Release<'_>) -> Result<()> {
        let mut db = self.pools.writes.begin().await?;
        if counters::advance(&mut db, DEPLOYS).await? != release.number {
            return Err(Error::Outdated);
        }
        let mut parts = Vec::new();
        for &(digest, wasm) in &release.components {
            let numbered = (0_i64..).zip(wasm.chunks(PART_BYTES));
            parts.extend(numbered.map(|(number, bytes)| values![digest, number, bytes]));
        }
        let keep = db.dialect.on_conflict("digest, part", &[]);
        db.insert("components (digest, part, bytes)", &keep, &parts).await?;
        let unused: Vec<_> = release.unused.iter().map(Into::into).collect();
        db.for_each_in(sql!("DELETE FROM components WHERE digest"), &unused).await?;

        let stages: Vec<_> = release
            .stages
            .iter()
            .map(|(pipeline, stage, json)| values![pipeline, stage, json])
            .collect();
        let replace = db.dialect.on_conflict("pipeline, stage", &["versions"]);
        db.insert("stages (pipeline, stage, versions)", &replace, &stages).await?;

        let pipelines: Vec<_> =
            release.pipelines.iter().map(|(pipeline, json)| values![pipeline, json]).collect();
        let replace = db.dialect.on_conflict("pipeline", &["definition"]);
        db.insert("pipelines (pipeline, definition)", &replace, &pipelines).await?;

        let history = release.history.iter().map(|deploy| {
            let Deploy { pipeline, stage, number, action, digest, version, actor, at_ms, reason } =
                deploy;
            values![pipeline, stage, *number, action, digest, version, actor, *at_ms, reason]
        });
        let history: Vec<_> = history.collect();
        db.insert(&format!("deploys ({DEPLOY_COLUMNS})"), "", &history).await?;
        db.commit().await
    }

    /// Fails unless the disk has room for this many bytes.
    pub async fn check_room(&self, bytes: usize) -> Result<()> {
        const BALLAST: &str = "ballast";
        // Varied, or the database would compress it to nothing.
        let noise = |n: u64| (n.wrapping_mul(n).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
        let part: Vec<u8> = (0..PART_BYTES as u64).map(noise).collect();
        let parts: Vec<_> = (0..bytes.div_ceil(PART_BYTES) as i64)
            .map(|number| values![BALLAST, number, &part[..]])
            .collect();
        let mut db = self.pools.writes.begin().await?;
        let keep = db.dialect.on_conflict("digest, part", &[]);
        db.insert("components (digest, part, bytes)", &keep, &parts).await?;
        db.commit().await?;
        let remove = sql!("DELETE FROM components WHERE digest = ?", BALLAST);
        self.pools.writes.get().await?.execute(remove).await.map(drop)
    }

    /// Empty if there is no such component.
    pub async fn component(&self, digest: &str) -> Result<Vec<u8>> {
        let parts = sql!("SELECT bytes FROM components WHERE digest = ? ORDER BY part", digest);
        let read = |row: &mut Row| Ok(row.bytes()?.unwrap_or_default().to_vec());
        Ok(self.pools.reads.get().await?.all(parts, read).await?.concat())
    }

    /// Each pipeline, stage, and JSON of its versions.
    pub async fn stages(&self) -> Result<Vec<(String, String, String)>> {
        let stages = sql!("SELECT pipeline, stage, versions FROM stages");
        let mut db = self.pools.reads.get().await?;
        db.all(stages, |row| Ok((row.text()?, row.text()?, row.text()?))).await
    }

    pub async fn definition(&self, pipeline: &str) -> Result<Option<String>> {
        let definition = sql!("SELECT definition FROM pipelines WHERE pipeline = ?", pipeline);
        self.pools.reads.get().await?.first(definition, Row::text).await
    }

    /// Newest first.
    pub async fn deploys(&self, pipeline: &str, stage: &str, limit: u32) -> Result<Vec<Deploy>> {
        let deploys = sql!(
            "SELECT {DEPLOY_COLUMNS} FROM deploys WHERE pipeline = ? AND stage = ? ORDER BY number DESC LIMIT ?",
            pipeline,
            stage,
            limit
        );
        let mut db = self.pools.reads.get().await?;
        db.all(deploys, |row| {
            Ok(Deploy {
                pipeline: row.text()?,
                stage: row.text()?,
                number: row.int()?,
                action: row.text()?,
                digest: row.text()?,
                version: row.text()?,
                actor: row.text()?,
                at_ms: row.int()?,
                reason: row.text()?,
            })
        })
        .await
    }
}
