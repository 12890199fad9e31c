//! What each method asks of its caller.

use prost_reflect::{DynamicMessage, MethodDescriptor, Value};
use stagehost_contract::StageWiring;
use tonic::Status;

use super::{Caller, Role};

#[derive(Clone)]
pub(crate) struct Policy {
    /// `None` if it is the administrator's alone.
    role: Option<Role>,
    /// It goes in the audit log.
    pub is_change: bool,
    reach: Reach,
    /// The request field in which a stage receives the caller's roles.
    roles_field: Option<String>,
}

/// What a caller who is limited to some scopes needs.
#[derive(Clone)]
enum Reach {
    /// Nothing: it shows and changes nothing of any scope.
    Anyone,
    /// To name one of them in this field, of the request or of its `selection`. A method without the field
    /// is for all scopes at once.
    Scope(String),
}

impl Policy {
    /// A method that is not listed is the administrator's.
    pub fn of_admin(method: &str) -> Self {
        let (role, is_change) = match method {
            "WhoAmI" | "GetWiring" | "SignIn" | "SignOut" => {
                return Self {
                    role: Some(Role::Read),
                    is_change: method.starts_with("Sign"),
                    reach: Reach::Anyone,
                    roles_field: None,
                };
            }
            "ListStages" | "GetStage" | "ListTopics" | "GetTopic" | "ListLags" | "ListMessages"
            | "CountMessages" | "ScanState" | "ListRoutes" | "ListBridges" | "GetSettings"
            | "GetRunLog" | "ListHosts" => (Some(Role::Read), false),
            "ResolveRef" => (Some(Role::Submit), false),
            "ListAudit" => (Some(Role::Operate), false),
            "PauseStage" | "ResumeStage" | "Publish" | "PublishBatch" | "PurgeMessages"
            | "RequeueMessages" | "RewindMessages" | "EvictHost" => (Some(Role::Operate), true),
            "GetRecordings" => (Some(Role::Deploy), false),
            "Deploy" | "Rollback" | "Promote" | "Abort" | "Reload" | "Record" => {
                (Some(Role::Deploy), true)
            }
            "ListTokens" | "Notify" | "CatchUp" => (None, false),
            _ => (None, true),
        };
        Self { role, is_change, reach: Reach::Scope("scope".to_owned()), roles_field: None }
    }

    pub fn of_stage(method: &MethodDescriptor, stage: &StageWiring) -> Self {
        let (service, is_among) = (stage.manifest.service.as_ref(), |names: &[String]| {
            names.iter().any(|own| own == method.name())
        });
        let role = match service {
            Some(service) if is_among(&service.submit) => Role::Submit,
            Some(service) if is_among(&service.read) => Role::Read,
            _ => Role::Operate,
        };
        let field = service
            .map(|own| own.scope.clone())
            .filter(|own| method.input().get_field_by_name(own).is_some());
        Self {
            role: Some(role),
            is_change: role != Role::Read,
            reach: field.map_or(Reach::Anyone, Reach::Scope),
            roles_field: service.and_then(|service| service.roles.clone()),
        }
    }

    /// Overwrites the roles field of `request`, if it has one, with the roles of `caller`.
    pub fn set_caller_roles(&self, caller: &Caller, request: &mut DynamicMessage) {
        let field = self.roles_field.as_ref().and_then(|name| request.get_field_by_name_mut(name));
        if let Some(field) = field {
            let roles = Role::ALL.into_iter().filter(|role| caller.has(*role));
            *field = Value::List(roles.map(|role| Value::String(role.word().to_owned())).collect());
        }
    }

    /// What can be checked before the request is read.
    pub fn check_role(&self, caller: &Caller, method: &str) -> Result<(), Status> {
        let name = &caller.name;
        match self.role {
            Some(role) if !caller.has(role) => Err(Status::permission_denied(format!(
                "{method} needs the role `{}`, which `{name}` lacks",
                role.word()
            ))),
            None if !caller.is_administrator => Err(Status::permission_denied(format!(
                "{method} needs the token that `stagehost token` prints"
            ))),
            _ => Ok(()),
        }
    }

    pub fn check_reach(&self, caller: &Caller, request: &DynamicMessage) -> Result<(), Status> {
        let (Reach::Scope(field), true) = (&self.reach, caller.is_limited()) else { return Ok(()) };
        let text =
            |message: &DynamicMessage| Some(message.get_field_by_name(field)?.as_str()?.to_owned());
        let scope =
            text(request).or_else(|| text(request.get_field_by_name("selection")?.as_message()?));
        let fix = match scope.as_deref() {
            Some(scope) if caller.reaches(scope) => return Ok(()),
            Some(_) => "name one of those",
            None => "this needs one that is not",
        };
        let (name, scopes) = (&caller.name, caller.grant.scopes.join(", "));
        Err(Status::permission_denied(format!("`{name}` is limited to {scopes}; {fix}")))
    }
}
