//! Serves a repository over HTTP on loopback, through git's own CGI program.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use super::Repo;

pub struct GitHttp {
    pub url: String,
    /// The services that are open to the right token: `upload-pack` to read, `receive-pack` to push.
    pub allowed: Arc<Mutex<Vec<&'static str>>>,
}

impl GitHttp {
    pub const TOKEN: &str = "s3cret-t0ken";
    /// For the user `x-access-token`.
    pub const BASIC: &str = "eC1hY2Nlc3MtdG9rZW46czNjcmV0LXQwa2Vu";

    /// The server redirects this path to the repository.
    pub const RENAMED_PATH: &str = "/old/app.git";

    pub fn serve(repo: &Repo) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://localhost:{}/app.git", listener.local_addr().unwrap().port());
        let allowed = Arc::new(Mutex::new(vec!["upload-pack", "receive-pack"]));
        let (root, open) = (repo.beside(""), allowed.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let open = open.lock().unwrap().clone();
                answer(stream, &root, &open).ok();
            }
        });
        Self { url, allowed }
    }
}

fn answer(mut stream: TcpStream, root: &Path, allowed: &[&str]) -> std::io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<String> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let mut lines = head.iter().filter_map(|line| line.split_at_checked(name.len()));
        lines.find(|(start, _)| start.eq_ignore_ascii_case(name)).unwrap_or_default().1
    };
    let mut body = vec![0; header("Content-Length: ").parse().unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let [method, target, _] =
        head.iter().take(1).flat_map(|line| line.split(' ')).collect::<Vec<_>>()[..]
    else {
        return Ok(());
    };
    if header("Authorization: Basic ") != GitHttp::BASIC
        || !allowed.iter().any(|service| target.ends_with(service))
    {
        return stream.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\nthe token has expired\n");
    }
    if let Some(rest) = target.strip_prefix(GitHttp::RENAMED_PATH) {
        let location = format!("Location: /app.git{rest}");
        return write!(stream, "HTTP/1.1 301 Moved\r\n{location}\r\nConnection: close\r\n\r\n");
    }
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut backend = Command::new("git");
    backend
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    backend.envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "queue"),
        ("REQUEST_METHOD", method),
    ]);
    backend.envs([
        ("PATH_INFO", path),
        ("QUERY_STRING", query),
        ("CONTENT_TYPE", header("Content-Type: ")),
    ]);
    let mut backend = backend.env("HTTP_CONTENT_ENCODING", header("Content-Encoding: ")).spawn()?;
    backend.stdin.take().unwrap().write_all(&body)?;
    stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n")?;
    stream.write_all(&backend.wait_with_output()?.stdout)
}
