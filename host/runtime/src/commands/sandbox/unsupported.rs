//! Systems other than Linux have no sandbox.

use tokio::process::{Child, Command};

use super::{Backend, MonitorReport, Policy, SandboxError};

pub(in crate::commands) enum Monitor {}

pub(in crate::commands) async fn spawn_confined(
    _: Command,
    _: &str,
    _: Backend,
    _: Policy,
) -> Result<(Child, Monitor), SandboxError> {
    Err(SandboxError::Setup("it needs Linux".to_owned()))
}

impl Monitor {
    pub fn terminate_processes(&self) {
        match *self {}
    }

    pub async fn kill_processes(self) -> MonitorReport {
        match self {}
    }
}
