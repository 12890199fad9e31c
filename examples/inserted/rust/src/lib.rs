use contract::topics::Payload;
use stagehost_sdk::{Context, Delivery, Outcome, Result};

mod contract {
    include!("../bindings/contract.rs");
}

stagehost_sdk::stage!(contract, consumes: ["batch"], publishes: [], handle: handle);

/// `Done` passes the message on, `Hold` keeps it back, and `Error::dead_letter` ends its request.
fn handle(_: &mut Context<Payload>, _: &Delivery, _: Payload) -> Result<Outcome> {
    Ok(Outcome::Done)
}
