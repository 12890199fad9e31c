//! The pipeline's settings, as Rust types.

use serde::de::DeserializeOwned;

use crate::Result;
use crate::host::settings as host;
pub use crate::host::settings::{declared_as, scopes};

/// This scope's settings. `None` if the pipeline declares its scopes and this is not one of them.
pub fn get<T: DeserializeOwned>() -> Result<Option<T>> {
    Ok(host::get().map(|json| serde_json::from_str(&json)).transpose()?)
}

/// Reads the settings that `check` is given. The error names the key.
pub fn parse<T: DeserializeOwned>(json: &str) -> std::result::Result<T, String> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(
        |error| {
            // The position is one in JSON that the operator never saw.
            let cause = error.inner().to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            format!("`{}`: {cause}", error.path())
        },
    )
}
