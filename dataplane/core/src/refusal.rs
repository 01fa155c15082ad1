//! AMQP errors.

use std::fmt;

use amq_protocol::protocol::{AMQPClass, channel, connection};
use amq_protocol::types::ShortString;

/// An AMQP error: the reason that a `channel.close` or `connection.close` gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The reply code.
    pub code: u16,
    /// The reply text.
    pub text: String,
    /// The class id and method id of the method that caused the error, or zeros.
    pub cause: (u16, u16),
}

impl Refusal {
    /// Creates an error that no method caused.
    pub fn new(code: u16, text: impl Into<String>) -> Self {
        Self { code, text: text.into(), cause: (0, 0) }
    }

    pub(crate) fn caused_by(self, method: &AMQPClass) -> Self {
        Self { cause: (method.get_amqp_class_id(), method.get_amqp_method_id()), ..self }
    }

    /// Returns the error in a `channel.close` or `connection.close`, or `None` for any other method.
    pub fn in_close(method: &AMQPClass) -> Option<Self> {
        let (code, text, cause) = match method {
            AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                (close.reply_code, &close.reply_text, (close.class_id, close.method_id))
            }
            AMQPClass::Connection(connection::AMQPMethod::Close(close)) => {
                (close.reply_code, &close.reply_text, (close.class_id, close.method_id))
            }
            _ => return None,
        };
        Some(Self { code, text: text.to_string(), cause })
    }

    /// Returns the `connection.close` that reports this error.
    pub fn close_connection(&self) -> AMQPClass {
        let ((class_id, method_id), reply_text) = (self.cause, ShortString::truncated(&self.text));
        let close = connection::Close { reply_code: self.code, reply_text, class_id, method_id };
        AMQPClass::Connection(connection::AMQPMethod::Close(close))
    }

    pub(crate) fn close_channel(&self) -> AMQPClass {
        let ((class_id, method_id), reply_text) = (self.cause, ShortString::truncated(&self.text));
        let close = channel::Close { reply_code: self.code, reply_text, class_id, method_id };
        AMQPClass::Channel(channel::AMQPMethod::Close(close))
    }

    /// Whether `method` has the class id and method id of the error's cause.
    pub(crate) fn is_caused_by(&self, method: &AMQPClass) -> bool {
        self.cause == (method.get_amqp_class_id(), method.get_amqp_method_id())
    }

    /// Whether the broker is stopping or has failed, so that the client is not to blame. RabbitMQ also uses
    /// 541 to deny a deprecated feature, and that is the client's error.
    pub fn is_brokers_fault(&self) -> bool {
        self.code == 320 || self.code == 541 && !self.text.contains("deprecated")
    }

    /// Whether the queue or exchange does not exist. A queue whose broker is down gets a 404 too, with
    /// another text.
    pub(crate) fn is_not_found(&self) -> bool {
        self.code == 404 && self.text.starts_with("NOT_FOUND - no ")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.code, self.text)
    }
}
