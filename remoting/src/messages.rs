//! Reads and edits the stored messages that a broker sends in reply to a pull or a pop.

use bytes::{Buf, BufMut};

/// The magic number of a message whose topic's length takes two bytes, not one.
const MAGIC_V2: i32 = -626_843_477;
/// The bits of `sysFlag` that say that the producer's address, and the broker's, are IPv6.
const IPV6_FLAGS: [u32; 2] = [1 << 4, 1 << 5];

/// Returns the messages in `body`, with each one's properties replaced by what `edit` returns for them.
/// Returns `None` if `body` is malformed, or if the new properties are too long.
pub fn edit_properties(mut body: &[u8], edit: impl Fn(&str) -> String) -> Option<Vec<u8>> {
    let mut edited = Vec::with_capacity(body.len());
    while !body.is_empty() {
        let size = u32::from_be_bytes(*body.first_chunk()?) as usize;
        let message = body.split_off(..size)?;
        let (head, mut rest) = message.split_at(properties_position(message)?);
        let length = usize::from(rest.try_get_u16().ok()?);
        let properties = edit(str::from_utf8(rest.split_off(..length)?).ok()?);
        edited.put_u32((size - length + properties.len()).try_into().ok()?);
        edited.put_slice(&head[4..]);
        edited.put_i16(properties.len().try_into().ok()?);
        edited.put_slice(properties.as_bytes());
        edited.put_slice(rest);
    }
    Some(edited)
}

/// Returns the body of each message in `messages`, or `None` if they are malformed.
pub fn message_bodies(mut messages: &[u8]) -> Option<Vec<&[u8]>> {
    let mut bodies = Vec::new();
    while !messages.is_empty() {
        let size = u32::from_be_bytes(*messages.first_chunk()?) as usize;
        bodies.push(split_at_body(messages.split_off(..size)?)?.0);
    }
    Some(bodies)
}

/// Returns `message`'s body, and what follows it. The layout is that of RocketMQ's `MessageDecoder`.
fn split_at_body(message: &[u8]) -> Option<(&[u8], &[u8])> {
    // After the size, the magic number, the body's CRC, the queue id, the flag and two offsets.
    let mut rest = message.get(36..)?;
    let flags = rest.try_get_u32().ok()?;
    for ipv6 in IPV6_FLAGS {
        // A time, an IP address and a port.
        rest.split_off(..8 + if flags & ipv6 == 0 { 4 } else { 16 } + 4)?;
    }
    // The number of retries, and the offset of a half message.
    rest.split_off(..4 + 8)?;
    let body_length = rest.try_get_u32().ok()? as usize;
    rest.split_at_checked(body_length)
}

/// Returns where the length of `message`'s properties is.
fn properties_position(message: &[u8]) -> Option<usize> {
    let magic = message.get(4..)?.try_get_i32().ok()?;
    let mut rest = split_at_body(message)?.1;
    let topic_length = rest.try_get_uint(if magic == MAGIC_V2 { 2 } else { 1 }).ok()? as usize;
    rest.split_off(..topic_length)?;
    Some(message.len() - rest.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(is_v2_and_ipv6: bool, properties: &str) -> Vec<u8> {
        let (magic, flags, hosts, topic): (i32, u32, usize, &[u8]) = match is_v2_and_ipv6 {
            true => (MAGIC_V2, 0b11_0000, 56, b"\0\x01t"),
            false => (-626_843_481, 0, 32, b"\x01t"),
        };
        let rest = [
            &magic.to_be_bytes()[..],
            &[7; 28],
            &flags.to_be_bytes(),
            &vec![7; hosts + 12],
            b"\0\0\0\x04body",
            topic,
            &(properties.len() as u16).to_be_bytes(),
            properties.as_bytes(),
        ]
        .concat();
        [&(rest.len() as u32 + 4).to_be_bytes()[..], &rest].concat()
    }

    #[test]
    fn properties_are_replaced_and_the_sizes_follow() {
        let body = [message(false, "a"), message(true, "bc")].concat();
        assert_eq!(message_bodies(&body), Some(vec![&b"body"[..]; 2]));
        let edited = edit_properties(&body, |old| old.repeat(2));
        assert_eq!(edited, Some([message(false, "aa"), message(true, "bcbc")].concat()));
    }

    #[test]
    fn a_damaged_message_causes_no_panic() {
        let whole = message(true, "a");
        for i in 1..whole.len() {
            assert_eq!(edit_properties(&whole[..i], str::to_owned), None);
            for byte in [0, 255] {
                let mut damaged = whole.clone();
                damaged[i] = byte;
                assert!(edit_properties(&damaged, str::to_owned).is_none_or(|it| it == damaged));
            }
        }
    }
}
