//! Pulls a component from an OCI registry.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};

/// Holds `user:password` for a registry that wants them.
const AUTH_VARIABLE: &str = "STAGEHOST_REGISTRY_AUTH";

const LARGEST_COMPONENT: usize = 128 << 20;

/// The client checks the manifest against the reference's digest, and the layer against the manifest's.
pub async fn pull(reference: &str) -> Result<Vec<u8>> {
    let form = "write it as oci://REGISTRY/NAME@sha256:DIGEST";
    let reference: Reference =
        reference.parse().with_context(|| format!("{reference:?} is no OCI reference; {form}"))?;
    ensure!(
        reference.digest().is_some(),
        "a tag can move, so the reference needs a digest; {form}"
    );
    let is_local =
        matches!(reference.registry().split(':').next(), Some("localhost" | "127.0.0.1"));
    let protocol = if is_local { ClientProtocol::Http } else { ClientProtocol::Https };
    let client = Client::try_from(ClientConfig { protocol, ..ClientConfig::default() })?;
    let auth = match std::env::var(AUTH_VARIABLE).unwrap_or_default().split_once(':') {
        Some((user, password)) => RegistryAuth::Basic(user.to_owned(), password.to_owned()),
        None => RegistryAuth::Anonymous,
    };
    let failed = || {
        format!(
            "cannot pull {reference}; if it needs credentials, put user:password in {AUTH_VARIABLE}"
        )
    };
    let (manifest, _) = client.pull_image_manifest(&reference, &auth).await.with_context(failed)?;
    let layers: Vec<_> =
        manifest.layers.iter().filter(|layer| layer.media_type.ends_with("wasm")).collect();
    let [layer] = layers[..] else {
        bail!("{reference} must have exactly one application/wasm layer")
    };
    let size = usize::try_from(layer.size)?;
    ensure!(size <= LARGEST_COMPONENT, "{reference} has more than {LARGEST_COMPONENT} bytes");
    // A fixed buffer also stops a registry that sends more than it said.
    let mut wasm = vec![0; size];
    client.pull_blob(&reference, layer, Cursor::new(&mut wasm[..])).await.with_context(failed)?;
    Ok(wasm)
}
