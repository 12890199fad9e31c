//! Evaluates workflow expressions as far as the event and the ref determine them.

use github_actions_expressions::call::{Call, Function};
use github_actions_expressions::op::{BinExpr, BinOp};
use github_actions_expressions::{Evaluation, Expr};

/// What is known about one workflow run.
pub struct Trigger<'a> {
    pub event_name: &'a str,
    /// The full name of the ref.
    pub git_ref: String,
    pub target_branch: &'a str,
}

/// Whether an expression is truthy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truth {
    Never,
    Maybe,
    Always,
}

pub enum Value {
    Known(Evaluation),
    Unknown(Truth),
}

const UNKNOWN: Value = Value::Unknown(Truth::Maybe);

impl Value {
    pub fn truth(&self) -> Truth {
        match self {
            Self::Known(value) if value.as_boolean() => Truth::Always,
            Self::Known(_) => Truth::Never,
            Self::Unknown(truth) => *truth,
        }
    }

    /// As it is interpolated into a string.
    pub fn to_text(&self) -> Option<String> {
        match self {
            Self::Known(value) => Some(value.sema().to_string()),
            Self::Unknown(_) => None,
        }
    }

    fn from_bool(value: bool) -> Self {
        Self::Known(Evaluation::Boolean(value))
    }

    fn from_text(text: &str) -> Self {
        Self::Known(Evaluation::String(text.to_owned()))
    }
}

/// The expressions inside each `${{ }}` of `text`.
pub fn list_expressions(text: &str) -> impl Iterator<Item = &str> {
    text.split("${{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0.trim()))
}

impl Trigger<'_> {
    /// Evaluates the value of an `if` key, in which `${{ }}` is optional.
    pub fn evaluate_condition(&self, condition: &str) -> Truth {
        let condition = condition.trim();
        let inner = condition.strip_prefix("${{").and_then(|rest| rest.strip_suffix("}}"));
        self.evaluate(inner.unwrap_or(condition)).truth()
    }

    /// An expression that does not parse has an unknown value.
    pub fn evaluate(&self, source: &str) -> Value {
        Expr::parse(source).map_or(UNKNOWN, |expression| self.evaluate_node(&expression))
    }

    fn evaluate_node(&self, node: &Expr) -> Value {
        match node {
            Expr::Context(context) => {
                context.as_pattern().map_or(UNKNOWN, |path| self.look_up(&path))
            }
            Expr::BinExpr(BinExpr { lhs, op, rhs }) => {
                apply_operator(op, self.evaluate_node(lhs), self.evaluate_node(rhs))
            }
            Expr::UnExpr { expr, .. } => match self.evaluate_node(expr).truth() {
                Truth::Maybe => UNKNOWN,
                truth => Value::from_bool(truth == Truth::Never),
            },
            Expr::Call(call) => self
                .evaluate_call(call)
                .or_else(|| node.consteval().map(Value::Known))
                .unwrap_or(UNKNOWN),
            _ => node.consteval().map_or(UNKNOWN, Value::Known),
        }
    }

    fn evaluate_call(&self, call: &Call) -> Option<Value> {
        let arguments: Vec<_> = call.args.iter().map(|node| self.evaluate_node(node)).collect();
        let get_text = |index: usize| Some(arguments.get(index)?.to_text()?.to_lowercase());
        let result = match (call.func, &arguments[..]) {
            // As in a run in which every job passes.
            (Function::Success | Function::Always, _) => true,
            (Function::Cancelled, _) => false,
            (Function::Contains, [Value::Known(Evaluation::Array(items)), Value::Known(item)]) => {
                items.iter().any(|other| other.sema() == item.sema())
            }
            (Function::Contains, _) => get_text(0)?.contains(&get_text(1)?),
            (Function::StartsWith, _) => get_text(0)?.starts_with(&get_text(1)?),
            (Function::EndsWith, _) => get_text(0)?.ends_with(&get_text(1)?),
            (Function::Format, [template, values @ ..]) => {
                let mut text = template.to_text()?;
                for (index, value) in values.iter().enumerate() {
                    text = text.replace(&format!("{{{index}}}"), &value.to_text()?);
                }
                return Some(Value::from_text(&text));
            }
            _ => return None,
        };
        Some(Value::from_bool(result))
    }

    fn look_up(&self, path: &str) -> Value {
        let is_pull_request = self.event_name == "pull_request";
        let is_under = |prefix: &str| {
            path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let null = Value::Known(Evaluation::Null);
        match path {
            "github.event_name" => Value::from_text(self.event_name),
            "github.ref" => Value::from_text(&self.git_ref),
            "github.event.ref" if self.event_name == "push" => Value::from_text(&self.git_ref),
            "github.ref_name" => Value::from_text(self.git_ref.trim_start_matches("refs/heads/")),
            "github.ref_type" => Value::from_text("branch"),
            "github.event.repository.default_branch" => Value::from_text(self.target_branch),
            "github.base_ref" if is_pull_request => Value::from_text(self.target_branch),
            "github.head_ref" | "github.event.number" if is_pull_request => {
                Value::Unknown(Truth::Always)
            }
            "github.base_ref" | "github.head_ref" | "github.event.number" => null,
            "github.event.merge_group" if self.event_name == "merge_group" => {
                Value::Unknown(Truth::Always)
            }
            _ if is_under("github.event.pull_request") && !is_pull_request => null,
            _ if is_under("github.event.merge_group") && self.event_name != "merge_group" => null,
            _ => UNKNOWN,
        }
    }
}

fn apply_operator(operator: &BinOp, left: Value, right: Value) -> Value {
    match (operator, left.truth()) {
        (BinOp::And, Truth::Never) | (BinOp::Or, Truth::Always) => left,
        (BinOp::And, Truth::Always) | (BinOp::Or, Truth::Never) => right,
        (BinOp::And, Truth::Maybe) => Value::Unknown(right.truth().min(Truth::Maybe)),
        (BinOp::Or, Truth::Maybe) => Value::Unknown(right.truth().max(Truth::Maybe)),
        _ => match (operator, &left, &right) {
            (BinOp::Eq | BinOp::Neq, Value::Known(left), Value::Known(right)) => {
                Value::from_bool((left.sema() == right.sema()) == (*operator == BinOp::Eq))
            }
            _ => UNKNOWN,
        },
    }
}
