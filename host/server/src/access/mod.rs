//! Who is calling ([`identity`]), what they may do ([`policy`]), and the record of what they did ([`audit`]).

pub(crate) mod audit;
mod identity;
pub(crate) mod policy;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use axum::http::HeaderName;
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
pub(crate) use identity::admit;
use serde::Deserialize;
use wildmatch::WildMatch;

use crate::Tls;

/// A caller may save up this many seconds' worth of calls.
const BURST_SECONDS: NonZeroU32 = NonZeroU32::new(5).unwrap();

/// What the configuration says about getting in.
pub struct Access {
    pub tls: Option<Tls>,
    pub(crate) proxy: Option<Proxy>,
    calls_per_second: NonZeroU32,
    /// By the caller's name.
    limiter: DefaultKeyedRateLimiter<Arc<str>>,
}

/// A reverse proxy that signs people in.
pub struct Proxy {
    pub user_header: HeaderName,
    /// That of the secret which proves a request to come from it.
    pub secret_digest: String,
    /// By pattern. The longest that fits counts.
    pub users: BTreeMap<String, Grant>,
}

#[derive(Clone, Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub roles: Vec<Role>,
    /// The queues or other scopes that it is limited to. A `*` stands for any text.
    #[serde(default, rename = "queues")]
    pub scopes: Vec<String>,
}

/// Each includes `read`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Read,
    Submit,
    Operate,
    Deploy,
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub name: Arc<str>,
    pub grant: Grant,
    /// It has a host's own token, or a session that was opened with one.
    pub is_administrator: bool,
    pub proof: Proof,
}

/// What it showed, by its digest.
#[derive(Clone)]
pub(crate) enum Proof {
    Token(String),
    Session(String),
    Proxy,
}

impl Access {
    pub fn new(tls: Option<Tls>, proxy: Option<Proxy>, calls_per_second: NonZeroU32) -> Self {
        let quota = Quota::per_second(calls_per_second)
            .allow_burst(calls_per_second.saturating_mul(BURST_SECONDS));
        Self { tls, proxy, calls_per_second, limiter: RateLimiter::keyed(quota) }
    }
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Read, Self::Submit, Self::Operate, Self::Deploy];

    pub fn word(self) -> &'static str {
        ["read", "submit", "operate", "deploy"][self as usize]
    }

    pub(crate) fn from_word(word: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.word() == word)
    }
}

impl Caller {
    pub const ADMINISTRATOR: &str = "admin";

    pub fn has(&self, role: Role) -> bool {
        self.grant.roles.iter().any(|own| *own == role || role == Role::Read)
    }

    pub fn is_limited(&self) -> bool {
        !self.grant.scopes.is_empty()
    }

    pub fn reaches(&self, scope: &str) -> bool {
        !self.is_limited()
            || (!scope.is_empty() && self.grant.scopes.iter().any(|own| fits(own, scope)))
    }

    /// Other hosts call as this.
    pub fn is_host(&self) -> bool {
        self.is_administrator && matches!(self.proof, Proof::Token(_))
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    WildMatch::new(pattern).matches(name)
}
