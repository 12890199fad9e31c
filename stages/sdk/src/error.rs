//! A delivery's rejection, as an error that `?` can return.

use std::fmt::Display;

use crate::bindings::stagehost::stage::types::Rejection;
use crate::{Code, Status, Subject};

pub type Result<T> = std::result::Result<T, Error>;

/// Drops the delivery's writes. Any error that can be displayed becomes one that is retried.
#[derive(Debug)]
pub struct Error(pub Rejection);

impl Error {
    pub fn retry(reason: impl Display) -> Self {
        Self(Rejection {
            reason: reason.to_string(),
            retry: true,
            subjects: Vec::new(),
            detail: None,
        })
    }

    /// For a fault that trying again cannot mend.
    pub fn dead_letter(reason: impl Display) -> Self {
        Self(Rejection { retry: false, ..Self::retry(reason).0 })
    }

    /// Names an entity at fault in the failure record.
    pub fn about(mut self, kind: &str, id: impl Display) -> Self {
        self.0.subjects.push(Subject { kind: kind.to_owned(), id: id.to_string() });
        self
    }
}

impl<E: Display> From<E> for Error {
    fn from(error: E) -> Self {
        Self::retry(error)
    }
}

impl Status {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string(), details: Vec::new() }
    }
}

impl From<Error> for Status {
    fn from(Error(rejection): Error) -> Self {
        Self::new(Code::Internal, rejection.reason)
    }
}
