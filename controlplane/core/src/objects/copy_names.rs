//! The names of what Tandem creates in a copy vhost.

use siphasher::sip128::SipHasher13;

/// The user with which nodes read copies and recover them. It may publish under any user's name, so that a recovered
/// message keeps its `user_id`.
pub const COPY_USER: &str = "tandem.copies";
/// The topic exchange through which nodes write to the queues of a copy vhost. No application may use it.
pub const KEEPER_EXCHANGE: &str = "tandem.keeper";
/// An empty queue. Its only consumer is the node whose turn it is to look after the copy vhost.
pub const KEEPER_QUEUE: &str = "tandem.keeper";
/// The queue that a drill protects and recovers.
pub const RECOVERY_DRILL_QUEUE: &str = "tandem.drill.recovery";

/// One of the four queues that a protected queue has in the copy vhost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// The copies as they arrive.
    New,
    /// The copies that later ones have overtaken. They move back and forth between two queues.
    OlderA,
    /// See [`Self::OlderA`].
    OlderB,
    /// The settlements.
    Settlements,
}

impl Part {
    /// Every part.
    pub const ALL: [Self; 4] = [Self::New, Self::OlderA, Self::OlderB, Self::Settlements];
    /// The parts that hold copies.
    pub const COPIES: [Self; 3] = [Self::New, Self::OlderA, Self::OlderB];

    fn word(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::OlderA => "older-a",
            Self::OlderB => "older-b",
            Self::Settlements => "settlements",
        }
    }
}

/// The names that belong to one protected queue.
#[derive(Clone, Debug)]
pub struct CopyNames {
    queue: String,
    /// Stands for the queue's name, which may be too long to add to.
    pub(crate) digest: String,
}

impl CopyNames {
    /// Returns the names for `queue`.
    pub fn of(queue: &str) -> Self {
        let digest = hex::encode(SipHasher13::new().hash(queue.as_bytes()).as_bytes());
        Self { queue: queue.to_owned(), digest }
    }

    /// Returns the name of one part. New copies have the queue's own, so that the default exchange finds it.
    pub fn queue(&self, part: Part) -> String {
        match part {
            Part::New => self.queue.clone(),
            _ => format!("tandem.{}.{}", part.word(), self.digest),
        }
    }

    /// Returns the key that leads from [`KEEPER_EXCHANGE`] to one part. Its `last` word is free.
    pub fn routing_key(&self, part: Part, last: impl std::fmt::Display) -> String {
        format!("{}.{}.{last}", self.digest, part.word())
    }
}
