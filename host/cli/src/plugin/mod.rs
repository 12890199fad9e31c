//! `stagehost plugin`: a stage author's loop, from a new project to a live swap.

mod language;
mod offline;
mod project;
mod scaffold;

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use self::language::Language;
use self::project::Project;
use crate::client::Connection;
use crate::client::deploy::Deploy;
use crate::sources::{POLL, Snapshot};
use crate::{Global, terminal};

#[derive(Subcommand)]
pub enum Command {
    /// Make a project in a new folder: a pipeline of its own, or a stage to insert into another.
    New {
        name: String,
        #[arg(long)]
        lang: Language,
        /// The bundled stage that the new one is to stand in front of.
        #[arg(long, value_name = "STAGE")]
        before: Option<String>,
    },
    /// Generate the contract's WIT and the language's types, in the project that you are in.
    Bindings,
    /// Build the component. The first time, this fetches the language's tools.
    Build,
    /// Build it, and run its own tests and the cases in tests/.
    Test,
    /// Build it, lint it, and check it against its wiring as the daemon would.
    Check,
    /// Build and deploy it whenever a source file is saved. Point --config at the daemon's.
    Dev,
    /// Run recorded deliveries on a build, and show where it differs. Exits 1 if it does.
    Replay {
        /// From `stagehost stage recordings`.
        file: PathBuf,
        /// [default: a new build of the project that you are in]
        component: Option<PathBuf>,
    },
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<()> {
        let done = |text: String| {
            terminal::report(global.json, &serde_json::json!({ "done": text }), || text.clone())
        };
        match self {
            Self::New { name, lang, before } => {
                scaffold::create(&name, lang, before.as_deref())?;
                done(format!("Made {name}/. Try `stagehost plugin test` in there."))
            }
            Self::Bindings => Project::here()?
                .bindings()
                .and_then(|()| done("the bindings are current".to_owned())),
            Self::Build => done(format!("built {}", Project::here()?.build()?.display())),
            Self::Test => {
                let project = Project::here()?;
                let component = project.build()?;
                project.language.test(&project.folder)?;
                offline::test(&project, &component, global.json).await
            }
            Self::Check => {
                let project = Project::here()?;
                let component = project.build()?;
                project.language.lint(&project.folder)?;
                offline::check(&project, &component).await?;
                done(format!("{} fits its wiring", component.display()))
            }
            Self::Dev => dev(&Connection::open(global)?).await,
            Self::Replay { file, component } => {
                let component = component.map_or_else(|| Project::here()?.build(), Ok)?;
                offline::replay(&file, &component, global.json).await
            }
        }
    }
}

/// A build or deploy that fails is reported, and the next save tries again.
async fn dev(daemon: &Connection) -> Result<()> {
    let (folder, mut built) = (Project::here()?.folder, Snapshot::default());
    loop {
        let sources = Snapshot::of(project::sources(&folder));
        if sources != built {
            built = sources;
            let swap = async {
                let project = Project::here()?;
                Deploy::of(project.full_name(), project.build()?.to_string_lossy().into_owned())
                    .run(daemon)
                    .await
            };
            swap.await.unwrap_or_else(|error| crate::complain(&error));
        }
        tokio::time::sleep(POLL).await;
    }
}
