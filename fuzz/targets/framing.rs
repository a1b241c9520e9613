//! Stdio framing: frames are independent of chunking, memory is bounded, and ids are top-level.
//! The first byte of the input sets the limit, and the second the size of the chunks.

#![no_main]

use bytes::{Bytes, BytesMut};
use gateway_protocol::{
    Envelope, MessageKind, RawObject,
    framing::{Frame, LineCodec, replace_line_breaks},
};
use tokio_util::codec::Decoder;

const MAX_DEPTH: usize = 64;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [limit, chunk_size, stream @ ..] = input else { return };
    let max_bytes = usize::from(*limit) * 2 + 1;
    let expected: Vec<_> = stream
        .split(|byte| *byte == b'\n')
        .filter_map(|line| build_expected_frame(line, max_bytes))
        .collect();
    for chunk_size in [usize::from(*chunk_size) + 1, usize::MAX] {
        assert_eq!(decode_frames(stream.chunks(chunk_size), max_bytes), expected);
    }
    check_message(stream);
});

fn build_expected_frame(line: &[u8], max_bytes: usize) -> Option<Frame> {
    if line.len() > max_bytes {
        return Some(Frame::TooLong { envelope: Envelope::scan(line) });
    }
    (!line.trim_ascii().is_empty()).then(|| Frame::Line(Bytes::copy_from_slice(line)))
}

fn decode_frames<'a>(chunks: impl Iterator<Item = &'a [u8]>, max_bytes: usize) -> Vec<Frame> {
    let mut codec = LineCodec::new(max_bytes);
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for chunk in chunks {
        buffer.extend_from_slice(chunk);
        frames.extend(std::iter::from_fn(|| codec.decode(&mut buffer).unwrap()));
        assert!(buffer.len() <= max_bytes);
    }
    frames.extend(std::iter::from_fn(|| codec.decode_eof(&mut buffer).unwrap()));
    frames
}

fn check_message(bytes: &[u8]) {
    let scanned_id = Some(Envelope::scan(bytes).id).filter(|id| !id.is_null());
    if let Some(id) = &scanned_id {
        // The id is echoed in an error response, where MCP allows only a string or a number.
        assert!(id.as_text().starts_with(|c| matches!(c, '"' | '-' | '0'..='9')), "{id:?}");
    }
    let Ok(message) = RawObject::parse(bytes.to_vec(), MAX_DEPTH) else { return };
    // An id from a nested object would fail an unrelated call.
    assert!(scanned_id.is_none_or(|id| message.iter().any(|member| member == ("id", &id))));

    let text = std::str::from_utf8(bytes).unwrap();
    for line in [format!(r#"{{"id":7,"result":{text}}}"#), format!(r#"{{"result":{text},"id":7}}"#)]
    {
        let envelope = Envelope::scan(line.as_bytes());
        assert_eq!((envelope.id, envelope.kind), (7.into(), MessageKind::Response));
    }

    let line = replace_line_breaks(text.into());
    assert!(!line.contains(['\n', '\r']));
    let reparsed = RawObject::parse(line, MAX_DEPTH).unwrap();
    assert_eq!(reparsed.to_json().to_compact(), message.to_json().to_compact());
}
