//! Writes the WIT package for a contract.

use std::collections::{BTreeMap, BTreeSet};

use prost_reflect::{
    EnumDescriptor, FieldDescriptor, FileDescriptor, Kind, MessageDescriptor, ServiceDescriptor,
};

use super::{UNRECOGNIZED, crosses_as_json, is_empty, name};
use crate::{Contract, Problems};

const STAGE_TYPES: &str = "stagehost:stage/types@0.1.0";

const KEYWORDS: &str = "as async bool borrow char constructor enum error-context export f32 f64 \
    flags from func future import include interface list map option own package record resource \
    result s16 s32 s64 s8 static stream string tuple type u16 u32 u64 u8 use variant with world";

const DECISION: &str = "    record outgoing {
        payload: payload,
        envelope: envelope,
    }

    record hold {
        delay-ms: u32,
        /// What the delivery waits for, shown to operators.
        reason: string,
        publishes: list<outgoing>,
    }

    variant decision {
        /// Commit the writes, publish and ack.
        publish(list<outgoing>),
        /// Commit the writes and ack.
        ack,
        /// Commit the writes and publishes, and deliver again after the delay. The partition waits,
        /// and no attempt is used.
        hold(hold),
        /// Drop the writes, then retry or dead-letter.
        reject(rejection),
    }
";

/// Returns the package `contract:<package>`: an interface per proto package, the world `stage`, and
/// a world for each service. Fails where two proto names would become one WIT name.
pub fn generate(package: &str, contract: &Contract) -> Result<String, Problems> {
    let mut generator = Generator::default();
    generator.topics(contract);
    let mut worlds = format!(
        "world stage {{\n    include stagehost:stage/base@0.1.0;\n    use {STAGE_TYPES}.{{delivery}};\n    \
         use topics.{{payload, decision}};\n\n    \
         export handle: func(delivery: delivery, payload: payload) -> decision;\n}}\n"
    );
    for service in contract.pool().services() {
        let interface = generator.service(&service);
        worlds +=
            &format!("\nworld {interface}-service {{\n    export {};\n}}\n", escape(&interface));
    }

    let mut wit = format!(
        "// Generated from the contract's .proto files. Do not edit.\npackage contract:{};\n\n{worlds}",
        escape(&name(package))
    );
    for (interface, Interface { uses, items }) in &generator.interfaces {
        let uses: String = uses.iter().map(|path| format!("    use {path};\n")).collect();
        let parts = [&uses].into_iter().chain(items).filter(|part| !part.is_empty());
        let body = parts.map(String::as_str).collect::<Vec<_>>().join("\n");
        wit += &format!("\ninterface {} {{\n{body}}}\n", escape(interface));
    }
    generator.problems.or(wit)
}

#[derive(Default)]
struct Generator {
    interfaces: BTreeMap<String, Interface>,
    /// For each WIT name within its parent, the proto name that took it.
    claimed: BTreeMap<(String, String), String>,
    problems: Problems,
}

#[derive(Default)]
struct Interface {
    uses: BTreeSet<String>,
    items: Vec<String>,
}

impl Generator {
    fn topics(&mut self, contract: &Contract) {
        self.claim("", "topics", "the interface for topics");
        self.claim("", "stage", "the world for stages");
        let mut cases = String::new();
        for (key, message) in contract.topics() {
            let case = self.member("payload", key);
            cases += &match self.content("topics", message) {
                Some(content) => format!("        {case}({content}),\n"),
                None => format!("        {case},\n"),
            };
        }
        let topics = self.interface("topics");
        topics.uses.insert(format!("{STAGE_TYPES}.{{envelope, rejection}}"));
        topics.items.push(format!(
            "    /// A case per topic key.\n    variant payload {{\n{cases}    }}\n"
        ));
        topics.items.push(DECISION.to_owned());
    }

    fn service(&mut self, service: &ServiceDescriptor) -> String {
        let interface = name(service.name());
        self.claim("", &interface, service.full_name());
        for method in service.methods() {
            if method.is_client_streaming() || method.is_server_streaming() {
                self.problems
                    .push(format!("{} streams; only unary methods work", method.full_name()));
            }
            let request = self.content(&interface, &method.input());
            let request =
                request.map(|request| format!(", request: {request}")).unwrap_or_default();
            let reply = match self.content(&interface, &method.output()) {
                Some(response) => format!("tuple<{response}, list<outgoing>>"),
                None => "list<outgoing>".to_owned(),
            };
            let function = self.member(&interface, method.name());
            let docs = docs(&method.parent_file(), method.path(), "    ");
            self.interface(&interface).items.push(format!(
                "{docs}    {function}: func(call: call-info{request}) -> result<{reply}, call-status>;\n"
            ));
        }
        let uses = &mut self.interface(&interface).uses;
        uses.insert(format!("{STAGE_TYPES}.{{call as call-info, status as call-status}}"));
        uses.insert("topics.{outgoing}".to_owned());
        interface
    }

    /// The type of a payload, request or response as `user` names it, unless it is empty.
    fn content(&mut self, user: &str, message: &MessageDescriptor) -> Option<String> {
        (!is_empty(message)).then(|| self.kind(user, &Kind::Message(message.clone())))
    }

    fn kind(&mut self, user: &str, kind: &Kind) -> String {
        let (package, full_name) = match kind {
            Kind::Message(message) if crosses_as_json(message) => return "string".into(),
            Kind::Message(message) => (message.package_name(), message.full_name()),
            Kind::Enum(values) => (values.package_name(), values.full_name()),
            Kind::Double => return "f64".into(),
            Kind::Float => return "f32".into(),
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => return "s32".into(),
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => return "s64".into(),
            Kind::Uint32 | Kind::Fixed32 => return "u32".into(),
            Kind::Uint64 | Kind::Fixed64 => return "u64".into(),
            Kind::Bool => return "bool".into(),
            Kind::String => return "string".into(),
            Kind::Bytes => return "list<u8>".into(),
        };
        let home = if package.is_empty() { "messages".to_owned() } else { name(package) };
        let own = name(&full_name[package.len()..]);
        self.claim("", &home, package);
        if self.claim(&home, &own, full_name) {
            let item = match kind {
                Kind::Enum(values) => self.enumeration(&own, values),
                Kind::Message(message) => self.record(&home, &own, message),
                _ => String::new(),
            };
            self.interface(&home).items.push(item);
        }
        if home == user {
            return escape(&own);
        }
        let alias = format!("{home}-{own}");
        self.interface(user).uses.insert(format!(
            "{}.{{{} as {alias}}}",
            escape(&home),
            escape(&own)
        ));
        alias
    }

    fn record(&mut self, home: &str, own: &str, message: &MessageDescriptor) -> String {
        let file = message.parent_file();
        let head = docs(&file, message.path(), "    ");
        if is_empty(message) {
            return format!("{head}    enum {} {{ empty }}\n", escape(own));
        }
        let mut fields = String::new();
        for field in message.fields() {
            if field.containing_oneof().is_none_or(|oneof| oneof.is_synthetic()) {
                let (member, ty) =
                    (self.member(message.full_name(), field.name()), self.field(home, &field));
                fields +=
                    &format!("{}        {member}: {ty},\n", docs(&file, field.path(), "        "));
            }
        }
        for oneof in message.oneofs().filter(|oneof| !oneof.is_synthetic()) {
            let variant = format!("{own}-{}", name(oneof.name()));
            self.claim(home, &variant, oneof.full_name());
            let mut cases = String::new();
            for field in oneof.fields() {
                let case = self.member(oneof.full_name(), field.name());
                cases += &match field.kind() {
                    Kind::Message(message) if is_empty(&message) => format!("        {case},\n"),
                    kind => format!("        {case}({}),\n", self.kind(home, &kind)),
                };
            }
            let variant = escape(&variant);
            self.interface(home).items.push(format!("    variant {variant} {{\n{cases}    }}\n"));
            let member = self.member(message.full_name(), oneof.name());
            fields += &format!("        {member}: option<{variant}>,\n");
        }
        format!("{head}    record {} {{\n{fields}    }}\n", escape(own))
    }

    fn field(&mut self, home: &str, field: &FieldDescriptor) -> String {
        match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let key = self.kind(home, &entry.map_entry_key_field().kind());
                let value = self.kind(home, &entry.map_entry_value_field().kind());
                format!("list<tuple<{key}, {value}>>")
            }
            kind if field.is_list() => format!("list<{}>", self.kind(home, &kind)),
            kind if field.supports_presence() => format!("option<{}>", self.kind(home, &kind)),
            kind => self.kind(home, &kind),
        }
    }

    fn enumeration(&mut self, own: &str, values: &EnumDescriptor) -> String {
        let file = values.parent_file();
        self.claim(values.full_name(), UNRECOGNIZED, "the case for undefined numbers");
        let mut numbers = BTreeSet::new();
        let mut cases = String::new();
        // An alias shares its number, and so its case.
        for value in values.values().filter(|value| numbers.insert(value.number())) {
            let case = self.member(values.full_name(), value.name());
            cases += &format!("{}        {case},\n", docs(&file, value.path(), "        "));
        }
        format!(
            "{}    enum {} {{\n{cases}        /// A number that the contract does not define. It cannot be \
             published.\n        {UNRECOGNIZED},\n    }}\n",
            docs(&file, values.path(), "    "),
            escape(own)
        )
    }

    fn member(&mut self, parent: &str, proto: &str) -> String {
        self.claim(parent, &name(proto), proto);
        escape(&name(proto))
    }

    /// Returns whether the name was free.
    fn claim(&mut self, parent: &str, wit: &str, proto: &str) -> bool {
        let previous = self.claimed.insert((parent.to_owned(), wit.to_owned()), proto.to_owned());
        if let Some(other) = previous.as_ref().filter(|other| *other != proto) {
            let place = if parent.is_empty() { "the contract" } else { parent };
            self.problems.push(format!(
                "{place}: `{other}` and `{proto}` are both `{wit}` in WIT; rename one"
            ));
        }
        previous.is_none()
    }

    fn interface(&mut self, name: &str) -> &mut Interface {
        self.interfaces.entry(name.to_owned()).or_default()
    }
}

fn escape(name: &str) -> String {
    let is_keyword = KEYWORDS.split(' ').any(|keyword| keyword == name);
    if is_keyword { format!("%{name}") } else { name.to_owned() }
}

/// The comment above a proto item, as WIT documentation.
fn docs(file: &FileDescriptor, path: &[i32], indent: &str) -> String {
    let locations = file.file_descriptor_proto().source_code_info.iter().flat_map(|i| &i.location);
    let comments = locations.filter(|location| location.path == path);
    let lines = comments.flat_map(|location| location.leading_comments().lines());
    lines.map(|line| format!("{indent}///{line}\n")).collect()
}
