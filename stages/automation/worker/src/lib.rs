//! One instance for each worker. It notes that its worker has a pack, under `pack/<pack>/<worker>`.

use common_automation::{Context, DONE, PackRegistered, stage};
use serde::Deserialize;
use stagehost_sdk::{Delivery, Outcome, Result, settings, state};

stage!("pack.registered" => PackRegistered: install; publishes: []);

#[derive(Deserialize)]
struct Settings {
    id: String,
}

fn install(
    _: &mut Context,
    _: &Delivery,
    PackRegistered { pack }: PackRegistered,
) -> Result<Outcome> {
    let Settings { id } = settings::get()?.ok_or("the worker has no `id` in its settings")?;
    state::put(&format!("pack/{pack}/{id}"), &id).and(DONE)
}
