//! Regular expressions that match given names and no other, for policies and permissions.

use std::collections::BTreeSet;
use std::iter::Peekable;
use std::str::Chars;

/// The longest pattern that RabbitMQ accepts, from 4.2.8 and 4.3.2 on.
pub(crate) const PATTERN_BYTES: usize = 1_024;
/// The deepest nesting of groups that is parsed. No pattern within [`PATTERN_BYTES`] is nested deeper.
const DEPTH: usize = 256;

fn escape_if(name: &str, is_special: impl Fn(char) -> bool) -> String {
    name.chars().flat_map(|c| is_special(c).then_some('\\').into_iter().chain([c])).collect()
}

/// Escapes all ASCII punctuation, which is always safe in the broker's PCRE.
///
/// Brokers hold patterns that earlier releases wrote in this way, and passes compare them as text. A
/// library that escapes fewer characters would make a pass rewrite those policies and permissions.
pub(crate) fn escape(name: &str) -> String {
    escape_if(name, |c| c.is_ascii_punctuation())
}

/// Returns a pattern that matches `name` and nothing else.
pub(crate) fn exactly(name: &str) -> String {
    format!("^{}\\z", escape(name))
}

/// Returns a pattern that matches `names` and nothing else. If it fits, it lists the names one by one,
/// which is easier to read.
pub(crate) fn any_of(names: &[&str]) -> String {
    let patterns: Vec<String> = names.iter().map(|name| exactly(name)).collect();
    match patterns.join("|") {
        listed if listed.is_empty() => "^$".to_owned(),
        listed if listed.len() <= PATTERN_BYTES => listed,
        _ => shortest(names),
    }
}

/// Returns a short pattern that matches `names` and nothing else. Common prefixes and suffixes appear
/// once.
pub(crate) fn shortest(names: &[&str]) -> String {
    let names: BTreeSet<&str> = names.iter().copied().collect();
    format!("^{}\\z", factored(&names.into_iter().collect::<Vec<_>>()))
}

/// Builds the body of [`shortest`]. `names` must be sorted and distinct. The result has no `|` outside
/// a group.
fn factored(names: &[&str]) -> String {
    let literal = |text: &str| escape_if(text, |c| r"\^$.|?*+()[]{}".contains(c));
    let [first, _, ..] = names else { return literal(names.first().unwrap_or(&"")) };
    let mut starts = (0..=first.len()).rev().filter_map(|end| first.get(..end));
    let start = starts.find(|start| names.iter().all(|name| name.starts_with(start)));
    let start = start.unwrap_or_default();
    let mut ends = (start.len()..=first.len()).filter_map(|from| first.get(from..));
    let end = ends.find(|end| names.iter().all(|name| name[start.len()..].ends_with(end)));
    let end = end.unwrap_or_default();
    let mut middles: Vec<&str> =
        names.iter().map(|name| &name[start.len()..name.len() - end.len()]).collect();
    middles.sort_unstable();
    let branches = middles.chunk_by(|one, next| one.chars().next() == next.chars().next());
    let branches = branches.map(|branch| {
        let listed = branch.iter().map(|name| literal(name)).collect::<Vec<_>>().join("|");
        std::cmp::min_by_key(listed, factored(branch), String::len)
    });
    format!("{}(?:{}){}", literal(start), branches.collect::<Vec<_>>().join("|"), literal(end))
}

/// Returns the names that a pattern from this module matches. Returns `None` for a pattern that is not
/// such a list of names.
pub(crate) fn names_in(pattern: &str) -> Option<BTreeSet<String>> {
    if ["", "^$"].contains(&pattern) {
        return Some(BTreeSet::new());
    }
    let mut chars = pattern.chars().peekable();
    let names = alternatives(&mut chars, 0)?;
    chars.next().is_none().then(|| names.into_iter().collect())
}

/// Parses branches that are separated by `|`, and returns the names that they match. At depth 0, each
/// branch must be anchored at both ends.
fn alternatives(chars: &mut Peekable<Chars<'_>>, depth: usize) -> Option<Vec<String>> {
    let mut names = Vec::new();
    loop {
        (depth > 0 || chars.next()? == '^').then_some(())?;
        let (mut branch, mut is_anchored) = (vec![String::new()], false);
        while let Some(c) = chars.next_if(|c| !"|)".contains(*c) && !is_anchored) {
            let literal = match c {
                '\\' if depth == 0 && chars.next_if_eq(&'z').is_some() => {
                    is_anchored = true;
                    continue;
                }
                '\\' => chars.next_if(char::is_ascii_punctuation)?,
                '(' if branch.len() == 1 && depth < DEPTH => {
                    chars.next_if_eq(&'?').and_then(|_| chars.next_if_eq(&':'))?;
                    let (start, inner) = (branch.pop()?, alternatives(chars, depth + 1)?);
                    chars.next_if_eq(&')')?;
                    branch.extend(inner.iter().map(|rest| format!("{start}{rest}")));
                    continue;
                }
                c if "^$.?*+([{".contains(c) => return None,
                c => c,
            };
            branch.iter_mut().for_each(|name| name.push(literal));
        }
        (depth > 0 || is_anchored).then_some(())?;
        names.extend(branch);
        if chars.next_if_eq(&'|').is_none() {
            return Some(names);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]
        #[test]
        fn a_pattern_has_its_names_and_no_other(
            names in proptest::collection::btree_set(r"[abz.|()\\é^\n]{1,6}", 1..30)
        ) {
            let listed: Vec<&str> = names.iter().map(String::as_str).collect();
            prop_assert_eq!(names_in(&shortest(&listed)), Some(names.clone()));
            let pattern = fancy_regex::Regex::new(&shortest(&listed)).unwrap();
            let near = names.iter().flat_map(|name| [format!("{name}a"), name.chars().skip(1).collect()]);
            for name in near.chain(names.clone()) {
                prop_assert_eq!(pattern.is_match(&name).unwrap(), names.contains(&name));
            }
            prop_assert_eq!(names_in(&any_of(&listed)), Some(names.clone()));
        }
    }

    #[test]
    fn what_names_share_is_written_once() {
        assert_eq!(shortest(&["a.1.q", "a.2.q", "a.20.q"]), r"^a\.(?:1|2|20)\.q\z");
        let names: Vec<String> =
            (0..50).map(|i| format!("orders.europe.invoices-{i:02}")).collect();
        let pattern = any_of(&names.iter().map(String::as_str).collect::<Vec<_>>());
        assert!(pattern.len() < 200, "{pattern}");
    }

    #[test]
    fn a_wider_pattern_has_no_list_of_names() {
        for pattern in [".*", r"^a", r"a\z", r"^a\z|b", r"^a+\z", r"^\w\z", r"^(?:a|b\z", r"^a\zb"]
        {
            assert_eq!(names_in(pattern), None, "{pattern}");
        }
    }
}
