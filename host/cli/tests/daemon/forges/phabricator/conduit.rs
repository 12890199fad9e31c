//! A fake of the Conduit methods that the queue calls, with Phabricator's parameter checks.
//!
//! Diff N, up to 20, belongs to revision N, which is accepted until a test changes its status.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, Uri};
use axum::routing::post;
use serde_json::{Map, Value, json};

use crate::forges::{Server, query_of};

pub const TOKEN: &str = "api-abcdefghijklmnopqrstuvwxyz12";

const MAX_ID: u32 = 20;

pub struct Conduit {
    server: Server,
    state: Arc<Mutex<State>>,
}

#[derive(Clone)]
pub struct Request {
    pub uri: Uri,
    pub body: String,
}

#[derive(Default)]
struct State {
    is_token_expired: bool,
    statuses: BTreeMap<u32, &'static str>,
    /// The revisions whose current diff is a later one.
    updated_revisions: BTreeSet<u32>,
    requests: Vec<Request>,
}

struct ConduitError {
    code: &'static str,
    info: String,
}

impl Conduit {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let server_state = state.clone();
        let respond = async move |Path(method): Path<String>,
                                  uri: Uri,
                                  headers: HeaderMap,
                                  body: String| {
            let request = Request { uri, body };
            let mut state = server_state.lock().unwrap();
            state.requests.push(request.clone());
            let response = match state.call(&method, &headers, &request) {
                Ok(result) => json!({ "result": result, "error_code": null, "error_info": null }),
                Err(ConduitError { code, info }) => {
                    json!({ "result": null, "error_code": code, "error_info": info })
                }
            };
            response.to_string()
        };
        Self { server: Server::start(Router::new().route("/api/{method}", post(respond))), state }
    }

    pub fn url(&self) -> &str {
        &self.server.url
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().requests.clone()
    }

    pub fn set_token_expired(&self, is_expired: bool) {
        self.state.lock().unwrap().is_token_expired = is_expired;
    }

    pub fn set_status(&self, revision_id: u32, status: &'static str) {
        self.state.lock().unwrap().statuses.insert(revision_id, status);
    }

    pub fn replace_diff(&self, revision_id: u32) {
        self.state.lock().unwrap().updated_revisions.insert(revision_id);
    }
}

impl State {
    fn call(
        &self,
        method: &str,
        headers: &HeaderMap,
        request: &Request,
    ) -> Result<Value, ConduitError> {
        if headers.get("content-type").is_some_and(|value| value == "application/json") {
            return Err(ConduitError::new("ERR-CONDUIT-CORE", "parameters must be form-encoded"));
        }
        let mut fields = query_of(&request.uri);
        fields.extend(url::form_urlencoded::parse(request.body.as_bytes()).into_owned());
        let list_parameter = match method {
            "differential.querydiffs" => "ids",
            "differential.diff.search" | "differential.revision.search" => "constraints[ids]",
            _ => return Err(ConduitError::new("ERR-CONDUIT-CALL", "no such method")),
        };
        let ids = parse_ids(&fields, list_parameter)?;
        self.authenticate(&fields)?;
        let existing_ids = ids.iter().copied().filter(|id| *id <= MAX_ID);
        Ok(match method {
            "differential.querydiffs" => {
                assert!(ids.len() <= 10, "a response has each diff's whole text");
                let diffs: Map<_, _> = existing_ids.map(|id| (id.to_string(), build_diff(id))).collect();
                if diffs.is_empty() { json!([]) } else { diffs.into() }
            }
            "differential.diff.search" => build_page(existing_ids.map(|id| {
                json!({ "id": id, "type": "DIFF", "phid": format!("PHID-DIFF-{id}"), "fields": {} })
            })),
            _ => build_page(existing_ids.map(|id| self.build_revision(id))),
        })
    }

    fn authenticate(&self, fields: &[(String, String)]) -> Result<(), ConduitError> {
        // The last field of a name wins.
        let token = fields.iter().rfind(|(name, _)| name == "api.token");
        match token.map_or("", |(_, token)| token) {
            "" => Err(ConduitError::new("ERR-INVALID-SESSION", "no session key")),
            TOKEN if !self.is_token_expired => Ok(()),
            token => Err(ConduitError::new(
                "ERR-INVALID-AUTH",
                format!("API token \"{token}\" is refused"),
            )),
        }
    }

    fn build_revision(&self, id: u32) -> Value {
        let status = self.statuses.get(&id).copied().unwrap_or("accepted");
        // `accepted` is closed on a server with `differential.close-on-accept`.
        let (name, is_closed) = match status {
            "accepted" => ("Accepted", true),
            "published" => ("Closed", true),
            "abandoned" => ("Abandoned", true),
            "draft" => ("Draft", false),
            "needs-review" => ("Needs Review", false),
            "needs-revision" => ("Needs Revision", false),
            "changes-planned" => ("Changes Planned", false),
            _ => panic!("unknown revision status {status}"),
        };
        let diff_id = if self.updated_revisions.contains(&id) { id + MAX_ID } else { id };
        let fields = json!({
            "status": { "value": status, "name": name, "closed": is_closed },
            "diffPHID": format!("PHID-DIFF-{diff_id}"),
        });
        json!({ "id": id, "type": "DREV", "phid": format!("PHID-DREV-{id}"), "fields": fields })
    }
}

impl ConduitError {
    fn new(code: &'static str, info: impl Into<String>) -> Self {
        Self { code, info: info.into() }
    }
}

/// Returns the elements of `list_parameter`, and refuses any other parameter.
fn parse_ids(fields: &[(String, String)], list_parameter: &str) -> Result<Vec<u32>, ConduitError> {
    let parse_id = |(name, value): &(String, String)| {
        if !name.starts_with(&format!("{list_parameter}[")) {
            return Err(ConduitError::new(
                "ERR-CONDUIT-CALL",
                format!("undefined parameter {name}"),
            ));
        }
        value
            .parse()
            .map_err(|_| ConduitError::new("ERR-CONDUIT-CORE", format!("{name} is not an integer")))
    };
    fields.iter().filter(|(name, _)| !name.starts_with("api.")).map(parse_id).collect()
}

/// Search results come newest first.
fn build_page(results: impl Iterator<Item = Value>) -> Value {
    let mut data: Vec<_> = results.collect();
    data.sort_by_key(|result| std::cmp::Reverse(result["id"].as_u64()));
    json!({ "data": data, "cursor": { "limit": 100, "after": null, "before": null } })
}

fn build_diff(id: u32) -> Value {
    let change = json!({
        "currentPath": format!("new{id}"),
        "oldPath": format!("old{id}"),
        "addLines": "3",
        "delLines": "1",
    });
    json!({
        "id": id.to_string(),
        "revisionID": id.to_string(),
        "authorName": "author",
        "authorEmail": "author@example.invalid",
        "changes": [change],
    })
}
