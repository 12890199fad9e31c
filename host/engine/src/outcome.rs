//! What came of an invocation, checked, so that a delivery and a call can be treated alike.

use std::time::Duration;

use prost_reflect::DynamicMessage;
use stagehost_contract::{Registry, StageWiring};
use stagehost_runtime::{Code, Decision, Fault, Outgoing, Rejection, Reply, Status};

use crate::Error;
use crate::message::{Publish, clip};
use crate::meters::Ending;

pub(crate) enum Outcome {
    /// Its writes commit.
    Done(Done),
    Rejected(Rejection),
    /// A call's own refusal.
    Refused(Status),
    Failed(Fault),
}

#[derive(Default)]
pub(crate) struct Done {
    pub publishes: Vec<Publish>,
    pub hold: Option<(Duration, String)>,
    pub response: Option<DynamicMessage>,
}

/// What an answer is checked against.
pub(crate) struct Rules<'a> {
    pub registry: &'a Registry,
    pub stage: &'a StageWiring,
    pub now_ms: i64,
}

impl Rules<'_> {
    pub fn of_delivery(&self, decided: Result<Decision, Fault>) -> Outcome {
        match decided {
            Ok(Decision::Publish(publishes)) => self.done(publishes, Done::default()),
            Ok(Decision::Hold { delay_ms, reason, publishes }) => {
                let hold = Some((Duration::from_millis(delay_ms.into()), reason));
                self.done(publishes, Done { hold, ..Done::default() })
            }
            Ok(Decision::Reject(rejection)) => Outcome::Rejected(rejection),
            Err(fault) => Outcome::Failed(fault),
        }
    }

    pub fn of_call(&self, replied: Result<Result<Reply, Status>, Fault>) -> Outcome {
        match replied {
            Ok(Ok(Reply { response, publishes })) => {
                self.done(publishes, Done { response: Some(response), ..Done::default() })
            }
            Ok(Err(status)) => Outcome::Refused(status),
            Err(fault) => Outcome::Failed(fault),
        }
    }

    fn done(&self, outgoing: Vec<Outgoing>, done: Done) -> Outcome {
        let (most, mib) = (self.stage.manifest.most_publishes, self.stage.manifest.output_mib);
        let checked = || {
            if outgoing.len() > most as usize {
                return Err(format!(
                    "it may publish at most {most} messages at once; raise `most_publishes` if that is right"
                ));
            }
            let publishes = outgoing
                .into_iter()
                .map(|outgoing| Publish::new(self.registry, outgoing, self.now_ms));
            let publishes: Vec<_> = publishes.collect::<Result<_, _>>()?;
            if publishes.iter().map(|publish| publish.message.size()).sum::<usize>()
                > (mib as usize) << 20
            {
                return Err(format!(
                    "it may publish at most {mib} MiB at once; raise `output_mib` if that is right"
                ));
            }
            Ok(Done { publishes, ..done })
        };
        checked().map_or_else(|reason| Outcome::Failed(Fault::Failed(reason)), Outcome::Done)
    }
}

impl Outcome {
    pub fn ending(&self) -> Ending {
        match self {
            Self::Done(Done { hold: None, .. }) => Ending::Done,
            Self::Done(_) | Self::Failed(Fault::Outdated(_)) => Ending::Held,
            Self::Rejected(_) | Self::Refused(_) => Ending::Rejected,
            Self::Failed(_) => Ending::Failed,
        }
    }

    /// The words of a failure that another version might not have. A deliberate refusal is none.
    pub fn error(&self) -> Option<String> {
        match self {
            Self::Failed(fault) => Some(fault.to_string()),
            Self::Rejected(rejection) if rejection.retry => Some(rejection.reason.clone()),
            Self::Refused(status) if matches!(status.code, Code::Internal | Code::Unknown) => {
                Some(status.message.clone())
            }
            _ => None,
        }
    }

    /// As a caller gets it.
    pub fn into_reply(self) -> Result<(DynamicMessage, Vec<Publish>), Error> {
        match self {
            Self::Done(Done { response: Some(response), publishes, .. }) => {
                Ok((response, publishes))
            }
            Self::Refused(status) => Err(Error::Status(status)),
            Self::Failed(fault @ Fault::Outdated(_)) => {
                Err(Error::Unimplemented(fault.to_string()))
            }
            other => Err(Error::Failed(clip(&other.error().unwrap_or_default()))),
        }
    }
}
