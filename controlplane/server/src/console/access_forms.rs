//! Carries out the forms about applications, requests, keys and limits.

use axum::Form;
use serde::Deserialize;
use tandem_core::base::short_list;
use tandem_proto::v1 as api;
use tandem_proto::v1::access_server::Access;
use tonic::Status;

use super::display;
use super::render::{PageResult, ResultPage};
use super::session::Session;

/// How long the old secret of a rotated key keeps working.
const OVERLAP_MS: u64 = 3_600_000;

/// The fields of all the forms. `verb` says which form was sent.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct AccessForm {
    verb: String,
    id: u64,
    /// The lifetime of a key, or empty.
    days: String,
    application: String,
    topic: String,
    queues: String,
    producers: String,
    consumers: String,
    pair: String,
    rate: String,
    adopt: bool,
    warn_only: bool,
    reason: String,
    request_id: String,
}

macro_rules! call {
    ($session:ident.$method:ident($request:expr)) => {
        $session.console.service.$method($session.call($request)).await?.into_inner()
    };
}

impl ResultPage {
    fn pending(&mut self, places: &[String]) {
        self.lines.extend(places.iter().map(|place| format!("It is pending on {place}.")));
    }

    fn issued(&mut self, key: api::IssueKeyResponse) -> Option<api::Outcome> {
        self.pending(&key.pending_clusters);
        // A browser sends the form again when the page is reloaded, and somebody else may be using it by then.
        if key.outcome.as_ref().is_some_and(|outcome| outcome.repeated) {
            self.lines.push("A secret is shown only once. If you did not save it, rotate the key to get a new one.".into());
        } else {
            self.secrets = vec![
                ("Topic key, the user name", key.topic_key),
                ("Secret key, the password", key.secret_key),
            ];
        }
        key.outcome
    }

    fn revoked(
        &mut self,
        application: &str,
        answer: api::RevokeKeyResponse,
    ) -> Option<api::Outcome> {
        self.lines.push(match answer.open_topics.as_slice() {
            [] => format!("{application} has no key in force."),
            open => {
                format!("{application} can still use {} with its other keys.", short_list(open))
            }
        });
        self.keys = answer.keys;
        answer.outcome
    }
}

impl AccessForm {
    fn options(&self) -> Option<api::ChangeOptions> {
        Some(api::ChangeOptions {
            request_id: self.request_id.clone(),
            if_revision: None,
            note: self.reason.clone(),
        })
    }

    fn rate(&self) -> Result<Option<u64>, Status> {
        let rate =
            Some(self.rate.trim()).filter(|rate| !rate.is_empty()).map(str::parse).transpose();
        rate.map_err(|_| Status::invalid_argument("rate: must be a whole number"))
    }

    fn wish(&self) -> Result<api::Wish, Status> {
        Ok(api::Wish {
            topic: self.topic.trim().to_owned(),
            pair: tandem_wire::optional_name(self.pair.trim().to_owned()),
            queues: display::names(&self.queues),
            producers: display::names(&self.producers),
            consumers: display::names(&self.consumers),
            rate: self.rate()?.unwrap_or_default(),
            adopt: self.adopt,
            ..Default::default()
        })
    }

    async fn change_key(
        &self,
        session: &Session,
        result: &mut ResultPage,
    ) -> Result<Option<api::Outcome>, Status> {
        let (options, application, topic) =
            (self.options(), self.application.clone(), self.topic.clone());
        if self.verb.starts_with("revoke") {
            let request = api::RevokeKeyRequest {
                options,
                application,
                topic,
                all: self.verb == "revoke-all",
            };
            return Ok(result.revoked(&self.application, call!(session.revoke_key(request))));
        }
        let grant =
            api::DescribeAccessRequest { application: application.clone(), topic: topic.clone() };
        let lifetime_ms = self.days.parse::<u64>().ok().map(|days| days.saturating_mul(86_400_000));
        let overlap_ms = (self.verb == "rotate").then_some(OVERLAP_MS);
        let key = call!(session.issue_key(api::IssueKeyRequest {
            options,
            application,
            topic,
            overlap_ms,
            lifetime_ms,
        }));
        // The secret must be shown even if this fails.
        result.guide = session
            .console
            .service
            .describe_access(session.call(grant))
            .await
            .ok()
            .map(|it| it.into_inner());
        Ok(result.issued(key))
    }

    async fn carry_out(&self, session: &Session) -> Result<ResultPage, Status> {
        let (options, id, topic) = (self.options(), self.id, self.topic.clone());
        let application = self.application.trim().to_owned();
        let mut result = ResultPage { application: application.clone(), ..ResultPage::default() };
        let outcome = match self.verb.as_str() {
            "create" => {
                call!(session.create_application(api::CreateApplicationRequest {
                    options,
                    name: application,
                    owner: String::new()
                }))
                .outcome
            }
            "delete" => {
                result.application.clear();
                call!(session.delete_application(api::DeleteApplicationRequest {
                    options,
                    name: application
                }))
                .outcome
            }
            "request" => {
                call!(session.request_access(api::RequestAccessRequest {
                    options,
                    wish: Some(self.wish()?)
                }))
                .outcome
            }
            "reject" => call!(session.reject(api::RejectRequest { options, id })).outcome,
            "approve" => {
                let api::ApproveResponse { outcome, waiting_for, .. } =
                    call!(session.approve(api::ApproveRequest { options, id }));
                result.lines.extend(
                    (!waiting_for.is_empty())
                        .then(|| format!("It cannot be used yet: it waits for {waiting_for}.")),
                );
                outcome
            }
            "withdraw" => {
                call!(session.withdraw(api::WithdrawRequest { options, application, topic }))
                    .outcome
            }
            "issue" | "rotate" | "revoke" | "revoke-all" => {
                self.change_key(session, &mut result).await?
            }
            verb @ ("limit" | "stop" | "start") => {
                let stop = (verb != "limit").then_some(verb == "stop");
                let (rate, warn_only) =
                    (self.rate()?.filter(|_| stop.is_none()), self.warn_only && stop.is_none());
                let request =
                    api::SetLimitRequest { options, application, topic, rate, warn_only, stop };
                call!(session.set_limit(request)).outcome
            }
            _ => return Err(Status::invalid_argument("there is no such action")),
        };
        result.lines.splice(..0, display::outcome(outcome));
        Ok(result)
    }
}

pub(super) async fn submit(session: Session, Form(form): Form<AccessForm>) -> PageResult {
    let result = form.carry_out(&session).await.map_err(|status| session.fail(&status))?;
    Ok(session.show("Done", &result))
}
