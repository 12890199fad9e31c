//! The daemon's own files and servers, which no sandbox may reach.

use std::path::PathBuf;

use stagehost_runtime::ProtectedResources;
use tonic::codegen::http::uri::Authority;

use super::Config;
use super::environment::{secret, secret_file};

/// RabbitMQ's management API also publishes, and takes the default account from loopback.
const RABBITMQ_MANAGEMENT_PORTS: [u16; 2] = [15671, 15672];

impl Config {
    pub(super) fn list_protected_resources(&self) -> ProtectedResources {
        let mut resources = ProtectedResources {
            paths: vec![self.path.clone(), self.data.clone()],
            ports: Vec::new(),
        };
        resources.paths.extend(self.list_key_files().map(|file| self.folder.join(file)));
        resources.paths.extend(self.secret_variables().filter_map(secret_file));
        resources
            .paths
            .extend([self.locate_work(), self.locate_compile_cache()].into_iter().flatten());
        self.add_database(&mut resources);
        resources.ports.extend(self.list_bridge_urls().flat_map(|url| find_broker_ports(&url)));
        resources.ports.sort_unstable();
        resources.ports.dedup();
        resources
    }

    fn add_database(&self, resources: &mut ProtectedResources) {
        let Ok(database) = self.database() else { return };
        if let Some(file) = database.file() {
            for suffix in ["", "-wal", "-shm"] {
                resources.paths.push([file.as_os_str(), suffix.as_ref()].join("".as_ref()).into());
            }
            return;
        }
        // It prints as `scheme://host:port/name`, with the driver's default for a missing port.
        let location = database.to_string();
        let port = location
            .split(':')
            .skip(2)
            .find_map(|part| part.split_once('/')?.0.parse::<u16>().ok());
        resources.ports.extend(port);
        let url = self.database.clone().or_else(|| secret(self.database_env.as_ref()?, "").ok());
        for option in url.iter().flat_map(|url| url.split(['?', '&'])) {
            match (option.split_once('='), port) {
                (Some(("socket", path)), _) => resources.paths.push(path.into()),
                (Some(("host", directory)), Some(port)) => {
                    resources.paths.push(PathBuf::from(directory).join(format!(".s.PGSQL.{port}")));
                }
                _ => {}
            }
        }
    }

    fn list_bridge_urls(&self) -> impl Iterator<Item = String> {
        self.bridges.iter().filter_map(|(name, bridge)| match &bridge.url_env {
            Some(variable) => secret(variable, "").ok(),
            None => Some(self.tables.get("bridges")?.get(name)?.get("url")?.as_str()?.to_owned()),
        })
    }
}

/// Empty for a webhook, which is signed and shares its port with the rest of the web.
fn find_broker_ports(url: &str) -> Vec<u16> {
    let Some((scheme, rest)) = url.trim().split_once("://") else { return Vec::new() };
    let (default_port, mut ports) = match &*scheme.to_ascii_lowercase() {
        "amqp" => (5672, RABBITMQ_MANAGEMENT_PORTS.to_vec()),
        "amqps" => (5671, RABBITMQ_MANAGEMENT_PORTS.to_vec()),
        "redis" | "rediss" => (6379, Vec::new()),
        _ => return Vec::new(),
    };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let address = authority.rsplit('@').next().unwrap_or_default().parse::<Authority>();
    ports.push(address.ok().and_then(|address| address.port_u16()).unwrap_or(default_port));
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ports_of_the_database_and_of_each_broker_are_protected() {
        let bridge = |url: &str| format!("[bridges.b]\npipeline = 'p'\nurl = '{url}'");
        for (text, expected) in [
            (String::new(), vec![]),
            ("database = 'postgres://user:1@[::1]:6000/db'".to_owned(), vec![6000]),
            ("database = 'mysql://localhost/db?socket=/run/db.sock'".to_owned(), vec![3306]),
            (bridge("redis://:12@localhost/0"), vec![6379]),
            (bridge("amqps://user:password@[::1]:7000/%2f"), vec![7000, 15671, 15672]),
            (bridge("https://example.com/hook"), vec![]),
        ] {
            let config = Config::parse(&text, "stagehost.toml".as_ref()).unwrap();
            assert_eq!(config.list_protected_resources().ports, expected, "{text}");
        }
    }
}
