//! Says what the approval of a request would do, for the person who decides.

use super::Applications;
use super::access_spec::AccessSpec;
use super::grants::Grant;
use crate::base::{AppName, Refusal, list, short_list};
use crate::fleet::{Fleet, Topic};

impl Applications {
    fn with_owner(&self, name: &AppName) -> String {
        self.applications
            .get(name)
            .map_or(name.to_string(), |it| format!("{name} (owned by {})", it.owner))
    }

    fn describe_topic(
        &self,
        fleet: &Fleet,
        access: &AccessSpec,
        users: &[(&AppName, &Grant)],
    ) -> String {
        let those = |wanted: fn(&Grant) -> bool| {
            let names = Vec::from_iter(
                users.iter().filter(|(_, it)| wanted(it)).map(|(name, _)| self.with_owner(name)),
            );
            if names.is_empty() { "nobody".to_owned() } else { short_list(&names) }
        };
        match access.existing_pairs(fleet) {
            Some(pairs) => format!(
                "{} exists on {}. It is published by {}, and read by {}.",
                access.topic,
                list(&pairs),
                those(|it| it.produces),
                those(|it| !it.queues.is_empty())
            ),
            None if access.adopt => format!(
                "{} is an exchange on the brokers, and becomes a topic with its messages.",
                access.topic
            ),
            None => format!("{} is a new topic.", access.topic),
        }
    }

    fn describe_grant(
        &self,
        name: &AppName,
        (access, topic): (&AccessSpec, &Topic),
        users: &[(&AppName, &Grant)],
    ) -> String {
        let queues = if access.queues.is_empty() { &topic.queues } else { &access.queues };
        let (produces, consumes) =
            (access.producers.contains(name), access.consumers.contains(name));
        let rights = [
            produces.then(|| format!("publish to {}", access.topic)),
            consumes.then(|| format!("read {}", list(queues))),
        ];
        let rights = Vec::from_iter(rights.into_iter().flatten()).join(", and ");
        let mut text = format!("{} may {rights}.", self.with_owner(name));
        let rivals = users.iter().filter(|(other, it)| {
            consumes && *other != name && it.queues.iter().any(|it| queues.contains(it))
        });
        let rivals = Vec::from_iter(rivals.map(|(other, _)| other));
        if !rivals.is_empty() {
            text += &format!(
                " It will take messages that {} would get, since they read the same queue.",
                short_list(&rivals)
            );
        }
        if self.keys.values().any(|key| key.application == *name && !key.secrets.is_empty()) {
            text += " The keys that it has will work for this at once.";
        }
        text
    }

    /// Returns whose topic the pending request `id` is for, what it would grant, and what the rates would add up to.
    pub fn describe_request(&self, fleet: &Fleet, id: u64) -> Result<Vec<String>, Refusal> {
        let access = self.pending_request(id)?;
        let ((_, topic), name) = (self.draft(fleet, access)?, &access.topic);
        let before = fleet.routes().get(name).and_then(|it| it.topic.as_deref());
        let users =
            self.applications.iter().filter_map(|(app, it)| Some((app, it.grants.get(name)?)));
        let users = Vec::from_iter(users.filter(|(_, it)| it.has_rights()));
        let mut lines = vec![self.describe_topic(fleet, access, &users)];
        lines.extend(
            access
                .applications()
                .into_iter()
                .map(|app| self.describe_grant(app, (access, &topic), &users)),
        );
        let new = topic
            .bindings
            .iter()
            .filter(|it| before.is_none_or(|before| !before.bindings.contains(it)));
        lines.extend(new.map(|it| {
            format!(
                "The queue {} gets the messages with the routing key {:?}.",
                it.queue, it.routing_key
            )
        }));
        match before.map_or(0, |it| it.rate) {
            rate if rate == topic.rate => {}
            0 => lines.push(format!("{name} is promised {} messages a second.", topic.rate)),
            rate => lines.push(format!(
                "Rates add up: {name} is promised {} messages a second, instead of {rate}.",
                topic.rate
            )),
        }
        let others =
            self.requests.iter().filter(|(other, it)| **other != id && it.decision.is_none());
        let others = others
            .map(|(_, it)| &it.spec)
            .filter(|it| it.topic == *name && !it.producers.is_empty());
        if let more @ 1.. = others.map(|it| it.rate).sum::<u64>() {
            let total = topic.rate.saturating_add(more);
            lines.push(format!(
                "Other pending requests for {name} ask for {more} more, which would make {total}."
            ));
        }
        Ok(lines)
    }
}
