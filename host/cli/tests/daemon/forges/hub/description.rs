//! GitHub's published OpenAPI description, against which every request to the fake and every answer is
//! checked. It is stricter than the description in one way: a field that is not named there is a mistake.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Map, Value, json};

const PACKAGE: &str = "@octokit/openapi@24.0.0";

const JSON: &str = "application/json";

pub static DESCRIPTION: LazyLock<Description> = LazyLock::new(Description::load);

pub struct Description(Value);

/// What to do about a required field that is missing.
#[derive(Clone, Copy, PartialEq)]
enum Gaps {
    Refuse,
    /// The fake has nothing to say about most of an answer.
    Fill,
}

impl Description {
    fn load() -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(PACKAGE.replace(['@', '/'], "_"));
        let file = folder.join("description.json");
        if !file.exists() {
            std::fs::create_dir_all(&folder).unwrap();
            let script = r#"tar -xzOf "$(npm pack --silent "$0")" package/generated/api.github.com.json >$$ && mv $$ "$1""#;
            let fetched = Command::new("sh")
                .args(["-c", script, PACKAGE])
                .arg(&file)
                .current_dir(folder)
                .status();
            assert!(
                fetched.unwrap().success(),
                "cannot get {PACKAGE}; `cargo xtask setup` installs npm"
            );
        }
        Self(serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap())
    }

    fn operation(&self, (method, template): (&str, &str)) -> Result<&Value, String> {
        self.0["paths"][template]
            .get(method.to_lowercase())
            .ok_or(format!("there is no {method} {template}"))
    }

    pub fn check_request(
        &self,
        name: (&str, &str),
        query: &[(String, String)],
        body: &Value,
    ) -> Result<(), String> {
        let operation = self.operation(name)?;
        for (key, text) in query {
            let mut all = operation["parameters"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|own| self.resolved(own));
            let own = all.find(|own| own["name"] == *key && own["in"] == "query");
            let schema =
                self.resolved(&own.ok_or(format!("{name:?} has no parameter `{key}`"))?["schema"]);
            let value = if schema["type"] == "integer" {
                text.parse().unwrap_or_default()
            } else {
                json!(text)
            };
            self.conformed(schema, value, Gaps::Refuse)?;
        }
        match &operation["requestBody"] {
            expected if body.is_null() && expected["required"] != true => Ok(()),
            Value::Null => Err(format!("{name:?} takes no body")),
            expected => self
                .conformed(&expected["content"][JSON]["schema"], body.clone(), Gaps::Refuse)
                .map(drop),
        }
    }

    pub fn answer(&self, name: (&str, &str), status: u16, body: Value) -> Result<Value, String> {
        let described = &self.resolved(&self.operation(name)?["responses"][status.to_string()])["content"]
            [JSON];
        let schema = match described.get("schema") {
            Some(schema) => schema,
            None if status == 204 && self.operation(name)?["responses"]["204"].is_object() => {
                return Ok(Value::Null);
            }
            // Any operation can be refused.
            None if status >= 400 => &self.0["components"]["schemas"]["basic-error"],
            None => return Err(format!("{name:?} never answers {status}")),
        };
        self.conformed(schema, body, Gaps::Fill).map_err(|why| format!("{name:?}: {why}"))
    }

    pub fn webhook(&self, name: &str, body: Value) -> Value {
        self.conformed(
            &self.0["components"]["schemas"][format!("webhook-{name}")],
            body,
            Gaps::Fill,
        )
        .unwrap()
    }

    fn resolved<'a>(&'a self, schema: &'a Value) -> &'a Value {
        schema["$ref"]
            .as_str()
            .map_or(schema, |to| self.resolved(self.0.pointer(&to[1..]).unwrap()))
    }

    fn conformed(&self, schema: &Value, value: Value, gaps: Gaps) -> Result<Value, String> {
        let schema = self.resolved(schema);
        if value.is_null() && schema["nullable"] == true {
            return Ok(value);
        } else if let Some(choices) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
            let fitting =
                choices.iter().find_map(|choice| self.conformed(choice, value.clone(), gaps).ok());
            return fitting.ok_or_else(|| format!("nothing that is described looks like {value}"));
        } else if let Some(parts) = schema["allOf"].as_array() {
            return self.conformed(&self.joined(parts), value, gaps);
        }
        let (kind, size) = match &value {
            Value::Null => ("null", 0),
            Value::Bool(_) => ("boolean", 0),
            Value::Number(_) => (if schema["type"] == "number" { "number" } else { "integer" }, 0),
            Value::String(text) => ("string", text.chars().count()),
            Value::Array(items) => ("array", items.len()),
            Value::Object(fields) => ("object", fields.len()),
        };
        if schema["type"].as_str().is_some_and(|own| own != kind)
            || schema["enum"].as_array().is_some_and(|all| !all.contains(&value))
            || ["maxLength", "maxItems", "maxProperties"]
                .iter()
                .any(|key| schema[key].as_u64().is_some_and(|most| size as u64 > most))
        {
            return Err(format!("{value} does not fit {:.300}", schema.to_string()));
        }
        match (value, schema["properties"].as_object()) {
            (Value::Array(items), _) => {
                items.into_iter().map(|item| self.conformed(&schema["items"], item, gaps)).collect()
            }
            (Value::Object(fields), Some(known)) => {
                let mut whole = Map::new();
                for name in
                    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
                {
                    match known.get(name).filter(|_| !fields.contains_key(name)) {
                        Some(field) if gaps == Gaps::Fill => {
                            drop(whole.insert(name.to_owned(), self.filler(field)?))
                        }
                        Some(_) => return Err(format!("`{name}` is missing")),
                        None => {}
                    }
                }
                for (name, own) in fields {
                    let field = known
                        .get(&name)
                        .ok_or_else(|| format!("no field `{name}` is described"))?;
                    whole.insert(name, self.conformed(field, own, gaps)?);
                }
                Ok(whole.into())
            }
            (value, _) => Ok(value),
        }
    }

    fn joined(&self, parts: &[Value]) -> Value {
        let (mut properties, mut required) = (Map::new(), Vec::new());
        for part in parts.iter().map(|part| self.resolved(part)) {
            for (name, field) in part["properties"].as_object().into_iter().flatten() {
                properties.entry(name).or_insert_with(|| field.clone());
            }
            required.extend(part["required"].as_array().into_iter().flatten());
        }
        json!({ "type": "object", "properties": properties, "required": required })
    }

    fn filler(&self, schema: &Value) -> Result<Value, String> {
        let schema = self.resolved(schema);
        if let Some(first) = schema["anyOf"].get(0).or(schema["oneOf"].get(0)) {
            return self.filler(first);
        }
        Ok(match schema["type"].as_str() {
            _ if schema["nullable"] == true => Value::Null,
            Some("array") => json!([]),
            Some("boolean") => json!(false),
            Some("integer" | "number") => json!(1),
            Some("string") if schema["format"] == "date-time" => json!("2026-01-01T00:00:00Z"),
            Some("string") if schema["format"] == "uri" => json!("https://hub.invalid"),
            Some("string") => schema["enum"].get(0).cloned().unwrap_or(json!("x")),
            _ => self.conformed(schema, json!({}), Gaps::Fill)?,
        })
    }
}

#[test]
fn what_github_does_not_describe_is_noticed() {
    let (status, list) =
        (("POST", "/repos/{owner}/{repo}/statuses/{sha}"), ("GET", "/repos/{owner}/{repo}/pulls"));
    assert_eq!(DESCRIPTION.check_request(status, &[], &json!({ "state": "pending" })), Ok(()));
    for body in [
        json!({}),
        json!({ "state": "green" }),
        json!({ "state": "error", "context": 1 }),
        json!({ "state": "error", "url": "" }),
    ] {
        assert!(DESCRIPTION.check_request(status, &[], &body).is_err(), "{body}");
    }
    for (name, value) in [("limit", "1"), ("page", "one"), ("sort", "oldest")] {
        assert!(
            DESCRIPTION.check_request(list, &[(name.into(), value.into())], &Value::Null).is_err(),
            "{name}"
        );
    }
    assert!(
        DESCRIPTION.answer(list, 200, json!([{ "number": null }])).is_err()
            && DESCRIPTION.answer(list, 201, json!([])).is_err()
    );
}
