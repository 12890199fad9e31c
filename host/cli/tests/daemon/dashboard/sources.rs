//! The JavaScript passes its linter and its type checker, which holds the dashboard to the contracts.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use prost_reflect::{DescriptorPool, FieldDescriptor, Kind};

const HEAD: &str = "// The replies of the daemon, as types. `cargo xtask wit` makes this file from the contracts.

declare namespace Api {
  type Given<T> = { [K in keyof T]?: T[K] extends unknown[] ? T[K] : Given<T[K]> };
  type Caller<S extends Record<keyof S, [object, object]>> = <M extends keyof S & string>(method: M, request: Given<S[M][0]>) => Promise<S[M][1]>;
";
const SERVICES: [&str; 3] = ["Admin", "MergeQueue", "SubmitQueueGateway"];

#[test]
fn committed_types_are_current() {
    let (pool, mut text) =
        (DescriptorPool::decode(stagehost_api::DESCRIPTORS).unwrap(), HEAD.to_owned());
    let (mut wanted, mut declared) = (Vec::new(), std::collections::BTreeMap::new());
    for service in pool.services().filter(|own| SERVICES.contains(&own.name())) {
        writeln!(text, "  interface {} {{", service.name()).unwrap();
        for method in service.methods() {
            let [input, output] = [method.input(), method.output()].map(Kind::Message);
            writeln!(text, "    {}: [{}, {}];", method.name(), name_of(&input), name_of(&output))
                .unwrap();
            wanted.extend([input, output]);
        }
        text += "  }\n";
    }
    while let Some(kind) = wanted.pop() {
        let name = name_of(&kind);
        let declaration = match kind {
            _ if declared.contains_key(&name) => continue,
            Kind::Enum(own) => format!(
                "type {name} = {};",
                Vec::from_iter(own.values().map(|own| format!("{:?}", own.name()))).join(" | ")
            ),
            Kind::Message(own) => {
                wanted
                    .extend(own.fields().filter(|field| !field.is_map()).map(|field| field.kind()));
                format!("interface {name} {{{} }}", String::from_iter(own.fields().map(field)))
            }
            _ => continue,
        };
        declared.insert(name, format!("  {declaration}\n"));
    }
    // If this fails, run `cargo xtask wit`.
    expect_test::expect_file!["../../../../server/dashboard/api.d.ts"]
        .assert_eq(&(text + &String::from_iter(declared.into_values()) + "}\n"));
}

fn field(field: FieldDescriptor) -> String {
    let own = match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            format!("Record<string, {}>", name_of(&entry.map_entry_value_field().kind()))
        }
        kind => name_of(&kind) + if field.is_list() { "[]" } else { "" },
    };
    format!(" {}{}: {own};", field.json_name(), if field.supports_presence() { "?" } else { "" })
}

fn name_of(kind: &Kind) -> String {
    match kind {
        // The queue has a `Trial` too.
        Kind::Message(own) if own.full_name() == "stagehost.admin.v1.Trial" => "StageTrial",
        Kind::Message(own) => own.name(),
        Kind::Enum(own) => own.name(),
        Kind::Bool => "boolean",
        Kind::Int32 | Kind::Uint32 | Kind::Double | Kind::Float => "number",
        _ => "string",
    }
    .to_owned()
}

#[test]
fn eslint_and_typescript_find_nothing() {
    if which::which("npm").is_err() {
        assert!(std::env::var_os("CI").is_none(), "npm is not installed");
        return eprintln!("skipped the dashboard's checks: run `cargo xtask setup`");
    }
    // In a copy, so that the checkout gets no node_modules.
    let script = r#"mkdir -p "$1" && cd "$1" && rm -rf assets && cp -R "$0"/. . &&
        npm install --silent --no-audit --no-fund && npx --no -- eslint . && npx --no -- tsc"#;
    for folder in ["host/server/dashboard", "bench/peers"] {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
        let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join(sources.file_name().unwrap());
        let output =
            Command::new("sh").args(["-c", script]).args([sources, copy]).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
    }
}
