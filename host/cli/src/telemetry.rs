//! Where logs and traces go.

use std::io::IsTerminal;

use anyhow::{Result, anyhow};
use opentelemetry::{KeyValue, global};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use serde::Deserialize;
use tracing_subscriber::EnvFilter;

const ENDPOINT_VARIABLES: [&str; 2] =
    ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"];

#[derive(Clone, Copy, Default, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    /// One object on each line.
    Json,
}

/// Sends the last spans as it is dropped.
pub struct Traces(SdkTracerProvider);

/// `RUST_LOG` overrides the level.
pub fn log_at(level: &str, format: LogFormat) {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| format!("{level},lapin=off,sqlx=error,wasmtime=warn").into());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    // It would report a failed write with `eprintln!`, which panics on a full disk or a closed pipe.
    let logger = logger.log_internal_errors(false).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logger.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
}

/// `collector` is a base URL. Without one here or in OpenTelemetry's own variables, there are no traces.
pub fn send_traces(collector: Option<&str>) -> Result<Option<Traces>> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let exporter = match collector {
        Some(url) => SpanExporter::builder()
            .with_http()
            .with_endpoint(format!("{}/v1/traces", url.trim_end_matches('/'))),
        None if ENDPOINT_VARIABLES.into_iter().any(is_set) => SpanExporter::builder().with_http(),
        None => return Ok(None),
    };
    // Its words would repeat the URL, which may hold a password.
    let exporter = exporter.build().map_err(|_| {
        anyhow!("cannot send traces; check `otlp` and the OTEL_EXPORTER_OTLP variables")
    })?;
    let name = (!is_set("OTEL_SERVICE_NAME")).then(|| KeyValue::new("service.name", "stagehost"));
    let resource = Resource::builder().with_attributes(name).build();
    let provider =
        SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
    global::set_text_map_propagator(TraceContextPropagator::new());
    global::set_tracer_provider(provider.clone());
    stagehost_engine::trace::enable();
    Ok(Some(Traces(provider)))
}

impl Drop for Traces {
    fn drop(&mut self) {
        if self.0.shutdown().is_err() {
            tracing::warn!("the last spans were not sent");
        }
    }
}
