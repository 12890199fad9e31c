//! A receiver of webhooks that answers as a test tells it to.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use serde_json::Value;
use tokio::net::TcpListener;

#[derive(Clone, Default)]
pub struct Sink {
    pub port: u16,
    /// How long it takes over each.
    pub pace: Arc<Mutex<std::time::Duration>>,
    posts: Arc<Mutex<Vec<Post>>>,
    /// A body that holds the text gets the status.
    rules: Arc<Mutex<Vec<(&'static str, u16)>>>,
}

#[derive(Clone)]
pub struct Post {
    headers: HeaderMap,
    pub body: Value,
    pub status: u16,
}

impl Sink {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let sink = Self { port: listener.local_addr().unwrap().port(), ..Self::default() };
        let own = sink.clone();
        let take = async move |headers: HeaderMap, body: String| {
            let status = own
                .rules
                .lock()
                .unwrap()
                .iter()
                .find(|(text, _)| body.contains(text))
                .map_or(200, |own| own.1);
            own.posts.lock().unwrap().push(Post { headers, body: body.parse().unwrap(), status });
            let pace = *own.pace.lock().unwrap();
            tokio::time::sleep(pace).await;
            (StatusCode::from_u16(status).unwrap(), "so it goes")
        };
        tokio::spawn(axum::serve(listener, Router::new().route("/", post(take))).into_future());
        sink
    }

    pub fn keys(&self) -> String {
        format!("url = 'http://127.0.0.1:{}'\nsecret_env = 'SECRET'\n", self.port)
    }

    pub fn answer(&self, rules: &[(&'static str, u16)]) {
        *self.rules.lock().unwrap() = rules.into();
    }

    pub fn posts(&self) -> Vec<Post> {
        self.posts.lock().unwrap().clone()
    }

    pub fn taken(&self) -> Vec<Post> {
        self.posts().into_iter().filter(|post| post.status == 200).collect()
    }
}

impl Post {
    pub fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    pub fn number(&self) -> u64 {
        self.body["number"].as_u64().unwrap()
    }
}
