//! One way to run a statement on any of the three databases.

mod connection;
pub(crate) mod dialect;
mod location;
mod pool;
mod row;
mod sql;

pub(crate) use connection::Connection;
pub use connection::Page;
pub use location::Location;
pub(crate) use pool::{Pool, Pools};
pub(crate) use row::Row;
pub(crate) use sql::{Sql, Value, sql, values};

/// The same code for each driver.
macro_rules! on_any {
    ($kind:ident, $subject:expr, |$own:ident| $body:expr) => {
        match $subject {
            $kind::Sqlite($own) => $body,
            $kind::MySql($own) => $body,
            $kind::Postgres($own) => $body,
        }
    };
}

use on_any;
