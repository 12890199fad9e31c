//! Redis lists and streams, from version 6.2.

mod list;
mod stream;

use std::time::Duration;

pub use list::List;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, IntoConnectionInfo, RedisError, TlsCertificates};
pub use stream::Stream;

use crate::Away;

/// How long a read blocks. A shutdown waits for the one that is under way.
const BLOCK: Duration = Duration::from_millis(250);

const FOR_ANSWER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Server(Client);

impl Server {
    /// `ca` holds PEM certificates to trust in place of the system's.
    pub fn new(url: &str, ca: Option<Vec<u8>>) -> Result<Self, String> {
        let open = || {
            let info = url.into_connection_info()?;
            let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
            match ca {
                None => Client::open(info),
                root_cert => {
                    Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert })
                }
            }
        };
        open().map(Self).map_err(|error| error.to_string())
    }

    async fn connect(&self) -> Result<MultiplexedConnection, Away> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None);
        let config = config.set_response_timeout(Some(FOR_ANSWER));
        Ok(self.0.get_multiplexed_async_connection_with_config(&config).await?)
    }
}

/// No refusal is about one message. A full server, or a key of another type, refuses all.
impl From<RedisError> for Away {
    fn from(error: RedisError) -> Self {
        let mut away = Self::of(error);
        // A pipeline's error repeats itself for each command.
        away.0.truncate(away.0.floor_char_boundary(300));
        away
    }
}
