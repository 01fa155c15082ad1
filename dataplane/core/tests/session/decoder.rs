//! Encoding and decoding of frames.

use bytes::{BufMut, BytesMut};
use rand::prelude::*;
use tandem_edge::{Content, Decoder, Encoder, FRAME_BYTES, Frame, MemoryPool, Refusal};

use crate::methods::{any_method, client_method, framed, method, noise};
use crate::{ensure, for_seeds};

fn some_frames(rng: &mut StdRng) -> Vec<Frame> {
    let frame = |_| {
        let method = if rng.random() { any_method(rng) } else { client_method(rng) };
        framed(rng.random(), method, rng)
    };
    (0..12).map(frame).collect()
}

fn encode(frames: &[Frame], frame_max: u32, rng: &mut StdRng) -> Vec<u8> {
    let (mut encoder, mut out) = (Encoder::default(), Vec::new());
    encoder.frame_max = frame_max;
    for (left, frame) in (0..frames.len()).rev().zip(frames) {
        encoder.push(frame.clone());
        while !encoder.is_empty() && (left == 0 || rng.random_ratio(3, 4)) {
            let unsent = encoder.unsent();
            let count = rng.random_range(1..=unsent.len());
            out.extend(&unsent[..count]);
            encoder.advance(count);
        }
        if left > 0 && rng.random() {
            encoder.push_heartbeat();
        }
    }
    out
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

fn publish(channel: u16, bytes: usize) -> Frame {
    let body = Vec::from_iter((0..bytes).map(|it| it as u8)).into();
    let content = Some(Content { properties: vec![0, 0].into(), body });
    Frame { channel, method: method!(Basic basic::Publish), content }
}

fn encoded(frames: &[Frame]) -> BytesMut {
    let mut out = BytesMut::new();
    frames.iter().for_each(|frame| frame.encode(FRAME_BYTES, &mut out).unwrap());
    out
}

#[test]
fn a_body_of_many_buffers_is_encoded_as_a_whole_one_is() {
    for_seeds(30, |mut rng| {
        let frames = [publish(1, rng.random_range(0..400_000)), publish(2, 0), publish(3, 40_000)];
        let decoded = decode(&encode(&frames, FRAME_BYTES, &mut rng), FRAME_BYTES, &mut rng);
        ensure(decoded == (frames.into(), None), || "the frames have changed".into())
    });
}

fn charged_decoder(pool: &MemoryPool) -> Decoder {
    let mut decoder = Decoder::default();
    decoder.account = Some(pool.account());
    decoder
}

#[test]
fn a_message_waits_for_memory_unread_and_one_that_can_never_fit_is_refused() {
    let pool = MemoryPool::new(1 << 20);
    let frames = [publish(1, 300_000), publish(1, 300_000), publish(1, 600_000)];
    let (mut decoder, mut unread) = (charged_decoder(&pool), encoded(&frames));
    let first = decoder.next(&mut unread).unwrap();
    assert_eq!((decoder.next(&mut unread), decoder.is_waiting()), (Ok(None), true));
    drop(first);
    assert_eq!(pool.used(), 0);
    assert_eq!(decoder.next(&mut unread).unwrap().as_ref(), Some(&frames[1]));
    let refusal = decoder.next(&mut unread).unwrap_err();
    assert!(refusal.code == 506 && refusal.text.contains("memory limit"), "{refusal}");
}

#[test]
fn a_connection_that_must_read_on_to_free_memory_never_waits() {
    let pool = MemoryPool::new(1 << 20);
    let mut in_transaction = charged_decoder(&pool);
    in_transaction.is_urgent = true;
    let mut unread = encoded(&[(); 4].map(|()| publish(1, 300_000)));
    let held = [(); 4].map(|()| in_transaction.next(&mut unread).map_err(|it| it.code));
    assert!(matches!(held, [Ok(Some(_)), Ok(Some(_)), Ok(Some(_)), Err(506)]));
    drop(held);

    // The first message's body, which is three frames, comes after the whole second message.
    let mut unread = encoded(&[publish(1, 300_000)]);
    let body = unread.split_off(unread.len() - 300_000 - 3 * 8);
    unread.extend([encoded(&[publish(2, 300_000)]), body].concat());
    let mut interleaved = charged_decoder(&pool);
    let frames = [(); 2].map(|()| interleaved.next(&mut unread).unwrap().unwrap());
    assert_eq!(frames.map(|it| it.channel), [2, 1]);
}
