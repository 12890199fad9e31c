use contract::topics::Payload;
use serde::Deserialize;
use stagehost_sdk::{Context, Delivery, Error, Outcome, Result, settings, state};

mod contract {
    include!("../bindings/contract.rs");
}

stagehost_sdk::stage!(contract, consumes: ["batch"], publishes: [], handle: handle);

#[derive(Deserialize)]
struct Settings {
    protected: String,
}

#[derive(Deserialize)]
struct Request {
    uris: Vec<String>,
}

#[derive(Deserialize)]
struct Change {
    paths: Option<Vec<String>>,
}

fn handle(_: &mut Context<Payload>, _: &Delivery, payload: Payload) -> Result<Outcome> {
    let Payload::Batch(message) = payload else { return Ok(Outcome::Done) };
    let Settings { protected } = settings::get()?.ok_or("it has no settings")?;
    let number = message.id.rsplit('/').next().unwrap_or_default();
    let request: Option<Request> = state::get(&format!("request/{number:0>12}"))?;
    for uri in request.into_iter().flat_map(|request| request.uris) {
        let paths = state::get::<Change>(&format!("change/{uri}"))?.and_then(|change| change.paths);
        let paths =
            paths.ok_or_else(|| Error::dead_letter("it changes too many files to check"))?;
        if let Some(path) = paths.iter().find(|path| path.starts_with(&protected)) {
            return Err(Error::dead_letter(format!("{path} is protected")));
        }
    }
    Ok(Outcome::Done)
}
