//! Generated types and clients for the admin service, the merge queue and the forge.

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

pub use self::generated::stagehost::admin::v1 as admin;
pub use self::generated::stagehost::forge::v1 as forge;
pub use self::generated::stagehost::queue::v1 as queue;
pub use self::generated::uber::base::change::Change;
pub use self::generated::uber::base::mergestrategy::Strategy;
pub use self::generated::uber::submitqueue::gateway;

/// The admin service's `FileDescriptorSet`.
pub const ADMIN_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/admin.bin"));
/// That of every service.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/all.bin"));

#[allow(clippy::all, reason = "generated")]
mod generated {
    macro_rules! package {
        ($module:ident, $name:literal) => {
            pub mod $module {
                include!(concat!(env!("OUT_DIR"), "/", $name, ".rs"));
                include!(concat!(env!("OUT_DIR"), "/", $name, ".serde.rs"));
            }
        };
    }

    pub mod stagehost {
        pub mod admin {
            package!(v1, "stagehost.admin.v1");
        }
        pub mod forge {
            package!(v1, "stagehost.forge.v1");
        }
        pub mod queue {
            package!(v1, "stagehost.queue.v1");
        }
    }

    pub mod uber {
        pub mod base {
            package!(change, "uber.base.change");
            package!(mergestrategy, "uber.base.mergestrategy");
        }
        pub mod runway {
            package!(messagequeue, "uber.runway.messagequeue");
        }
        pub mod submitqueue {
            package!(messagequeue, "uber.submitqueue.messagequeue");
            package!(gateway, "uber.submitqueue.gateway");
        }
    }
}

/// A connection to a daemon. It is made on first use, and made again after a restart.
#[derive(Clone)]
pub struct Client(Transport);

type Transport = InterceptedService<Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Client {
    /// `addr` is a host and a port, with `https://` in front for TLS.
    pub fn new(addr: &str, token: &str) -> Result<Self, String> {
        Self::trusting(addr, token, &Trust::default())
    }

    pub fn trusting(addr: &str, token: &str, trust: &Trust) -> Result<Self, String> {
        let endpoint = trust.endpoint(addr)?;
        let channel = endpoint.connect_timeout(std::time::Duration::from_secs(10)).connect_lazy();
        let bearer = format!("Bearer {token}").parse();
        let bearer =
            bearer.map_err(|_| "the token is not plain text; get it from `stagehost token`")?;
        Ok(Self(InterceptedService::new(channel, Bearer(bearer))))
    }

    pub fn admin(&self) -> admin::admin_client::AdminClient<Transport> {
        admin::admin_client::AdminClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn forge(&self) -> forge::forge_client::ForgeClient<Transport> {
        forge::forge_client::ForgeClient::new(self.0.clone())
    }

    pub fn queue(&self) -> queue::merge_queue_client::MergeQueueClient<Transport> {
        queue::merge_queue_client::MergeQueueClient::new(self.0.clone())
            .max_decoding_message_size(usize::MAX)
    }

    pub fn gateway(
        &self,
    ) -> gateway::submit_queue_gateway_client::SubmitQueueGatewayClient<Transport> {
        gateway::submit_queue_gateway_client::SubmitQueueGatewayClient::new(self.0.clone())
            .max_decoding_message_size(usize::MAX)
    }
}

/// How a daemon's certificate is checked.
#[derive(Clone, Default)]
pub struct Trust {
    /// PEM certificates, in place of the system's.
    pub ca: Option<Vec<u8>>,
    /// The name that it must have, in place of the address's host.
    pub name: Option<String>,
}

impl Trust {
    /// Takes what [`Client::new`] does.
    pub fn endpoint(&self, addr: &str) -> Result<Endpoint, String> {
        let url = if addr.contains("://") { addr.to_owned() } else { format!("http://{addr}") };
        let endpoint = Endpoint::from_shared(url).map_err(|_| {
            format!("{addr:?} is no address; write it like 127.0.0.1:8081 or https://example.com")
        })?;
        if endpoint.uri().scheme_str() != Some("https") {
            return Ok(endpoint);
        }
        let tls = match &self.ca {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        let tls = self.name.iter().fold(tls, ClientTlsConfig::domain_name);
        endpoint.tls_config(tls).map_err(|error| format!("cannot set TLS up: {error:?}"))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}
