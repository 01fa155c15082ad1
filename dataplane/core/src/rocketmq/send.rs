//! Decides which broker a send is tried on next, and when to answer the client.

use std::fmt::Display;

use tandem_remoting::Command;
use tandem_remoting::code::reply;

use super::broker_table::{Broker, BrokerTable, TopicRoutes};
use super::request::{SendRequest, is_retryable, reply_for_unanswered};

/// The most brokers that one send is tried on.
const MAX_ATTEMPTS: usize = 8;

/// The attempts to get one send stored on a broker. No broker is tried twice.
///
/// Repeat these steps until one of them returns the reply for the client. Use the latest [`BrokerTable`] each
/// time, so that a retry follows a failover.
///
/// 1. If [`Self::needs_routes`] says so, fetch the topic's routes.
/// 2. Call [`Self::next_attempt`], and send the attempt's request to its broker's master.
/// 3. Pass the result to [`Self::handle_result`].
pub struct SendAttempts<'a> {
    request: &'a Command,
    send: &'a SendRequest,
    /// The broker that the client addressed, as it was when the send arrived.
    named: &'a Broker,
    /// The addresses of the masters that have been tried.
    tried: Vec<String>,
    /// The reply for the client if no further attempt can be made.
    last_failure: Command,
}

/// Where a send goes next.
pub enum NextAttempt<'a> {
    /// Send it to this broker's master.
    Try {
        /// The broker.
        broker: &'a Broker,
        /// The client's request, with a queue id that exists on that broker.
        request: Command,
        /// Whether to time out before the client does. There is no reason to if no other broker could be
        /// tried, or if the broker itself waits for a client.
        may_time_out: bool,
    },
    /// No broker is left. This is the reply for the client.
    GiveUp(Command),
}

/// What follows from one attempt.
pub struct AttemptOutcome {
    /// Whether the broker said that it is busy or unavailable. If so, mark it as suspect, so that other sends
    /// try it last.
    pub is_broker_unavailable: bool,
    /// What to do with the send.
    pub status: SendStatus,
}

/// Where a send stands after an attempt.
pub enum SendStatus {
    /// The broker has confirmed the message.
    Confirmed {
        /// The reply for the client.
        reply: Command,
        /// How many attempts failed before this one.
        resent: u64,
    },
    /// The send has ended without a confirm. This is the reply for the client.
    Unconfirmed(Command),
    /// Make another attempt.
    Retry,
}

impl<'a> SendAttempts<'a> {
    /// Starts on `request`, for which [`BrokerTable::dispatch`] returned `named` and `send`.
    pub fn new(request: &'a Command, named: &'a Broker, send: &'a SendRequest) -> Self {
        let last_failure = request.refuse(
            reply::UNAVAILABLE,
            format!("{} takes no writes now, and no other broker can take this one", named.name),
        );
        Self { request, send, named, tried: Vec::new(), last_failure }
    }

    /// Returns the broker that the client addressed, as `table` describes it.
    fn named_in<'t>(&self, table: &'t BrokerTable) -> &'t Broker
    where
        'a: 't,
    {
        let Broker { cluster, name, .. } = self.named;
        table.find(cluster, name).map_or(self.named, |(_, broker)| broker)
    }

    /// Returns whether the next attempt needs the topic's routes. The usual send does not: its first attempt
    /// goes to the broker that the client addressed, and empty routes will do.
    ///
    /// `is_suspect` says whether the server at an address has failed recently.
    pub fn needs_routes(&self, table: &BrokerTable, is_suspect: impl Fn(&str) -> bool) -> bool {
        let named = self.named_in(table);
        !self.tried.is_empty() || named.rank != Some(0) || is_suspect(&named.master)
    }

    /// Chooses the best broker that has not been tried. Suspect brokers come last.
    ///
    /// `may_publish` says whether the proxy may publish to a cluster. It is false only for a cluster of a
    /// single-active pair whose lease the proxy does not hold.
    pub fn next_attempt<'t>(
        &self,
        table: &'t BrokerTable,
        routes: &TopicRoutes,
        is_suspect: impl Fn(&str) -> bool,
        may_publish: impl Fn(&str) -> bool,
    ) -> NextAttempt<'t>
    where
        'a: 't,
    {
        let mut candidates = table.destinations(self.named_in(table), self.send, routes);
        candidates.retain(|(broker, _)| {
            may_publish(&broker.cluster) && !self.tried.contains(&broker.master)
        });
        match candidates.iter().min_by_key(|(broker, _)| is_suspect(&broker.master)) {
            Some(&(broker, queue)) => NextAttempt::Try {
                broker,
                request: self.send.to_queue(self.request, queue),
                may_time_out: candidates.len() > 1 && !self.send.is_reply,
            },
            None => NextAttempt::GiveUp(self.last_failure.clone()),
        }
    }

    /// Takes the reply of `broker`, or the reason why there was none.
    ///
    /// `may_publish` says whether the proxy may still publish to the broker's cluster. A reply that arrives
    /// after the lease has expired is discarded, since the other cluster may be confirming sends by then.
    pub fn handle_result(
        &mut self,
        broker: &Broker,
        result: Result<Command, impl Display>,
        may_publish: bool,
    ) -> AttemptOutcome {
        let mut is_broker_unavailable = false;
        self.last_failure = match result {
            Ok(_) if !may_publish => {
                self.request.refuse(reply::UNAVAILABLE, "this proxy's lease has run out")
            }
            Ok(answer) if !is_retryable(&answer) => {
                let status = match answer.code {
                    reply::OK => {
                        SendStatus::Confirmed { reply: answer, resent: self.tried.len() as u64 }
                    }
                    _ => SendStatus::Unconfirmed(answer),
                };
                return AttemptOutcome { is_broker_unavailable, status };
            }
            Ok(answer) => {
                is_broker_unavailable = matches!(answer.code, reply::BUSY | reply::UNAVAILABLE);
                answer
            }
            Err(error) => reply_for_unanswered(self.request, broker, &error),
        };
        self.tried.push(broker.master.clone());
        let status = if self.tried.len() < MAX_ATTEMPTS {
            SendStatus::Retry
        } else {
            SendStatus::Unconfirmed(self.last_failure.clone())
        };
        AttemptOutcome { is_broker_unavailable, status }
    }
}
