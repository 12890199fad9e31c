//! Binds the generic SDK to one contract.

/// Generates a contract's types: a module for each proto package, and `topics`. It takes the
/// contract's name, its world, and the WIT of the stage interface and of the contract.
#[macro_export]
macro_rules! contract {
    ($package:ident, $world:literal, [$($path:literal),+]) => {
        #[allow(unsafe_code, clippy::all, reason = "generated")]
        mod generated {
            $crate::wit_bindgen::generate!({
                path: [$($path),+],
                world: $world,
                pub_export_macro: true,
                runtime_path: "stagehost_sdk::wit_bindgen::rt",
                generate_all,
                generate_unused_types: true,
                with: {
                    "stagehost:stage/types@0.1.0": stagehost_sdk::bindings::stagehost::stage::types,
                    "stagehost:stage/state@0.1.0": stagehost_sdk::bindings::stagehost::stage::state,
                    "stagehost:stage/settings@0.1.0": stagehost_sdk::bindings::stagehost::stage::settings,
                    "stagehost:stage/log@0.1.0": stagehost_sdk::bindings::stagehost::stage::log,
                    "stagehost:stage/metrics@0.1.0": stagehost_sdk::bindings::stagehost::stage::metrics,
                },
            });
        }
        pub use generated::contract::$package::*;
        #[allow(unused_imports, reason = "a stage may use only some of them")]
        pub use generated::*;
    };
}

/// Exports a stage. The first argument is the module that holds the [`contract!`].
///
/// `handle` is a `fn(&mut Context<Payload>, &Delivery, Payload) -> Result<Outcome>`. `check`, if
/// given, is a `fn(&str) -> Vec<String>` that finds the problems in settings. `shapes` is a list of
/// [`crate::state::Versioned::shape`]s.
#[macro_export]
macro_rules! stage {
    (
        $($contract:ident)::+,
        consumes: [$($consumes:literal),* $(,)?],
        publishes: [$($publishes:literal),* $(,)?],
        handle: $handle:expr
        $(, check: $check:expr)?
        $(, shapes: $shapes:expr)? $(,)?
    ) => {
        #[allow(unsafe_code, reason = "generated")]
        const _: () = {
            use $($contract)::+ as contract;
            use contract::topics;

            struct Stage;

            impl contract::Guest for Stage {
                fn describe() -> contract::Description {
                    contract::Description {
                        name: env!("CARGO_PKG_NAME").into(),
                        version: env!("CARGO_PKG_VERSION").into(),
                        consumes: vec![$($consumes.into()),*],
                        publishes: vec![$($publishes.into()),*],
                        shapes: None$(.or(Some(Vec::from($shapes))))?.unwrap_or_default(),
                    }
                }

                fn check(_settings: String) -> Vec<String> {
                    None$(.or(Some($check(&_settings))))?.unwrap_or_default()
                }

                fn handle(delivery: $crate::Delivery, payload: topics::Payload) -> topics::Decision {
                    let mut context = $crate::Context::new(delivery.scope.clone(), delivery.now_ms);
                    let outcome = $handle(&mut context, &delivery, payload);
                    let publishes = context.into_publishes();
                    let publishes: Vec<_> =
                        publishes.map(|(payload, envelope)| topics::Outgoing { payload, envelope }).collect();
                    match outcome {
                        Ok($crate::Outcome::Done) if publishes.is_empty() => topics::Decision::Ack,
                        Ok($crate::Outcome::Done) => topics::Decision::Publish(publishes),
                        Ok($crate::Outcome::Hold(delay, reason)) => {
                            let delay_ms = delay.as_millis().try_into().unwrap_or(u32::MAX);
                            topics::Decision::Hold(topics::Hold { delay_ms, reason, publishes })
                        }
                        Err($crate::Error(rejection)) => topics::Decision::Reject(rejection),
                    }
                }
            }

            contract::export!(Stage with_types_in contract);
        };
    };
}
