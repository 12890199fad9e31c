//! A set of `.proto` files, compiled at run time, and the topic keys that they bind.

use std::collections::BTreeMap;

use prost_reflect::{DescriptorPool, MessageDescriptor};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use crate::{DEAD_LETTER_SUFFIX, Problems};

const TOPIC_KEYS_OPTION: &str = "uber.base.messagequeue.topic_keys";

#[derive(Clone, Debug)]
pub struct Contract {
    pool: DescriptorPool,
    topics: BTreeMap<String, MessageDescriptor>,
}

impl Contract {
    /// Compiles the `sources` whose import paths start with one of `include`, or all if that is
    /// empty. The rest are there to be imported.
    pub fn compile(
        sources: BTreeMap<String, String>,
        include: &[String],
    ) -> Result<Self, Problems> {
        let included = |path: &&String| {
            include.is_empty() || include.iter().any(|prefix| path.starts_with(prefix))
        };
        let roots: Vec<String> = sources.keys().filter(included).cloned().collect();
        let mut resolver = ChainFileResolver::new();
        resolver.add(Sources(sources));
        resolver.add(GoogleFileResolver::new());
        let mut compiler = protox::Compiler::with_file_resolver(resolver);
        compiler.include_source_info(true).include_imports(true);
        // Only the `Debug` form has the file, line and column.
        compiler.open_files(roots).map_err(|error| format!("{error:?}"))?;
        Self::bind(compiler.descriptor_pool())
    }

    fn bind(pool: DescriptorPool) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        let mut topics = BTreeMap::new();
        let option = pool.get_extension_by_name(TOPIC_KEYS_OPTION);
        for message in pool.all_messages() {
            let options = message.options();
            let keys = option.as_ref().map(|option| options.get_extension(option));
            let keys = keys.as_deref().and_then(|keys| keys.as_list()).unwrap_or_default();
            for key in keys.iter().filter_map(|key| key.as_str()) {
                let name = message.full_name();
                if let Err(problem) = check_topic_name(key) {
                    problems.push(format!("{name}: {problem}"));
                } else if let Some(other) = topics.insert(key.to_owned(), message.clone()) {
                    problems.push(format!(
                        "topic key `{key}` is bound to both {} and {name}; keep one",
                        other.full_name()
                    ));
                }
            }
        }
        if topics.is_empty() {
            problems.push(format!(
                "the contract binds no topic; add `option ({TOPIC_KEYS_OPTION}) = \"...\";` to a message"
            ));
        }
        problems.or(Self { pool, topics })
    }

    pub fn pool(&self) -> &DescriptorPool {
        &self.pool
    }

    /// Each topic key with its one message.
    pub fn topics(&self) -> &BTreeMap<String, MessageDescriptor> {
        &self.topics
    }
}

pub(crate) fn check_topic_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '_' | '-' | '.');
    let longest = 255 - DEAD_LETTER_SUFFIX.len();
    if name.is_empty() || name.len() > longest || !name.chars().all(allowed) {
        Err(format!("topic {name:?} must have 1 to {longest} of a-z, 0-9, `_`, `-` and `.`"))
    } else if name.ends_with(DEAD_LETTER_SUFFIX) {
        Err(format!(
            "topic `{name}` ends in `{DEAD_LETTER_SUFFIX}`, which is kept for dead letters"
        ))
    } else {
        Ok(())
    }
}

struct Sources(BTreeMap<String, String>);

impl FileResolver for Sources {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let source = self.0.get(name).ok_or_else(|| protox::Error::file_not_found(name))?;
        File::from_source(name, source)
    }
}
