//! The merge queue, through a generated gRPC client.

use stagehost_api::gateway::*;
use stagehost_api::queue::{ExplainRequest, ExplainResponse, Standing};
use stagehost_api::{Change, Strategy};

use super::{Daemon, eventually, until};

fn queue_of(sqid: &str) -> String {
    sqid.rsplit_once('/').unwrap().0.to_owned()
}

impl Daemon {
    pub async fn try_land(
        &self,
        queue: &str,
        uris: &[&str],
        strategy: i32,
    ) -> tonic::Result<String> {
        let change = Some(Change { uris: uris.iter().map(|uri| uri.to_string()).collect() });
        Ok(self
            .client
            .gateway()
            .land(LandRequest { queue: queue.into(), change, strategy, ..Default::default() })
            .await?
            .into_inner()
            .sqid)
    }

    pub async fn land(&self, uri: &str) -> String {
        self.land_as(Strategy::Default, &[uri]).await
    }

    pub async fn land_as(&self, strategy: Strategy, uris: &[&str]) -> String {
        self.try_land(&self.scope, uris, strategy.into()).await.unwrap()
    }

    pub async fn land_each<const N: usize>(&self, uris: [&str; N]) -> [String; N] {
        let mut sqids = Vec::new();
        for uri in uris {
            sqids.push(self.land(uri).await);
        }
        sqids.try_into().unwrap()
    }

    pub async fn explain(&self) -> ExplainResponse {
        self.client
            .queue()
            .explain(ExplainRequest { queue: self.scope.clone() })
            .await
            .unwrap()
            .into_inner()
    }

    /// Waits for something to hold the whole queue, and returns the words.
    pub async fn notice(&self) -> String {
        eventually("a notice", async || self.explain().await.notices.pop()).await
    }

    pub async fn waits_for(&self, sqid: &str, words: &str) {
        let is_it = |own: &Standing| own.sqid == sqid && own.waits_for.contains(words);
        until(&format!("{sqid} to wait for {words}"), async || {
            self.explain().await.requests.iter().any(is_it)
        })
        .await;
    }

    /// Takes the options of `stagehost land`.
    pub async fn land_with(&self, options: &str) -> String {
        let queued: serde_json::Value =
            self.ok(&format!("land --json {options}")).await.parse().unwrap();
        queued["sqid"].as_str().unwrap().to_owned()
    }

    pub async fn cancel(&self, sqid: &str, reason: &str) {
        let request =
            CancelRequest { sqid: sqid.into(), reason: reason.into(), queue: queue_of(sqid) };
        self.client.gateway().cancel(request).await.unwrap();
    }

    pub async fn summary(&self, sqid: &str) -> RequestSummary {
        let request = GetRequestSummaryByIdRequest { sqid: sqid.into(), queue: queue_of(sqid) };
        self.client
            .gateway()
            .get_request_summary_by_id(request)
            .await
            .unwrap()
            .into_inner()
            .request
            .unwrap()
    }

    pub async fn status(&self, sqid: &str) -> String {
        self.summary(sqid).await.status
    }

    pub async fn history(&self, sqid: &str) -> Vec<HistoryEvent> {
        let request = GetRequestHistoryByIdRequest { sqid: sqid.into(), queue: queue_of(sqid) };
        self.client.gateway().get_request_history_by_id(request).await.unwrap().into_inner().events
    }

    /// Its statuses and events, in order.
    pub async fn story(&self, sqid: &str) -> Vec<String> {
        self.history(sqid).await.into_iter().map(|entry| entry.status + &entry.event).collect()
    }

    /// How often its history has a status or an event.
    pub async fn count(&self, sqid: &str, name: &str) -> usize {
        self.story(sqid).await.iter().filter(|entry| *entry == name).count()
    }

    pub async fn shows(&self, sqid: &str, name: &str) {
        until(&format!("{sqid} to show {name}"), async || self.count(sqid, name).await > 0).await;
    }

    pub async fn ended(&self, sqid: &str) -> RequestSummary {
        let ended = async || {
            Some(self.summary(sqid).await)
                .filter(|summary| merge_queue_model::is_terminal(&summary.status))
        };
        eventually(&format!("{sqid} to end"), ended).await
    }

    pub async fn ends_as(&self, sqid: &str, status: &str) -> RequestSummary {
        let summary = self.ended(sqid).await;
        assert_eq!(summary.status, status, "{summary:?}");
        summary
    }

    pub async fn lands(&self, sqid: &str) -> RequestSummary {
        self.ends_as(sqid, "landed").await
    }

    /// Waits for it to end in error, and returns the reason.
    pub async fn fails(&self, sqid: &str) -> String {
        self.ends_as(sqid, "error").await.last_error
    }

    /// Waits for the summary of a request that is still in the queue to show an error.
    pub async fn held_back(&self, sqid: &str) -> String {
        let summary = eventually("a refusal", async || {
            Some(self.summary(sqid).await).filter(|s| !s.last_error.is_empty())
        })
        .await;
        assert_eq!(summary.status, "speculating");
        summary.last_error
    }
}
