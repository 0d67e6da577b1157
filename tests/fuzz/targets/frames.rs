//! However a stream is split and paused, the deframer finds the frames and the error that one pass over it does.
#![no_main]

use arbitrary::Arbitrary;
use damper_codec::{Assembler, Deframer, Error, Flow, Frame, put};

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    size_limit: u16,
    chunk_sizes: [u8; 6],
    /// One bit for each offer of a frame.
    pauses: u16,
    stream: &'a [u8],
}

fn in_one_pass(mut stream: &[u8], size_limit: usize) -> (Vec<Vec<u8>>, Result<(), Error>) {
    let mut frames = Vec::new();
    loop {
        match Frame::parse(stream, size_limit) {
            Ok(Some(frame)) => {
                let mut written = Vec::new();
                put::frame(&mut written, frame.kind, frame.channel, |out| out.extend_from_slice(frame.payload));
                assert!(written == frame.bytes && written.len() <= size_limit);
                stream = &stream[written.len()..];
                frames.push(written);
            }
            end => return (frames, end.map(|_| ())),
        }
    }
}

fn in_chunks(input: &Input<'_>) -> (Vec<Vec<u8>>, Result<(), Error>) {
    let mut deframer = Deframer::default();
    let mut frames = Vec::new();
    let mut pauses = input.pauses;
    let mut rest = input.stream;
    let mut sizes = input.chunk_sizes.into_iter().map(usize::from).chain([300]).cycle();
    while !rest.is_empty() || deframer.is_paused() {
        let chunk;
        (chunk, rest) = rest.split_at(sizes.next().unwrap().min(rest.len()));
        let outcome = deframer.feed(chunk, input.size_limit.into(), |frame| {
            let pauses_now = pauses & 1 == 1;
            pauses >>= 1;
            if pauses_now {
                return Ok(Flow::Pause);
            }
            frames.push(frame.bytes.to_vec());
            Ok(Flow::Continue)
        });
        if outcome.is_err() {
            return (frames, outcome);
        }
    }
    (frames, Ok(()))
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| {
    assert_eq!(in_chunks(&input), in_one_pass(input.stream, input.size_limit.into()));

    let mut assembler = Assembler::default();
    for message in Frame::all(input.stream).filter_map(|frame| assembler.push(frame).ok()?) {
        assert_eq!(message.body().map(|part| part.len() as u64).sum::<u64>(), message.header().body_size);
    }
});
