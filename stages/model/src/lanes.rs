//! Which changes can affect each other's results.

use std::collections::BTreeMap;

use glob::{MatchOptions, Pattern};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[serde(
    expecting = "`lanes` must be \"all\", \"directory\", \"file\", \"targets\", \"none\", or a table of lists of path patterns"
)]
pub enum Lanes {
    /// Every change depends on all ahead of it.
    All,
    /// No change depends on another.
    None,
    File,
    /// By the folder that directly holds a file.
    Directory,
    /// By file, and by the build targets that are reported for a change.
    Targets,
    /// Each lane's path patterns.
    #[serde(untagged)]
    Patterns(BTreeMap<String, Vec<String>>),
}

/// The lanes that a change touches, as sorted hashes of their names; or `None` for every lane. Two
/// names with one hash only make their changes wait for each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Footprint(pub Option<Vec<u32>>);

impl Lanes {
    /// A change with more paths than this, or more targets, is taken to touch everything.
    pub const MOST_PATHS: usize = 1000;

    /// `None` stands for every path. So does a path that no lane claims, and having no targets.
    pub fn footprint(&self, paths: Option<&[String]>, targets: &[String]) -> Footprint {
        let paths = paths
            .filter(|paths| paths.len() <= Self::MOST_PATHS)
            .map(|paths| paths.iter().map(String::as_str));
        let names: Option<Vec<&str>> = match self {
            Self::All => None,
            Self::None => Some(Vec::new()),
            Self::File => paths.map(Iterator::collect),
            Self::Directory => paths.map(|paths| {
                paths.map(|path| path.rsplit_once('/').map_or("", |(folder, _)| folder)).collect()
            }),
            Self::Targets => {
                let paths = paths.filter(|_| (1..=Self::MOST_PATHS).contains(&targets.len()));
                paths.map(|paths| paths.chain(targets.iter().map(String::as_str)).collect())
            }
            Self::Patterns(lanes) => paths.and_then(|paths| claimed(lanes, paths)),
        };
        let hash = |name| {
            Sha256::digest(name)[..4].iter().fold(0, |hash, &byte| hash << 8 | u32::from(byte))
        };
        names.map(|names| names.into_iter().map(hash).collect()).unwrap_or_default()
    }

    pub(crate) fn problem(&self) -> Option<String> {
        let Self::Patterns(lanes) = self else { return None };
        compile(lanes).err()
    }
}

fn claimed<'a, 'p>(
    lanes: &'a BTreeMap<String, Vec<String>>,
    paths: impl Iterator<Item = &'p str>,
) -> Option<Vec<&'a str>> {
    let (patterns, mut names) = (compile(lanes).ok()?, Vec::new());
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    for path in paths {
        let mut own =
            patterns.iter().filter(|(_, pattern)| pattern.matches_with(path, options)).peekable();
        own.peek()?;
        names.extend(own.map(|(name, _)| *name));
    }
    Some(names)
}

/// Each pattern, with its lane's name.
fn compile(lanes: &BTreeMap<String, Vec<String>>) -> Result<Vec<(&str, Pattern)>, String> {
    let pattern = |text: &str| {
        let within = if text.ends_with('/') { "**" } else { "" };
        let pattern =
            Pattern::new(&[text.trim_start_matches("./").trim_start_matches('/'), within].concat());
        pattern.map_err(|error| format!("{text:?} is no pattern: {}", error.msg))
    };
    lanes
        .iter()
        .flat_map(|(name, own)| own.iter().map(|text| Ok((name.as_str(), pattern(text)?))))
        .collect()
}

impl Footprint {
    pub fn overlaps(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Some(own), Some(other)) => own.iter().any(|lane| other.binary_search(lane).is_ok()),
            _ => true,
        }
    }
}

impl FromIterator<u32> for Footprint {
    fn from_iter<I: IntoIterator<Item = u32>>(lanes: I) -> Self {
        let mut lanes = Vec::from_iter(lanes);
        lanes.sort_unstable();
        lanes.dedup();
        Self(Some(lanes))
    }
}
