//! An operator's guess at how likely a change is to pass, in place of the rate that the queue learns.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub enum Scorer {
    /// The score of the first bucket that holds the batch's changed lines.
    Heuristic { buckets: Vec<Bucket> },
    /// The mean of its components.
    Composite { components: BTreeMap<String, Scorer> },
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Bucket {
    #[serde(default)]
    min: u64,
    max: Option<u64>,
    score: f64,
}

impl Scorer {
    /// `None` if no bucket holds that many lines.
    pub(crate) fn score(&self, lines: u64) -> Option<f64> {
        match self {
            Self::Heuristic { buckets } => {
                let holds = |bucket: &&Bucket| {
                    (bucket.min..=bucket.max.unwrap_or(u64::MAX)).contains(&lines)
                };
                buckets.iter().find(holds).map(|bucket| bucket.score)
            }
            Self::Composite { components } => {
                let sum: f64 =
                    components.values().map(|scorer| scorer.score(lines)).sum::<Option<_>>()?;
                Some(sum / components.len() as f64)
            }
        }
    }

    pub(crate) fn problems(&self) -> Vec<&'static str> {
        let (is_valid, fix, inner) = match self {
            Self::Heuristic { buckets } => {
                let is_valid = |b: &Bucket| {
                    b.max.is_none_or(|max| b.min <= max) && (0.0..=1.0).contains(&b.score)
                };
                let fix = "give at least one bucket, each with `min` up to `max` and a `score` from 0 to 1";
                (!buckets.is_empty() && buckets.iter().all(is_valid), fix, Vec::new())
            }
            Self::Composite { components } => (
                !components.is_empty(),
                "give at least one of `components`",
                components.values().collect(),
            ),
        };
        inner.into_iter().flat_map(Self::problems).chain((!is_valid).then_some(fix)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn scores() {
        let sized = json!({"type": "heuristic", "buckets": [{"max": 10, "score": 0.9}, {"min": 11, "max": 99, "score": 0.6}]});
        let flat = json!({"type": "heuristic", "buckets": [{"score": 0.2}]});
        let mean = json!({"type": "composite", "components": {"size": sized, "flat": flat}});
        for (scorer, lines, expected) in [
            (&sized, 10, Some(0.9)),
            (&sized, 11, Some(0.6)),
            (&sized, 100, None),
            (&mean, 50, Some(0.4)),
            (&mean, 100, None),
        ] {
            assert_eq!(Scorer::deserialize(scorer).unwrap().score(lines), expected, "{scorer}");
        }
    }
}
