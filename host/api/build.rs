//! Generates the clients. protox stands in for `protoc`, so nothing has to be installed.

use std::error::Error;
use std::path::Path;

use prost::Message;

const FILES: [&str; 4] = [
    "stagehost/admin/v1/admin.proto",
    "stagehost/forge/v1/forge.proto",
    "stagehost/queue/v1/queue.proto",
    "uber/submitqueue/gateway/gateway.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let descriptors = protox::compile(FILES, ["../../proto"])?;
    let encoded = descriptors.encode_to_vec();
    tonic_prost_build::configure().build_server(false).compile_fds(descriptors)?;
    pbjson_build::Builder::new()
        .register_descriptors(&encoded)?
        .preserve_proto_field_names()
        .emit_fields()
        .build(&[".stagehost", ".uber"])?;
    let (out, admin) = (std::env::var("OUT_DIR")?, protox::compile(&FILES[..1], ["../../proto"])?);
    std::fs::write(Path::new(&out).join("all.bin"), encoded)?;
    Ok(std::fs::write(Path::new(&out).join("admin.bin"), admin.encode_to_vec())?)
}
