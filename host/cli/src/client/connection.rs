//! Finds the daemon, and asks it for what a command line leaves out: the scope, the queue or the requests.

use std::error::Error;

use anyhow::{Context, Result, anyhow, bail};
use stagehost_api::admin::{GetWiringRequest, WhoAmIRequest};
use stagehost_api::gateway::{ListQueuesRequest, ListRequest, RequestSummary};
use stagehost_api::{Client, Trust};

use super::{Recent, RequestId, at_most};
use crate::config::{self, Config};
use crate::data::Data;
use crate::{Global, terminal};

pub struct Connection {
    pub client: Client,
    pub as_json: bool,
}

impl Connection {
    pub fn open(global: &Global) -> Result<Self> {
        let given = config::optional_secret("SQ_TOKEN")?;
        let (address, token, mut trust) = match &global.addr {
            // The local token is never sent to an address that the configuration does not name.
            Some(address) => (
                address.clone(),
                given.context("with --addr, put the daemon's token in SQ_TOKEN")?,
                Trust::default(),
            ),
            None => {
                let config =
                    Config::read(&global.config).map_err(|error| match global.config.exists() {
                        true => anyhow!(
                            "{error:#}\nMeanwhile, reach the daemon with --addr and SQ_TOKEN."
                        ),
                        false => error,
                    })?;
                let data = || Data::open(&config.data);
                let address = if config.listen.ends_with(":0") {
                    data()?.address()?
                } else {
                    config.listen.clone()
                };
                let (address, trust) = config.reach(&address)?;
                (address, given.map_or_else(|| data()?.token(), Ok)?, trust)
            }
        };
        trust.ca = global.ca.as_deref().map(config::read).transpose()?.or(trust.ca);
        Ok(Self {
            client: Client::trusting(&address, &token, &trust).map_err(anyhow::Error::msg)?,
            as_json: global.json,
        })
    }

    /// Without one given, it is the pipeline's only scope or `main`; or `default` if it declares none.
    pub(super) async fn scope(&self, pipeline: &str, given: Option<String>) -> Result<String> {
        if let Some(scope) = given {
            return Ok(scope);
        }
        let wiring = self.client.admin().get_wiring(GetWiringRequest {}).await?.into_inner();
        match wiring
            .pipelines
            .into_iter()
            .find(|own| own.name == pipeline)
            .filter(|own| !own.scopes.is_empty())
        {
            Some(own) => usual(own.scopes, "scope"),
            None => Ok("default".to_owned()),
        }
    }

    pub(super) async fn queues(&self) -> Result<Vec<String>> {
        let queues =
            self.client.gateway().list_queues(ListQueuesRequest {}).await?.into_inner().queues;
        Ok(queues.into_iter().map(|queue| queue.name).collect())
    }

    pub async fn queue(&self, given: Option<String>) -> Result<String> {
        if let Some(queue) = given {
            return Ok(queue);
        }
        usual(self.own_queues().await?, "queue")
    }

    /// Those that the token is limited to, or else all.
    pub(super) async fn own_queues(&self) -> Result<Vec<String>> {
        let (mut names, caller) =
            (self.queues().await?, self.client.admin().who_am_i(WhoAmIRequest {}).await?);
        if names.iter().any(|name| caller.get_ref().scopes.contains(name)) {
            names.retain(|name| caller.get_ref().scopes.contains(name));
        }
        Ok(names)
    }

    /// A bare number means that request of the queue.
    pub(super) async fn request_id(
        &self,
        request: String,
        queue: Option<String>,
    ) -> Result<RequestId> {
        Ok(match request.rsplit_once('/') {
            Some((own, _)) => RequestId { queue: queue.unwrap_or(own.to_owned()), sqid: request },
            None => {
                let queue = self.queue(queue).await?;
                RequestId { sqid: format!("{queue}/{request}"), queue }
            }
        })
    }

    /// Newest first.
    pub(super) async fn recent(&self, recent: &Recent) -> Result<Vec<RequestSummary>> {
        let limit = at_most(recent.limit.unwrap_or(0));
        let since_ms =
            recent.since.map(|since| i64::try_from(since.as_millis()).unwrap_or(i64::MAX));
        let mut request = ListRequest {
            queue: self.queue(recent.queue.clone()).await?,
            received_at_or_after_ms: since_ms
                .map_or(0, |since_ms| terminal::now_ms().saturating_sub(since_ms)),
            received_before_ms: i64::MAX,
            ..ListRequest::default()
        };
        let mut found = Vec::new();
        loop {
            request.page_size = (limit - found.len()).min(200) as i32;
            let page = self.client.gateway().list(request.clone()).await?.into_inner();
            found.extend(page.requests);
            if page.next_page_token.is_empty() || found.len() >= limit {
                return Ok(found);
            }
            request.page_token = page.next_page_token;
        }
    }
}

fn usual(mut names: Vec<String>, kind: &str) -> Result<String> {
    match names.len() {
        0 => bail!("the daemon has no {kind}; add one to stagehost.toml"),
        1 if !names[0].contains('*') => Ok(names.remove(0)),
        _ if names.iter().any(|name| name == "main") => Ok("main".to_owned()),
        _ => bail!("there are several {kind}s; pass --{kind} with one of: {}", names.join(", ")),
    }
}

/// A status with a source came from the connection, not from the daemon.
pub fn explain(status: &tonic::Status) -> String {
    match std::iter::successors(status.source(), |error| (*error).source()).last() {
        Some(cause) => format!(
            "cannot reach the daemon ({cause}); start it with `stagehost run`, or pass --addr"
        ),
        None => status.message().to_owned(),
    }
}
