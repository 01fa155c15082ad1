//! Fences for the users that Tandem did not make. A fence wraps the pattern of what a user may
//! write, and so can be lifted. Keys are fenced by their own permissions.

use serde_json::Value;

use crate::fleet::Route;
use crate::objects::{Key, Kind, Objects, any_of};
use crate::spec::RouteSpec;

const MARK: &str = "(?#fenced by tandem)";
/// Ends a fence's opening. A name within it has its punctuation escaped, and so cannot hold this.
const OPENED: &str = ").*?(?:";

/// Keeps publishes out of one vhost, or out of one exchange in it.
#[derive(Clone, Debug)]
pub(crate) struct Fence {
    vhost: String,
    opening: String,
}

impl Fence {
    /// `None` for a topic that Tandem made, to which only keys publish.
    pub(crate) fn of(
        Route { spec: RouteSpec { name, vhost, .. }, topic, .. }: &Route,
    ) -> Option<Self> {
        let barred = match topic {
            None => String::new(),
            Some(topic) if topic.adopted => any_of(&[name.as_str()]),
            Some(_) => return None,
        };
        Some(Self { vhost: vhost.clone(), opening: format!("{MARK}^(?!{barred}{OPENED}") })
    }

    /// The permissions among `held` that lack it, with it. `login` is Tandem's own.
    pub(crate) fn raise(&self, held: &Objects, login: &str) -> Objects {
        let others = permissions(held)
            .filter(|(key, _)| key.vhost == self.vhost && !key.is_reserved() && key.name != login);
        let fenced = others.filter_map(|(key, rights)| {
            // To a broker, an empty pattern matches nothing.
            let write = rights["write"]
                .as_str()
                .filter(|it| !it.is_empty() && !it.contains(&self.opening))?;
            Some((key.clone(), with_write(rights, format!("{}{write})", self.opening))))
        });
        fenced.collect()
    }

    /// The permissions among `held` that have any of `fences`, without those.
    pub(crate) fn lift(fences: &[Self], held: &Objects) -> Objects {
        let lifted = permissions(held).filter_map(|(key, rights)| {
            let before = rights["write"].as_str().filter(|write| write.starts_with(MARK))?;
            let mut write = before.to_owned();
            for fence in fences.iter().filter(|it| it.vhost == key.vhost) {
                if write.contains(&fence.opening) {
                    write = write.strip_suffix(')')?.replacen(&fence.opening, "", 1);
                }
            }
            (write != before).then(|| (key.clone(), with_write(rights, write)))
        });
        lifted.collect()
    }

    /// The permissions among `held` that have any fence, as they were before the first.
    pub(crate) fn lift_all(held: &Objects) -> Objects {
        let lifted =
            permissions(held).filter_map(|(key, it)| Some((key.clone(), Self::lifted(it)?)));
        lifted.collect()
    }

    /// Returns `rights` as they were before their first fence, or `None` if they have none.
    pub(super) fn lifted(rights: &Value) -> Option<Value> {
        let (_, write, _) = split(rights)?;
        Some(with_write(rights, write.to_owned()))
    }

    /// Returns the unfenced `rights` with the fences that `held` has.
    pub(super) fn kept(rights: &Value, held: &Value) -> Value {
        match (split(held), rights["write"].as_str().filter(|it| !it.is_empty())) {
            (Some((before, _, after)), Some(write)) => {
                with_write(rights, format!("{before}{write}{after}"))
            }
            _ => rights.clone(),
        }
    }
}

/// Splits a fenced pattern into its fences' openings, the user's own pattern, and their ends.
fn split(rights: &Value) -> Option<(&str, &str, &str)> {
    let whole = rights["write"].as_str().filter(|write| write.starts_with(MARK))?;
    let (mut write, mut fences) = (whole, 0);
    while write.starts_with(MARK) {
        (write, fences) = (write.split_once(OPENED)?.1.strip_suffix(')')?, fences + 1);
    }
    let (rest, after) = whole.split_at(whole.len() - fences);
    Some((rest.strip_suffix(write)?, write, after))
}

fn permissions(held: &Objects) -> impl Iterator<Item = (&Key, &Value)> {
    held.range(Key::new(Kind::Permission, "", "")..)
        .take_while(|(key, _)| key.kind == Kind::Permission)
}

fn with_write(rights: &Value, write: String) -> Value {
    let mut rights = rights.clone();
    rights["write"] = write.into();
    rights
}
