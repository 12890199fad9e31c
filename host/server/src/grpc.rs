//! gRPC, for messages that are known only by their descriptors.

use std::pin::Pin;
use std::sync::Arc;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::{Grpc, UnaryService};

use crate::methods::Method;

pub(crate) async fn call(method: Arc<Method>, request: Request) -> Response {
    let mut grpc = Grpc::new(Dynamic(method.descriptor.input()))
        .max_decoding_message_size(method.largest_request());
    grpc.unary(Unary(method), request).await.into_response()
}

struct Unary(Arc<Method>);

impl UnaryService<DynamicMessage> for Unary {
    type Response = DynamicMessage;
    type Future =
        Pin<Box<dyn Future<Output = tonic::Result<tonic::Response<DynamicMessage>>> + Send>>;

    fn call(&mut self, request: tonic::Request<DynamicMessage>) -> Self::Future {
        let method = self.0.clone();
        Box::pin(async move { method.call(request.into_inner()).await.map(tonic::Response::new) })
    }
}

/// Decodes the message that it names, and encodes any.
#[derive(Clone)]
pub(crate) struct Dynamic(pub MessageDescriptor);

impl Codec for Dynamic {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, reply: DynamicMessage, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        reply.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        let request = DynamicMessage::decode(self.0.clone(), buffer);
        let invalid = |error| format!("the request is no {}: {error}", self.0.full_name());
        request.map(Some).map_err(|error| Status::invalid_argument(invalid(error)))
    }
}
