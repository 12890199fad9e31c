//! What operators see, repair and secure.

mod access;
mod configuring;
pub mod hostile;
mod observing;
mod publishing;
mod repairs;
mod retention;
mod tls;

use serde_json::Value;

use crate::support::Daemon;

const ADMIN: &str = "stagehost.admin.v1.Admin";

/// A JSON call. Returns the HTTP status and the body.
async fn post(
    daemon: &Daemon,
    path: &str,
    headers: &[(&str, &str)],
    body: impl ToString,
) -> (u16, String) {
    let request = reqwest::Client::new().post(format!("http://{}/{path}", daemon.address()));
    let request = request.header("content-type", "application/json").body(body.to_string());
    let response = headers
        .iter()
        .fold(request, |own, (name, value)| own.header(*name, *value))
        .send()
        .await
        .unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

async fn post_as(daemon: &Daemon, token: &str, path: &str, body: impl ToString) -> (u16, String) {
    post(daemon, path, &[("authorization", &format!("Bearer {token}"))], body).await
}

async fn get_as(daemon: &Daemon, token: &str, path: &str) -> (u16, String) {
    let response = reqwest::Client::new()
        .get(format!("http://{}/{path}", daemon.address()))
        .bearer_auth(token)
        .send()
        .await
        .unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

/// One field of each item in a list.
fn each(list: &Value, field: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap().to_owned()).collect()
}
