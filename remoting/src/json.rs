//! Parses RocketMQ's bodies. They are JSON with two extensions: a key may be a number or an object, and a
//! value may refer to an earlier one.

use serde_json::{Map, Value};

use crate::Malformed;

/// The deepest nesting allowed. RocketMQ's own bodies are six levels deep.
const DEPTH: usize = 32;
const NOT_JSON: Malformed = Malformed("its body is not JSON");

/// Parses a body. A key that is an object may hold only scalars, and becomes its JSON text.
pub fn read(mut body: &[u8]) -> Result<Value, Malformed> {
    let value = value(&mut body, DEPTH)?;
    body.trim_ascii().is_empty().then_some(value).ok_or(NOT_JSON)
}

/// Resolves a reference such as `{"$ref":"$.table.key"}`, and returns any other value as it is. References
/// are resolved on use, since expanding them all could take unbounded memory.
pub fn follow<'a>(root: &'a Value, value: &'a Value) -> &'a Value {
    let path = value["$ref"].as_str().and_then(|path| path.strip_prefix("$."));
    path.map_or(value, |path| path.split('.').fold(root, |at, key| &at[key.replace('\\', "")]))
}

/// Returns the members of an object, or nothing for any other value.
pub fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn consume(rest: &mut &[u8], byte: u8) -> bool {
    rest.trim_ascii_start().strip_prefix(&[byte]).map(|after| *rest = after).is_some()
}

fn parse_items(
    rest: &mut &[u8],
    end: u8,
    mut item: impl FnMut(&mut &[u8]) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    let mut is_first = true;
    while !consume(rest, end) {
        if !std::mem::take(&mut is_first) && !consume(rest, b',') {
            return Err(NOT_JSON);
        }
        item(rest)?;
    }
    Ok(())
}

fn value(rest: &mut &[u8], depth: usize) -> Result<Value, Malformed> {
    let depth = depth.checked_sub(1).ok_or(Malformed("its body is nested too deep"))?;
    if consume(rest, b'[') {
        let mut items = Vec::new();
        parse_items(rest, b']', |rest| value(rest, depth).map(|item| items.push(item)))?;
        return Ok(items.into());
    }
    if consume(rest, b'{') {
        let mut members = Map::new();
        parse_items(rest, b'}', |rest| {
            // Limit a key's depth: keys within keys would double their escapes at each level.
            let key = match value(rest, depth.min(2))? {
                Value::String(key) => key,
                other => other.to_string(),
            };
            consume(rest, b':').then_some(()).ok_or(NOT_JSON)?;
            value(rest, depth).map(|member| _ = members.insert(key, member))
        })?;
        return Ok(members.into());
    }
    let mut scalars = serde_json::Deserializer::from_slice(rest).into_iter::<Value>();
    let scalar = scalars.next().and_then(Result::ok).ok_or(NOT_JSON)?;
    *rest = &rest[scalars.byte_offset()..];
    Ok(scalar)
}
