//! Makes a new project out of the examples, which are built in.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};
use serde_json::json;

use super::language::Language;
use super::project::{FILE, GENERATED, Project};
use crate::config::Config;
use crate::init::quote;
use crate::pipelines::{Reader, files_in};

static EXAMPLES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../examples");

/// What the examples call themselves.
const PLACEHOLDER: &str = "example";

/// Those of Rust and Python, and the modules that stand beside a contract's own.
const KEYWORDS: &str = "abstract and as assert async await become box break class const continue crate def del do \
    dyn elif else enum except extern false final finally fn for from gen global if impl import in is lambda let loop \
    macro match mod move mut nonlocal not or override pass priv pub raise ref return self static struct super topics \
    trait true try type typeof unsafe unsized use virtual where while with yield";

pub fn create(name: &str, language: Language, before: Option<&str>) -> Result<()> {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_lowercase())
            && word.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9'))
    };
    ensure!(
        name.len() <= 64 && name.split('-').all(is_word),
        "the name must be lower-case words joined by `-`, such as size-check"
    );
    ensure!(
        !KEYWORDS.split(' ').any(|word| word == name),
        "`{name}` is a keyword, and the name becomes a module's; choose another"
    );
    let folder = std::path::absolute(name)?;
    ensure!(!folder.exists(), "{name} exists already; choose another name");

    let head = format!("language = \"{}\"\nstage = \"{name}\"\n", language.name());
    let generated = GENERATED.map(|folder| format!("/{folder}\n")).concat();
    let mut files = vec![(".gitignore".to_owned(), generated + "__pycache__\n*.wasm\n.*/\n")];
    let mut copy = |example: &str, topics: &str| {
        for (path, text) in files_in(&EXAMPLES)
            .into_iter()
            .filter_map(|(path, text)| Some((path.strip_prefix(example).ok()?, text)))
        {
            let text = text.replace(PLACEHOLDER, name).replace(r#"["batch"]"#, topics);
            files.push((path.to_string_lossy().into_owned(), text));
        }
    };
    copy(language.name(), "");
    match before {
        None => {
            copy("pipeline", "");
            files.push((FILE.to_owned(), format!("{head}pipeline = \"{name}\"\npath = \".\"\n")));
        }
        Some(stage) => {
            let (pipeline, topics) = bundled_consumer(stage)?;
            copy(&format!("inserted/{}", language.name()), &json!(topics).to_string());
            let wiring = format!(
                "# As in the daemon's [pipelines.{pipeline}.stages.{name}].\n[wiring]\nbefore = {}\n",
                quote(stage)
            );
            files.push((FILE.to_owned(), format!("{head}pipeline = \"{pipeline}\"\n\n{wiring}")));
            files.push((
                "tests/passes.json".to_owned(),
                format!(
                    "{:#}\n",
                    json!({ "topic": topics.first(), "outcome": { "decision": "ack" } })
                ),
            ));
        }
    }
    for (path, text) in files {
        let path = folder.join(path);
        fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))?;
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let project = Project::at(&folder).inspect_err(|_| drop(fs::remove_dir_all(&folder)));
    project
        .with_context(|| {
            format!("`{name}` clashes with a bundled stage or pipeline; choose another name")
        })?
        .bindings()
}

/// The pipeline of a bundled stage, and the topics that it consumes.
fn bundled_consumer(stage: &str) -> Result<(String, Vec<String>)> {
    let manifests: Vec<_> = Reader::new(&Config::default())
        .read(|_| false)
        .into_iter()
        .map(|source| source.manifest)
        .collect();
    let consumers = || {
        manifests
            .iter()
            .flat_map(|own| own.stages.iter().map(move |stage| (own, stage)))
            .filter(|(_, (_, s))| !s.consumes.is_empty())
    };
    let found = consumers().find(|(_, (name, _))| *name == stage).with_context(|| {
        format!(
            "no bundled stage `{stage}` consumes a topic; {}",
            stagehost_contract::suggest(stage, consumers().map(|(_, (name, _))| &**name))
        )
    })?;
    Ok((found.0.name.clone(), found.1.1.consumes.clone()))
}
