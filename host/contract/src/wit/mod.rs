//! How a contract looks in WIT. The generator and the runtime both follow the rules here, which is
//! what lets the runtime match a component's types to descriptors by name.

mod generate;

pub use generate::generate;
use heck::ToKebabCase;
use prost_reflect::{Kind, MessageDescriptor};

/// The case that every enum gains for a number which the contract does not define.
pub const UNRECOGNIZED: &str = "unrecognized";

/// The WIT name of a proto name or topic key.
pub fn name(proto: &str) -> String {
    let mut name = String::new();
    for word in proto.to_kebab_case().split('-') {
        // Not every WIT tool lets a word start with a digit.
        match (name.is_empty(), word.starts_with(|c: char| c.is_ascii_digit())) {
            (true, true) => name.push('n'),
            (false, false) => name.push('-'),
            _ => {}
        }
        name.push_str(word);
    }
    name
}

/// Whether a message crosses as JSON text: WIT has no recursive types, and no open ones.
pub fn crosses_as_json(message: &MessageDescriptor) -> bool {
    if message.full_name() == "google.protobuf.Any" {
        return true;
    }
    let mut reached = vec![message.clone()];
    let mut next = 0;
    while let Some(current) = reached.get(next).cloned() {
        next += 1;
        for field in current.fields() {
            match field.kind() {
                Kind::Message(inner) if inner == *message => return true,
                Kind::Message(inner) if !reached.contains(&inner) => reached.push(inner),
                _ => {}
            }
        }
    }
    false
}

/// Whether a message has nothing to carry. WIT has no empty record.
pub fn is_empty(message: &MessageDescriptor) -> bool {
    message.fields().len() == 0
}
