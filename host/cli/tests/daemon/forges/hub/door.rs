//! What stands before the fake's operations: sign-in, permissions, rate limits and conditional requests.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use axum::http::request::Parts;
use axum::http::{Response, StatusCode};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::api::{Call, SIGN_IN, refusal};
use super::description::DESCRIPTION;
use super::world::World;
use crate::forges::query_of;
use crate::support::GitHttp;

/// GitHub's, for an hour: all requests, and those that create content. Then the latter for a minute.
const LIMITS: (usize, usize, usize) = (5000, 500, 80);

#[derive(Default)]
pub struct Door {
    /// What was not as GitHub describes it.
    pub violations: Vec<String>,
    /// The requests that counted against the limit.
    pub counted: Vec<String>,
    pub writes: Vec<Instant>,
    /// How long a minute lasts here. The hour never ends.
    pub minute: Duration,
    /// Others have used the quota up, and do so again each time that it is reset.
    pub is_spent: bool,
    pub turned_away: usize,
    /// Ends of templates that the token has no permission for.
    pub forbidden: Vec<&'static str>,
    /// If set, `forbidden` applies only to this method.
    pub forbidden_method: Option<&'static str>,
    /// The next call whose template ends so takes effect, and is never answered.
    pub swallowed: Option<&'static str>,
    /// The App's, which then has to sign in.
    pub public_key: Option<Vec<u8>>,
    pub token_lasts: Duration,
    pub sign_ins: usize,
    /// The repository has another name now.
    pub is_renamed: bool,
    /// The token is a fine-grained personal access token, which has no permission for check runs.
    pub is_fine_grained: bool,
}

pub fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

impl Door {
    /// `None` if the answer is swallowed.
    pub fn admit(
        &mut self,
        world: &mut World,
        head: &Parts,
        body: &[u8],
    ) -> Option<Response<String>> {
        let header =
            |name: &str| head.headers.get(name).map_or("", |value| value.to_str().unwrap());
        let (body, path): (Value, _) =
            (serde_json::from_slice(body).unwrap_or_default(), head.uri.path());
        let respond = |status: u16| Response::builder().status(status);
        if path == "/api/graphql" {
            let data = world.answer_graphql(&body)?;
            return respond(200).body(json!({ "data": data }).to_string()).ok();
        }
        if let Some(rest) = path.strip_prefix("/api/v3/repos/org/app").filter(|_| self.is_renamed) {
            let location = format!("http://{}/api/v3/repositories/1{rest}", header("host"));
            let status = if head.method == "GET" { 301 } else { 307 };
            let body = json!({ "message": "Moved Permanently", "url": location });
            return respond(status).header("location", location).body(body.to_string()).ok();
        }
        let found = path
            .strip_prefix("/api/v3")
            .and_then(|path| Call::of(head.method.as_str(), path, query_of(&head.uri), body));
        let Some(call) = found.filter(|_| !header("user-agent").is_empty()) else {
            self.violations
                .push(format!("{} {path} is no operation, or has no user agent", head.method));
            return respond(404).body(String::new()).ok();
        };
        let operation = (call.method, &*call.template);
        self.violations.extend(DESCRIPTION.check_request(operation, &call.query, &call.body).err());

        let token = header("authorization").trim_start_matches("Bearer ");
        let is_write = call.method != "GET" && call.template != SIGN_IN;
        let in_minute = self.writes.iter().filter(|at| at.elapsed() < self.minute).count();
        let mut response = respond(200);
        let answer = if call.template == SIGN_IN {
            self.sign_in(token)
        } else if token != GitHttp::TOKEN {
            refusal(401, "Bad credentials")
        } else if self.is_spent || self.counted.len() >= LIMITS.0 {
            self.turned_away += 1;
            response = response
                .header("x-ratelimit-remaining", 0)
                .header("x-ratelimit-reset", unix_time() + 2);
            refusal(403, "API rate limit exceeded")
        } else if is_write && (self.writes.len() >= LIMITS.1 || in_minute >= LIMITS.2) {
            self.turned_away += 1;
            response = response.header("retry-after", self.minute.as_secs());
            refusal(429, "You have exceeded a secondary rate limit")
        } else if self.is_fine_grained && call.template.ends_with("/check-runs") {
            refusal(403, "Resource not accessible by personal access token")
        } else if self.forbidden.iter().any(|end| call.template.ends_with(end))
            && self.forbidden_method.is_none_or(|method| method == call.method)
        {
            refusal(403, "Resource not accessible by integration")
        } else {
            self.writes.extend(is_write.then(Instant::now));
            world.answer(&call)
        };
        let (status, body) = answer.or(refusal(404, "Not Found"))?;
        let tag = format!("W/\"{}\"", hex::encode(Sha256::digest(body.to_string())));
        if status == 200 && header("if-none-match") == tag {
            return respond(304).header("etag", tag).body(String::new()).ok();
        }
        self.counted.push(format!("{} {}", call.method, call.template));
        let body = DESCRIPTION
            .answer(operation, status, body)
            .map_err(|why| self.violations.push(why))
            .unwrap_or_default();
        let response = response
            .status(StatusCode::from_u16(status).unwrap())
            .header("etag", tag)
            .body(if status == 204 { String::new() } else { body.to_string() });
        response.ok().filter(|_| {
            self.swallowed.take_if(|end| is_write && call.template.ends_with(*end)).is_none()
        })
    }

    fn sign_in(&mut self, jwt: &str) -> Option<(u16, Value)> {
        let (signed, signature) = jwt.rsplit_once('.')?;
        let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap();
        let [head, claims] = [0, 1].map(|place| {
            serde_json::from_slice::<Value>(&decode(signed.split('.').nth(place).unwrap())).unwrap()
        });
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, self.public_key.as_ref()?);
        let is_current = claims["iat"].as_u64()? <= unix_time()
            && (1..=600).contains(&claims["exp"].as_u64()?.checked_sub(unix_time())?);
        if key.verify(signed.as_bytes(), &decode(signature)).is_err()
            || head["alg"] != "RS256"
            || claims["iss"] != "7"
            || !is_current
        {
            return refusal(401, "A JSON web token could not be decoded");
        }
        self.sign_ins += 1;
        let expires_at =
            humantime::format_rfc3339_seconds(SystemTime::now() + self.token_lasts).to_string();
        Some((201, json!({ "token": GitHttp::TOKEN, "expires_at": expires_at })))
    }
}
