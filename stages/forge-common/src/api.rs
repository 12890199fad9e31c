//! A JSON API with a rate limit. Once that is met, the whole scope keeps still until it lifts.

use std::time::Duration;

use merge_queue_model::ids;
use merge_queue_model::uri::Location;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use stagehost_sdk::http::{self, Response};
use stagehost_sdk::{Error, state};

use crate::{Step, Stop, wait_until};

/// GitHub's advice for a limit that does not say when it lifts.
const USUAL_PAUSE_MS: i64 = 60_000;
const LONGEST_PAUSE_MS: i64 = 3_660_000;

/// Ends the words for a request that was turned away.
pub const FIX: &str = "; run `stagehost doctor`";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Api {
    pub root: String,
    pub headers: &'static [(&'static str, &'static str)],
    pub now_ms: i64,
}

pub struct Reply {
    pub response: Response,
    /// The method and the URL.
    asked: String,
}

impl Api {
    /// The host asks whether its copy still holds, which costs no quota if it does.
    pub fn get(&self, path: &str) -> Step<Reply> {
        self.get_within(Duration::ZERO, path)
    }

    /// Accepts the host's copy if that is this young.
    pub fn get_within(&self, age: Duration, path: &str) -> Step<Reply> {
        self.call("GET", path, ("cache-control", &format!("max-age={}", age.as_secs())), &[])
    }

    /// `Value::Null` sends no body.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Step<Reply> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.call(method, path, ("content-type", "application/json"), body.as_bytes())
    }

    fn call(&self, method: &str, path: &str, header: (&str, &str), body: &[u8]) -> Step<Reply> {
        self.keep_still(0)?;
        let url = if path.starts_with('/') { [&self.root, path].concat() } else { path.to_owned() };
        let asked = format!("{method} {}", url.split('?').next().unwrap_or_default());
        let response = http::send(method, &url, &[self.headers, &[header]].concat(), body)
            .map_err(|Error(fault)| format!("{asked} failed: {}", fault.reason))?;
        let reply = Reply { response, asked };
        if let Some(pause_ms) = reply.pause_ms(self.now_ms) {
            state::put(&self.pause_key(), &(self.now_ms + pause_ms.clamp(1000, LONGEST_PAUSE_MS)))?;
            self.keep_still(0)?;
        }
        if reply.status() == 401 || reply.status() >= 500 || reply.is_redirect() {
            return Err(reply.into());
        }
        Ok(reply)
    }

    /// Stops while a rate limit holds, and for `longer_ms` after it.
    pub(crate) fn keep_still(&self, longer_ms: i64) -> Step<()> {
        let Some(until_ms) = state::get::<i64>(&self.pause_key())? else { return Ok(()) };
        let host = Location::of_remote(&self.root).host;
        wait_until(
            until_ms + longer_ms,
            self.now_ms,
            &format!("the rate limit of {host} has been reached"),
        )
    }

    fn pause_key(&self) -> String {
        format!("paused/{}", ids::digest(&[&self.root]))
    }
}

impl Reply {
    pub fn status(&self) -> u16 {
        self.response.status
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.status(), 404 | 410)
    }

    fn is_redirect(&self) -> bool {
        matches!(self.status(), 301 | 302 | 307 | 308)
    }

    pub fn ok(self) -> Step<Self> {
        if (200..300).contains(&self.status()) { Ok(self) } else { Err(self.into()) }
    }

    /// For a change that is moot if its subject is gone, or is no longer in a state to take it.
    pub fn ok_or_moot(self) -> Step<()> {
        if self.is_gone() || matches!(self.status(), 409 | 412 | 422) {
            Ok(())
        } else {
            self.ok().map(drop)
        }
    }

    pub fn json<T: DeserializeOwned>(self) -> Step<T> {
        let Self { response, asked } = self.ok()?;
        Ok(serde_json::from_slice(&response.body)
            .map_err(|error| format!("cannot read the answer to {asked}: {error}"))?)
    }

    pub fn json_if_there<T: DeserializeOwned>(self) -> Step<Option<T>> {
        if self.is_gone() { Ok(None) } else { self.json() }
    }

    /// The server's error message, followed by those of its validation errors.
    pub fn message(&self) -> String {
        let body: Value = serde_json::from_slice(&self.response.body).unwrap_or_default();
        let details = body["errors"].as_array().into_iter().flatten();
        let messages = [&body].into_iter().chain(details);
        let messages = messages.filter_map(|error| error["message"].as_str().or(error.as_str()));
        messages.collect::<Vec<_>>().join(": ")
    }

    /// `None` unless it says that a rate limit was met.
    fn pause_ms(&self, now_ms: i64) -> Option<i64> {
        let header_ms =
            |name| Some(i64::from(self.response.header(name)?.parse::<u32>().ok()?) * 1000);
        let is_spent = self.response.header("x-ratelimit-remaining") == Some("0");
        let told = header_ms("retry-after")
            .or(header_ms("x-ratelimit-reset")
                .filter(|_| is_spent)
                .map(|at_ms| at_ms + 1000 - now_ms))
            .or(header_ms("ratelimit-reset").filter(|_| self.status() == 429));
        let is_limit = self.status() == 429
            || self.status() == 403 && (told.is_some() || self.message().contains("rate limit"));
        is_limit.then(|| told.unwrap_or(USUAL_PAUSE_MS))
    }
}

impl From<Reply> for Stop {
    fn from(reply: Reply) -> Self {
        if reply.is_redirect() {
            let location = reply.response.header("location").unwrap_or_default();
            return Self::Away(format!(
                "{} answered {} with a redirect to {:.300}; if the repository or its branch was \
                 renamed or transferred, update `url` or `branch` in the configuration",
                reply.asked,
                reply.status(),
                location.split('?').next().unwrap_or_default()
            ));
        }
        let fix = if (401..=404).contains(&reply.status()) { FIX } else { "" };
        Self::Away(format!(
            "{} answered {} {:.300}{fix}",
            reply.asked,
            reply.status(),
            reply.message()
        ))
    }
}

/// For a segment of a path, or a value in a query.
pub fn escaped(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Both code hosts send `null` for some lists and texts that are empty.
pub(crate) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
