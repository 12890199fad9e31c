//! Tokens, sessions and the audit log.

use std::time::Duration;

use stagehost_api::admin::*;
use stagehost_contract::suggest;
use stagehost_engine::{Error, is_key};
use stagehost_store as store;

use super::hosts::spread;
use super::{Context, Result, page_size};
use crate::access::{Caller, Proof, Role};
use crate::digest;

const SESSION: Duration = Duration::from_secs(12 * 3600);
/// Every host keeps them in memory.
const MOST_TOKENS: usize = 10_000;
const MOST_SCOPES: usize = 100;

pub async fn who_am_i(cx: &Context<'_>, _: WhoAmIRequest) -> Result<Identity> {
    let caller = &cx.method.caller;
    Ok(Identity {
        name: caller.name.to_string(),
        roles: Role::ALL
            .into_iter()
            .filter(|role| caller.has(*role))
            .map(|role| role.word().to_owned())
            .collect(),
        scopes: caller.grant.scopes.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
    })
}

pub async fn sign_in(cx: &Context<'_>, _: SignInRequest) -> Result<SignInResponse> {
    let Proof::Token(token_digest) = cx.method.caller.proof.clone() else {
        return Err(Error::Invalid("signing in takes a token".to_owned()));
    };
    let (session, expires_at_ms) =
        (new_secret("shs")?, cx.engine.now_ms() + SESSION.as_millis() as i64);
    cx.engine
        .add_session(&store::Session { digest: digest(&session), token_digest, expires_at_ms })
        .await?;
    spread(cx, "").await;
    Ok(SignInResponse { session })
}

pub async fn sign_out(cx: &Context<'_>, _: SignOutRequest) -> Result<SignOutResponse> {
    if let Proof::Session(digest) = &cx.method.caller.proof {
        cx.engine.remove_session(digest).await?;
        spread(cx, "").await;
    }
    Ok(SignOutResponse {})
}

pub async fn create_token(
    cx: &Context<'_>,
    request: CreateTokenRequest,
) -> Result<CreateTokenResponse> {
    let CreateTokenRequest { name, roles, scopes, lifetime_ms } = request;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
    let rules = [
        (
            !(1..=64).contains(&name.len()) || !name.chars().all(is_plain),
            "a token's name has 1 to 64 letters, digits, `.`, `_`, `-` and `@`",
        ),
        (name.eq_ignore_ascii_case(Caller::ADMINISTRATOR), "that name is the administrator's"),
        (
            !(1..=Role::ALL.len()).contains(&roles.len())
                || roles.iter().any(|own| Role::from_word(own).is_none()),
            "give it some of the roles read, submit, operate and deploy",
        ),
        (
            scopes.len() > MOST_SCOPES || !scopes.iter().all(|own| is_key(own)),
            "name at most 100 queues, each of 1 to 255 bytes",
        ),
        (
            !scopes.is_empty() && roles.iter().any(|own| own == Role::Deploy.word()),
            "a deploy reaches every queue, so that role cannot be limited",
        ),
        (lifetime_ms < 0, "a lifetime is not negative"),
        (
            cx.engine.credentials().tokens.len() >= MOST_TOKENS,
            "there are 10,000 tokens, which is the limit; revoke some",
        ),
    ];
    if let Some((_, fix)) = rules.into_iter().find(|(is_broken, _)| *is_broken) {
        return Err(Error::Invalid(fix.to_owned()));
    }
    let (token, created_at_ms) = (new_secret("sht")?, cx.engine.now_ms());
    let expires_at_ms =
        if lifetime_ms == 0 { 0 } else { created_at_ms.saturating_add(lifetime_ms) };
    let stored =
        store::Token { name, digest: digest(&token), roles, scopes, created_at_ms, expires_at_ms };
    if !cx.engine.add_token(&stored).await? {
        return Err(Error::Invalid(format!(
            "there is a token `{}`; revoke it, or pick another name",
            stored.name
        )));
    }
    spread(cx, "").await;
    Ok(CreateTokenResponse { token })
}

pub async fn list_tokens(cx: &Context<'_>, _: ListTokensRequest) -> Result<ListTokensResponse> {
    let stored = cx.engine.flushed_store().await?.tokens().await?.into_iter();
    let tokens =
        stored.map(|store::Token { name, roles, scopes, created_at_ms, expires_at_ms, .. }| {
            Token { name, roles, scopes, created_at_ms, expires_at_ms }
        });
    Ok(ListTokensResponse { tokens: tokens.collect() })
}

pub async fn revoke_token(
    cx: &Context<'_>,
    RevokeTokenRequest { name }: RevokeTokenRequest,
) -> Result<RevokeTokenResponse> {
    if !cx.engine.remove_token(&name).await? {
        let fix = suggest(&name, cx.engine.credentials().tokens.values().map(|own| &*own.name));
        return Err(Error::NotFound(format!("there is no token of that name; {fix}")));
    }
    spread(cx, "").await;
    Ok(RevokeTokenResponse {})
}

pub async fn list_audit(cx: &Context<'_>, request: ListAuditRequest) -> Result<ListAuditResponse> {
    let ListAuditRequest { actor, action, before_offset, limit } = request;
    let before = if before_offset > 0 { before_offset } else { i64::MAX };
    let stored = cx
        .engine
        .flushed_store()
        .await?
        .audit([&actor, &action], before, page_size(limit)?)
        .await?;
    let entries = stored.into_iter().map(
        |store::AuditEntry { offset, at_ms, actor, action, detail, error }| AuditEntry {
            offset,
            at_ms,
            actor,
            action,
            detail,
            error,
        },
    );
    Ok(ListAuditResponse { entries: entries.collect() })
}

/// The prefix lets a scanner find one that has leaked.
fn new_secret(prefix: &str) -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| Error::Failed(error.to_string()))?;
    Ok(format!("{prefix}_{}", hex::encode(bytes)))
}
