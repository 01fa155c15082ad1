//! Encoding and decoding of frames.

use bytes::{BufMut, BytesMut};
use rand::prelude::*;
use tandem_edge::{Decoder, FRAME_BYTES, Frame, Refusal, put_heartbeat};

use crate::methods::{any_method, client_method, framed, noise};
use crate::{ensure, for_seeds};

fn some_frames(rng: &mut StdRng) -> Vec<Frame> {
    let frame = |_| {
        let method = if rng.random() { any_method(rng) } else { client_method(rng) };
        framed(rng.random(), method, rng)
    };
    (0..12).map(frame).collect()
}

fn encode(frames: &[Frame], frame_max: u32, rng: &mut StdRng) -> Vec<u8> {
    let mut out = BytesMut::new();
    for frame in frames {
        frame.encode(frame_max, &mut out).unwrap();
        if rng.random_ratio(1, 4) {
            put_heartbeat(&mut out);
        }
    }
    out.to_vec()
}

/// Decodes the bytes, feeding them to the decoder in pieces of random size.
fn decode(mut bytes: &[u8], frame_max: u32, rng: &mut StdRng) -> (Vec<Frame>, Option<Refusal>) {
    let (mut decoder, mut unread, mut frames) = (Decoder::default(), BytesMut::new(), Vec::new());
    decoder.frame_max = frame_max;
    let most = 1 << rng.random_range(0..12);
    while !bytes.is_empty() {
        let size = rng.random_range(1..=bytes.len().min(most));
        unread.put_slice(bytes.split_off(..size).unwrap());
        loop {
            match decoder.next(&mut unread) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(refusal) => return (frames, Some(refusal)),
            }
        }
    }
    (frames, None)
}

#[test]
fn what_is_encoded_is_decoded_however_it_is_split() {
    for_seeds(100, |mut rng| {
        let sizes = [rng.random_range(9..100), rng.random_range(100..700), FRAME_BYTES];
        let (frames, frame_max) = (some_frames(&mut rng), *sizes.choose(&mut rng).unwrap());
        let bytes = encode(&frames, frame_max, &mut rng);
        // Only a body can be split over frames, so the limit must leave room for a whole method.
        let decoded = decode(&bytes, frame_max.max(100), &mut rng);
        ensure(decoded == (frames, None), || format!("it became {decoded:?}"))
    });
}

#[test]
fn damaged_bytes_give_frames_or_a_refusal_however_they_are_split() {
    for_seeds(150, |mut rng| {
        let mut bytes = match rng.random_ratio(1, 10) {
            true => noise(200, &mut rng),
            false => encode(&some_frames(&mut rng), 256, &mut rng),
        };
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..bytes.len());
            match rng.random_range(0..4) {
                0 => bytes[at] = *[0, 1, 2, 3, 8, 0xCE, 0xFF].choose(&mut rng).unwrap(),
                1 => bytes[at] ^= 1 << rng.random_range(0..8),
                2 => bytes.insert(at, rng.random()),
                _ => _ = bytes.remove(at),
            }
        }
        let [one, other] = [(); 2].map(|()| decode(&bytes, FRAME_BYTES, &mut rng));
        ensure(one == other, || format!("{one:?} or {other:?}"))?;
        ensure(one.1.as_ref().is_none_or(|refusal| refusal.code > 500), || format!("{one:?}"))
    });
}

fn raw(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    let size = (payload.len() as u32).to_be_bytes();
    [&[kind][..], &channel.to_be_bytes(), &size, payload, &[0xCE]].concat()
}

#[test]
fn whole_frames_of_any_kind_and_size_give_frames_or_a_refusal() {
    for_seeds(500, |mut rng| {
        let size = [0, 1, 2, 1 << 27, u64::MAX].choose(&mut rng).unwrap().to_be_bytes();
        let header = [&[0, 60, 0, 0][..], &size, &[0, 0]].concat();
        let mut bytes = Vec::new();
        for step in 0..6 {
            let kind = if rng.random_ratio(1, 5) { rng.random_range(0..4) } else { step % 3 };
            let channel = u16::from(rng.random_ratio(1, 5));
            bytes.extend(match kind {
                0 => raw(1, channel, &[0, 60, 0, 40, 0, 0, 0, 0, 0]),
                1 => raw(2, channel, &header),
                2 => raw(3, channel, &noise(rng.random_range(0..3), &mut rng)),
                _ => {
                    raw(rng.random_range(1..4), channel, &noise(rng.random_range(0..16), &mut rng))
                }
            });
        }
        let (_, refusal) = decode(&bytes, FRAME_BYTES, &mut rng);
        ensure(refusal.as_ref().is_none_or(|refusal| refusal.code > 500), || format!("{refusal:?}"))
    });
}

#[test]
fn arguments_nested_as_deep_as_a_frame_allows_do_not_overflow_the_stack() {
    const DEPTH: u32 = 26_000;
    // A queue.declare with one argument: an array in an array, and so on.
    let mut declare = vec![0, 50, 0, 10, 0, 0, 0, 0];
    declare.put_u32(1 + DEPTH * 5);
    declare.put_u8(0);
    for left in (0..DEPTH).rev() {
        declare.put_u8(b'A');
        declare.put_u32(left * 5);
    }
    let mut unread = BytesMut::from(&raw(1, 1, &declare)[..]);
    assert_eq!(Decoder::default().next(&mut unread).map_err(|refusal| refusal.code), Err(502));
}
