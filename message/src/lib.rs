//! What edges and nodes both write into AMQP messages, and read from them. The crate has no I/O.
//!
//! A message for a protected queue carries a [`MessageId`]. The other cluster holds its [`MessageCopy`] until a
//! [`Settlement`] names that id. Brokers store all three, so each format begins with its version.

mod copy;
mod id;
pub mod properties;
mod settlement;

pub use copy::MessageCopy;
pub use id::MessageId;
pub use settlement::{IDS_PER_SETTLEMENT, Settlement};

/// The version of the formats.
const VERSION: u8 = 1;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::properties::Properties;
    use super::*;

    /// Encodes a content type, perhaps headers and a delivery mode, and a `user_id`.
    fn properties(headers: Option<&[u8]>, mode: Option<u8>) -> Vec<u8> {
        let bare = Properties::read(b"\x80\x10\x04text\x03ann").expect("they are well formed");
        bare.with(headers, mode).expect("they are short")
    }

    #[test]
    fn an_id_is_taken_off_without_a_trace_and_replaces_the_senders_own() {
        let (id, forged) = (MessageId::new(7, 1), MessageId::new(8, 1));
        for headers in [None, Some(&b""[..]), Some(b"\x01nb\x05")] {
            for mode in [None, Some(0), Some(1), Some(2)] {
                let original = properties(headers, mode);
                let marked = id.put_on(&original).expect("they are well formed");
                assert_eq!(Properties::read(&marked).and_then(|it| it.delivery_mode()), Some(2));
                assert_eq!(MessageId::take_off(&marked), Some((id, original.clone())));
                assert_eq!(MessageId::take_off(&original), None);
                let twice = forged.put_on(&original).and_then(|it| id.put_on(&it));
                assert_eq!(twice.and_then(|it| MessageId::take_off(&it)).map(|it| it.0), Some(id));
            }
        }
    }

    #[test]
    fn a_recovered_message_has_an_id_of_its_own() {
        let first = MessageId::new(u64::MAX, u64::MAX);
        let later =
            Vec::from_iter(std::iter::successors(Some(first), |it| Some(it.next())).take(300));
        assert!(!first.is_recovered() && later[1..].iter().all(|it| it.is_recovered()));
        assert!(later.windows(2).all(|pair| pair[0] != pair[1]));
    }

    #[test]
    fn the_stored_formats_keep_their_bytes() {
        let (id, id_bytes) = (MessageId::new(1, 2), b"\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02");
        let copy = MessageCopy {
            id,
            confirmed_at: 3,
            exchange: "x",
            routing_key: "k",
            properties: b"\0\0",
            body: b"hi",
        };
        let stored =
            [b"\x01", &id_bytes[..], b"\0\0\0\0\0\0\0\x03\x01x\x01k\0\0\0\x02\0\0hi"].concat();
        assert_eq!((copy.encode(), MessageCopy::decode(&stored)), (stored.clone(), Some(copy)));
        for (settlement, stored) in [
            (Settlement::Settled(vec![id]), [b"\x01S", &id_bytes[..]].concat()),
            (Settlement::SettledAfterRecovery(vec![id]), [b"\x01A", &id_bytes[..]].concat()),
            (Settlement::Recovered(vec![id]), [b"\x01R", &id_bytes[..]].concat()),
            (Settlement::Purged(3), b"\x01P\0\0\0\0\0\0\0\x03".to_vec()),
        ] {
            assert_eq!(
                (settlement.encode(), Settlement::decode(&stored)),
                (stored, Some(settlement))
            );
        }
        let marked =
            b"\x30\0\0\0\0\x36\x0bx-tandem-idS\0\0\0\x25100000000000000010000000000000002.n.-\x02";
        assert_eq!(id.put_on(b"\0\0").as_deref(), Some(&marked[..]));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_bytes_cause_no_panic(at in 0_usize..120, byte: u8, length in 0_usize..120) {
            let id = MessageId::new(1, 2);
            let properties = id.put_on(&properties(Some(b"\x02CCA\0\0\0\x06S\0\0\0\x01q"), None));
            let properties = properties.expect("they are well formed");
            let (exchange, routing_key, body) = ("x", "k", &[][..]);
            let copy = MessageCopy { id, confirmed_at: 3, exchange, routing_key, properties: &properties, body };
            for mut bytes in [copy.encode(), Settlement::Settled(vec![id; 3]).encode(), properties.clone()] {
                bytes.get_mut(at).into_iter().for_each(|old| *old = byte);
                bytes.truncate(length);
                let keys = Properties::read(&bytes).map_or(0, |it| it.further_keys().count());
                prop_assert!(keys <= 1);
                let _ = (MessageId::take_off(&bytes), id.put_on(&bytes), Settlement::decode(&bytes));
                let _ = MessageCopy::decode(&bytes).map(|it| it.outer_properties());
            }
        }
    }
}
