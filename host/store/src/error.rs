//! What can go wrong, sorted by what the engine does about it.

use std::io::ErrorKind;
use std::time::Duration;

use sqlx::postgres::PgDatabaseError;

use crate::db::dialect::{self, Cause};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", words(.0))]
    Sql(sqlx::Error),
    #[error("it gave no answer for {0:?}")]
    Silent(Duration),
    #[error("this host's leases have lapsed")]
    Fenced,
    #[error("another host changed the stages at the same moment")]
    Outdated,
    /// Trying again will not help. The words say what will.
    #[error("{0}")]
    Unfit(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// PostgreSQL's own form ends with a line of its source, which reads as if it were the configuration's.
fn words(error: &sqlx::Error) -> String {
    let Some(own) =
        error.as_database_error().and_then(|own| own.try_downcast_ref::<PgDatabaseError>())
    else {
        return error.to_string();
    };
    let is_pooled = matches!(own.code(), "42P05" | "26000");
    let fix = "; put the pooler in session mode, or raise its max_prepared_statements";
    format!("{}{}", own.message(), if is_pooled { fix } else { "" })
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl Error {
    /// Whether the database itself is in trouble, rather than refusing these particular rows.
    pub fn is_transient(&self) -> bool {
        self.cause() != Some(Cause::Rows)
    }

    /// Whether it is down or out of reach, as opposed to refusing this host.
    pub fn is_away(&self) -> bool {
        match self {
            // A file that is not there is a certificate, or a socket, that the URL names.
            Self::Sql(sqlx::Error::Io(error)) => {
                !self.is_about_tls()
                    && !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied)
            }
            Self::Silent(_) => true,
            _ => matches!(self.cause(), Some(Cause::Away | Cause::Deadlock)),
        }
    }

    pub fn is_about_tls(&self) -> bool {
        match self {
            // That is how a bad certificate shows.
            Self::Sql(sqlx::Error::Io(error)) => error.kind() == ErrorKind::InvalidData,
            _ => matches!(self, Self::Sql(sqlx::Error::Tls(_))),
        }
    }

    pub fn is_full(&self) -> bool {
        self.cause() == Some(Cause::Full)
    }

    pub(crate) fn cause(&self) -> Option<Cause> {
        match self {
            Self::Sql(sqlx::Error::Database(error)) => dialect::cause(error.as_ref()),
            _ => None,
        }
    }
}
