//! Mistakes found at load. They are collected so that one report names them all.

use std::fmt;

#[derive(Clone, Debug, Default, thiserror::Error)]
pub struct Problems(Vec<String>);

impl Problems {
    pub fn push(&mut self, problem: impl Into<String>) {
        let problem = problem.into();
        if !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }

    /// Adds `other`, saying where each of its problems lies.
    pub fn extend(&mut self, place: &str, other: Problems) {
        other.0.iter().for_each(|problem| self.push(format!("{place}: {problem}")));
    }

    pub fn merge(&mut self, other: Problems) {
        other.0.into_iter().for_each(|problem| self.push(problem));
    }

    pub fn or<T>(self, value: T) -> Result<T, Problems> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }
}

impl From<String> for Problems {
    fn from(problem: String) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [only] = self.0.as_slice() {
            return f.write_str(only);
        }
        write!(f, "{} problems:", self.0.len())?;
        self.0.iter().try_for_each(|problem| write!(f, "\n- {problem}"))
    }
}

/// The fix for an unknown name: the nearest known one, or else all of them.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let nearest = known.iter().map(|name| (strsim::damerau_levenshtein(unknown, name), name)).min();
    match nearest {
        Some((distance, name)) if distance <= 2 => format!("did you mean `{name}`?"),
        Some(_) => format!("expected one of: {}", known.join(", ")),
        None => "there are none".to_owned(),
    }
}
