//! Write a Stagehost stage in Rust.
//!
//! `stagehost plugin new NAME --lang rust` makes a project that uses this crate. In it [`contract!`]
//! generates the contract's types, and [`stage!`] exports a function as the stage. Built natively,
//! state, settings, logs and metrics are kept in memory: see [`testing`].

mod context;
mod error;
#[cfg(feature = "http")]
pub mod http;
mod macros;
pub mod settings;
pub mod state;
#[cfg(not(target_family = "wasm"))]
pub mod testing;

#[cfg(target_family = "wasm")]
use bindings::stagehost::stage as host;
pub use bindings::stagehost::stage::types::{
    Call, Code, Delivery, Envelope, Failure, Shape, Status, Subject,
};
pub use bindings::stagehost::stage::{commands, git};
pub use context::{Context, Outcome};
pub use error::{Error, Result};
pub use host::{log, metrics};
#[cfg(not(target_family = "wasm"))]
use testing::host;
#[doc(hidden)]
pub use wit_bindgen;

#[doc(hidden)]
#[allow(unsafe_code, clippy::too_many_arguments, reason = "generated")]
pub mod bindings {
    wit_bindgen::generate!({ path: "wit", world: "imports", generate_unused_types: true });
}
