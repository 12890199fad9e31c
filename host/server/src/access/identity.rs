//! Works out who sent a request, and turns away those who are unknown, too eager, or sent by another site.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::middleware::Next;
use axum::response::Response;
use stagehost_engine::Engine;
use subtle::ConstantTimeEq;
use tonic::Status;

use super::{Caller, Grant, Proof, Proxy, Role, fits};
use crate::methods::Methods;
use crate::peers::FORWARDED;
use crate::{Host, digest, not_taken, refuse};

const PROXY_SECRET: &str = "stagehost-proxy-secret";
const LONGEST_USER: usize = 200;

pub(crate) async fn admit(
    State(methods): State<Arc<Methods>>,
    mut request: Request,
    next: Next,
) -> Response {
    match identify(&methods.host, request.headers()).await {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(status) => {
            methods.meters.turn_away(status.code());
            refuse(request.headers(), not_taken(status))
        }
    }
}

async fn identify(
    Host { engine, access, .. }: &Host,
    headers: &HeaderMap,
) -> Result<Caller, Status> {
    let (access, meant_for) = (access.borrow().clone(), headers.get(FORWARDED));
    if meant_for.is_some_and(|name| *name != digest(&engine.host().name)) {
        let fix = "set `advertise` on each host to an address of its own";
        return Err(Status::unavailable(format!("that address leads to another host; {fix}")));
    } else if is_from_another_site(headers) {
        return Err(Status::permission_denied("a page of another site sent this request"));
    }
    let bearer = text(headers, AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let given = bearer.map(|(_, token)| digest(token.trim()));
    let find = || given.clone().and_then(|given| bearer_of(engine, given));
    let mut caller = find();
    // It may be from a host that has only just joined.
    if caller.is_none() && given.is_some() && meant_for.is_some() {
        engine.look_again().await;
        caller = find();
    }
    // A proxy may pass on a token of its own provider's.
    let caller =
        match (caller, access.proxy.as_ref().filter(|_| headers.contains_key(PROXY_SECRET))) {
            (Some(caller), _) => caller,
            (None, Some(proxy)) => proxy.user(headers)?,
            (None, None) => {
                let cause = if given.is_some() {
                    "the token is wrong, or has expired or been revoked"
                } else {
                    "the call has no token"
                };
                let fix = "send one from `stagehost token` as `authorization: Bearer <token>`";
                return Err(Status::unauthenticated(format!("{cause}; {fix}")));
            }
        };
    if meant_for.is_some() && !caller.is_host() {
        Err(Status::permission_denied(format!("only hosts send `{FORWARDED}`")))
    } else if !caller.is_administrator && access.limiter.check_key(&caller.name).is_err() {
        let (name, rate) = (&caller.name, access.calls_per_second);
        let fix = "slow down, or raise `calls_per_second`";
        Err(Status::resource_exhausted(format!("`{name}` may make {rate} calls a second; {fix}")))
    } else {
        Ok(caller)
    }
}

/// A proxy's sign-in goes along with whatever a browser sends, whichever page made it do so.
fn is_from_another_site(headers: &HeaderMap) -> bool {
    match (text(headers, "sec-fetch-site"), text(headers, ORIGIN.as_str())) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        // Browsers send that header only over TLS or to loopback.
        (None, Some(origin)) => {
            let own = text(headers, "x-forwarded-host").or(text(headers, HOST.as_str()));
            origin.split_once("://").is_none_or(|(_, host)| Some(host) != own)
        }
        (None, None) => false,
    }
}

fn bearer_of(engine: &Engine, given: String) -> Option<Caller> {
    let (credentials, is_over) =
        (engine.credentials(), |at_ms| at_ms != 0 && at_ms <= engine.now_ms());
    let (digest, proof) = match credentials.sessions.get(&given) {
        Some(session) if is_over(session.expires_at_ms) => return None,
        Some(session) => (&session.token_digest, Proof::Session(given.clone())),
        None => (&given, Proof::Token(given.clone())),
    };
    // The token of any host that is running will do.
    let is_of = |host: &stagehost_store::Host| is_same(digest, &host.token_digest);
    if is_of(engine.host()) || engine.peers().iter().any(|peer| is_of(peer)) {
        let grant = Grant { roles: Role::ALL.into(), scopes: Vec::new() };
        return Some(Caller {
            name: Caller::ADMINISTRATOR.into(),
            grant,
            is_administrator: true,
            proof,
        });
    }
    let token = credentials.tokens.get(digest).filter(|token| !is_over(token.expires_at_ms))?;
    let roles = token.roles.iter().filter_map(|word| Role::from_word(word)).collect();
    let grant = Grant { roles, scopes: token.scopes.clone() };
    Some(Caller { name: token.name.as_str().into(), grant, is_administrator: false, proof })
}

impl Proxy {
    fn user(&self, headers: &HeaderMap) -> Result<Caller, Status> {
        if !text(headers, PROXY_SECRET)
            .is_some_and(|secret| is_same(&digest(secret), &self.secret_digest))
        {
            return Err(Status::unauthenticated(format!("`{PROXY_SECRET}` is wrong")));
        }
        // Of two, one is the client's own.
        let (header, names) =
            (&self.user_header, Vec::from_iter(headers.get_all(&self.user_header)));
        let is_name = |name: &&str| (1..=LONGEST_USER).contains(&name.len()) && !name.contains(',');
        let name =
            <[_; 1]>::try_from(names).ok().and_then(|[name]| name.to_str().ok()).filter(is_name);
        let name = name.ok_or_else(|| {
            Status::unauthenticated(format!("the proxy must send one name in `{header}`"))
        })?;
        let fitting = self.users.iter().filter(|(pattern, _)| fits(pattern, name));
        let grant = fitting
            .max_by_key(|(pattern, _)| (*pattern == name, pattern.len()))
            .map(|(_, grant)| grant.clone());
        let grant = grant.filter(|grant| !grant.roles.is_empty());
        let grant = grant.ok_or_else(|| {
            Status::permission_denied(format!("[proxy.users] gives {name:?} no role"))
        })?;
        Ok(Caller {
            name: format!("user:{name}").into(),
            grant,
            is_administrator: false,
            proof: Proof::Proxy,
        })
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn is_same(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}
