//! The codec, on good and on damaged bytes.
#![allow(clippy::unwrap_used)]

use bytes::BufMut;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tandem_remoting::{Command, Malformed, json};

#[derive(Clone)]
struct Any(Command);

impl std::fmt::Debug for Any {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.encode().fmt(f)
    }
}

fn commands() -> impl Strategy<Value = Any> {
    (any::<i16>(), any::<i32>(), btree_map(".{1,8}", "(?s).{0,20}", 0..6), vec(any::<u8>(), 0..40))
        .prop_map(|(code, opaque, fields, body)| {
            let mut command = Command::request(code.into()).with_body(body);
            (command.opaque, command.fields) = (opaque, fields);
            Any(command)
        })
}

/// Encodes a command with a binary header, as RocketMQ's `RocketMQSerializable` does.
fn binary(command: &Command) -> Vec<u8> {
    let mut pairs = Vec::new();
    for (name, value) in &command.fields {
        pairs.put_u16(name.len() as u16);
        pairs.put_slice(name.as_bytes());
        pairs.put_u32(value.len() as u32);
        pairs.put_slice(value.as_bytes());
    }
    let mut frame = (1 << 24 | (21 + pairs.len() as u32)).to_be_bytes().to_vec();
    frame.put_i16(command.code as i16);
    frame.put_slice(&[7, 1, 223]);
    frame.put_i32(command.opaque);
    frame.put_u64(0);
    frame.put_u32(pairs.len() as u32);
    [&frame, &pairs, &command.body[..]].concat()
}

fn values() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "(?s).{0,8}".prop_map(Value::from)
    ];
    scalar.prop_recursive(5, 40, 5, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..5).prop_map(Value::from),
            btree_map(".{0,4}", inner, 0..5).prop_map(|members| json!(members))
        ]
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn both_forms_of_header_give_the_same_command(Any(command) in commands()) {
        prop_assert!(Command::decode(command.encode()) == Ok(command.clone()));
        prop_assert!(Command::decode(binary(&command).into()) == Ok(command));
    }

    #[test]
    fn a_damaged_frame_is_refused_or_can_be_passed_on(Any(command) in commands(), at: prop::sample::Index, byte: u8, is_cut: bool) {
        for mut frame in [command.encode().to_vec(), binary(&command)] {
            let at = at.index(frame.len());
            if is_cut { frame.truncate(at) } else { frame[at] = byte }
            if let Ok(read) = Command::decode(frame.into()) {
                prop_assert!(Command::decode(read.encode()) == Ok(read));
            }
        }
    }

    #[test]
    fn real_json_is_read_as_such(value in values()) {
        prop_assert_eq!(json::read(format!("{value:#}").as_bytes()), Ok(value));
    }
}

#[test]
fn keys_may_be_numbers_and_objects_and_values_may_refer() {
    let body = br#"{"a":{0:"x",12:{"k":1}},"b":{{"queueId":3,"topic":"t"}:7},"c-d":{"e":2},"f":{"$ref":"$.c\\-d"}}"#;
    let root = json::read(body).unwrap();
    assert_eq!(root["a"], json!({ "0": "x", "12": { "k": 1 } }));
    assert_eq!(root["b"], json!({ r#"{"queueId":3,"topic":"t"}"#: 7 }));
    assert_eq!(json::follow(&root, &root["f"]), &json!({ "e": 2 }));
}

#[test]
fn depth_and_size_have_limits() {
    let too_deep = Err(Malformed("its body is nested too deep"));
    assert_eq!(json::read("[".repeat(1 << 20).as_bytes()), too_deep);
    assert_eq!(json::read(br#"{{{"a":1}:1}:1}"#), too_deep);
    let long = Command::request(1).with("a", "x".repeat(1 << 18));
    assert!(Command::decode(long.encode()) == Err(Malformed("its header is too long")));
    let many = (0..300).fold(Command::request(1), |command, n| command.with(&n.to_string(), n));
    assert!(Command::decode(many.encode()) == Err(Malformed("it has too many fields")));
}
