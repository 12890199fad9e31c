use contract::{orders::Counted, topics::Payload};
use stagehost_sdk::{Context, Delivery, Error, Outcome, Result, metrics, settings, state};

mod contract {
    include!("../bindings/contract.rs");
}

stagehost_sdk::stage!(contract, consumes: ["placed"], publishes: ["counted"], handle: handle);

#[derive(serde::Deserialize)]
struct Settings {
    most_items: u32,
}

fn handle(cx: &mut Context<Payload>, _: &Delivery, payload: Payload) -> Result<Outcome> {
    let Payload::Placed(order) = payload else { return Ok(Outcome::Done) };
    if settings::get()?.is_some_and(|settings: Settings| order.items > settings.most_items) {
        return Err(Error::dead_letter("too many items"));
    }
    let key = format!("total/{}", order.customer);
    let total = state::get(&key)?.unwrap_or(0) + order.items;
    state::put(&key, &total)?;
    metrics::add("orders", 1);
    let counted = Counted { customer: order.customer.clone(), total };
    cx.publish(&order.customer, Payload::Counted(counted));
    Ok(Outcome::Done)
}

#[test]
fn orders_add_up() -> Result<()> {
    use stagehost_sdk::testing;

    testing::set_settings(r#"{"most_items": 10}"#);
    let order = |items| Payload::Placed(contract::orders::Placed { customer: "c1".into(), items });
    testing::deliver(handle, order(2))?;
    testing::deliver(handle, order(3))?;
    assert!(testing::deliver(handle, order(11)).is_err());
    assert_eq!((state::get("total/c1")?, testing::counter("orders")), (Some(5), 2));
    Ok(())
}
