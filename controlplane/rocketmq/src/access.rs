//! Reads a server's users and ACLs.

use serde_json::{Value, json};
use tandem_core::scaling::{AccessControl, AccessDefinition, AccessObject};
use tandem_remoting::{Command, code};

use crate::client::missing_field;
use crate::{Broker, RemotingError};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(object: &Value, name: &str) -> Result<String, RemotingError> {
    object[name].as_str().map(str::to_owned).ok_or_else(|| missing_field(name))
}

/// Returns `list` in order, so that two servers' lists compare as equal.
fn sorted(list: &Value) -> Vec<&str> {
    let mut all: Vec<&str> = items(list).filter_map(Value::as_str).collect();
    all.sort_unstable();
    all
}

impl Broker {
    /// Returns the server's users and ACLs. It leaves out Tandem's user, the one with which brokers call each other,
    /// and those in `ignored`, since each cluster has its own.
    pub async fn access_control(&self, ignored: &[String]) -> Result<AccessControl, RemotingError> {
        let is_on = |name: &str| self.setting(name) == Ok(true);
        let mut access = AccessControl {
            checks_users: is_on("authenticationEnabled"),
            checks_rules: is_on("authorizationEnabled"),
            has_account_file: is_on("aclEnable"),
            ..AccessControl::default()
        };
        let inner: Value = self.setting("innerClientAuthenticationCredentials").unwrap_or_default();
        let is_own = |user: &str| {
            ignored.iter().any(|it| it == user)
                || self.client.access_key() == Some(user)
                || inner["accessKey"] == user
        };
        let list = async |is_needed: bool, code: i32| match is_needed {
            true => self.client.read(Command::request(code), &[]).await,
            false => Ok(Value::Null),
        };
        for user in items(&list(access.checks_users, code::USERS).await?) {
            let name = text(user, "username")?;
            if !is_own(&name) {
                // A copy without its password would be a user that cannot log in.
                text(user, "password")?;
                access.objects.insert(AccessObject::User(name), AccessDefinition(user.clone()));
            }
        }
        for acl in items(&list(access.checks_users && access.checks_rules, code::ACLS).await?) {
            let subject = text(acl, "subject")?;
            if subject.strip_prefix("User:").is_some_and(is_own) {
                continue;
            }
            for policy in items(&acl["policies"]) {
                for entry in items(&policy["entries"]) {
                    let (policy_type, resource) =
                        (text(policy, "policyType")?, text(entry, "resource")?);
                    let definition = json!({
                        "resource": resource,
                        "actions": sorted(&entry["actions"]),
                        "sourceIps": sorted(&entry["sourceIps"]),
                        "decision": text(entry, "decision")?,
                    });
                    let rule =
                        AccessObject::Rule { subject: subject.clone(), policy_type, resource };
                    access.objects.insert(rule, AccessDefinition(definition));
                }
            }
        }
        Ok(access)
    }
}
