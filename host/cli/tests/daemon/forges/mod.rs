//! Code hosts and hosted CI: a real Gitea, and fakes of the services that cannot run here.

mod admission;
mod buildkite;
mod checks;
mod commands;
mod from_github;
mod gitea;
mod hub;
mod landing;
mod limits;
mod phabricator;
mod protection;
mod refusals;
mod setting_up;
mod stacks;
mod workflows;

use axum::Router;
use tokio::sync::oneshot;

/// Serves on loopback until it is dropped. It has a thread of its own, since tests block on git.
pub struct Server {
    pub url: String,
    _stop: oneshot::Sender<()>,
}

impl Server {
    pub fn start(router: Router) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, (stop, stopped)) =
            (format!("http://{}", listener.local_addr().unwrap()), oneshot::channel());
        listener.set_nonblocking(true).unwrap();
        let serve = async {
            let served = axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), router);
            tokio::select! { _ = served.into_future() => {}, _ = stopped => {} }
        };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(serve)
        });
        Self { url, _stop: stop }
    }
}

/// A request's query, decoded.
pub fn query_of(uri: &axum::http::Uri) -> Vec<(String, String)> {
    url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect()
}
