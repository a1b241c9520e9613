//! The stdio transport's framing: one message on each line.
//!
//! tokio-util's `LinesCodec` ends the stream at a line that is too long or not UTF-8. Here such a
//! line must fail only the call that it belongs to.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio_util::codec::Decoder;

use super::envelope::{Envelope, EnvelopeScanner};

/// A buffer that grew past this is given back, so one big result does not stay allocated.
const MAX_RETAINED_BUFFER_BYTES: usize = 4 << 20;

#[derive(Debug, PartialEq)]
pub enum Frame {
    Line(Bytes),
    TooLong { envelope: Envelope },
}

pub struct LineCodec {
    max_bytes: usize,
    search_offset: usize,
    /// Scans an overlong line while it is being skipped.
    oversized_line_scanner: Option<EnvelopeScanner>,
}

impl LineCodec {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, search_offset: 0, oversized_line_scanner: None }
    }

    fn create_frame(&mut self, line: Bytes) -> Frame {
        match self.oversized_line_scanner.take() {
            None if line.len() <= self.max_bytes => Frame::Line(line),
            scanner => {
                let mut scanner = scanner.unwrap_or_default();
                scanner.scan_bytes(&line);
                Frame::TooLong { envelope: scanner.finish() }
            }
        }
    }
}

impl Decoder for LineCodec {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        while let Some(offset) = memchr::memchr(b'\n', &buffer[self.search_offset..]) {
            let line = buffer.split_to(std::mem::take(&mut self.search_offset) + offset).freeze();
            buffer.advance(1);
            if line.len() > MAX_RETAINED_BUFFER_BYTES {
                *buffer = BytesMut::from(&buffer[..]);
            }
            // An overlong line counts even if it is blank, as it must when it arrives in pieces.
            let is_overlong = self.oversized_line_scanner.is_some() || line.len() > self.max_bytes;
            if is_overlong || !line.trim_ascii().is_empty() {
                return Ok(Some(self.create_frame(line)));
            }
        }
        if self.oversized_line_scanner.is_some() || buffer.len() > self.max_bytes {
            self.oversized_line_scanner.get_or_insert_default().scan_bytes(buffer);
            buffer.clear();
            if buffer.capacity() > MAX_RETAINED_BUFFER_BYTES {
                *buffer = BytesMut::new();
            }
        }
        self.search_offset = buffer.len();
        Ok(None)
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        let has_partial_line = !buffer.is_empty() || self.oversized_line_scanner.is_some();
        if has_partial_line && !buffer.ends_with(b"\n") {
            buffer.extend_from_slice(b"\n");
        }
        self.decode(buffer)
    }
}

/// Puts a message on one line. JSON has raw line breaks only between tokens, so nothing is lost.
pub fn replace_line_breaks(message: String) -> String {
    match memchr::memchr2(b'\n', b'\r', message.as_bytes()) {
        Some(_) => message.replace(['\n', '\r'], " "),
        None => message,
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::MessageKind;

    fn create_oversized_response(id: u64) -> Frame {
        let envelope = Envelope { id: id.into(), kind: MessageKind::Response, is_json_rpc: true };
        Frame::TooLong { envelope }
    }

    #[test]
    fn frames_are_independent_of_chunk_size() {
        let filler = r#""文",{"id":0},"#.repeat(100);
        let input = format!(
            "{{\"a\":\"文字\"}}\r\n\n{{\"jsonrpc\":\"2.0\",\"id\":7,\"result\":[{filler}1]}}\n\
             {{\"result\":[{filler}{{\"a\":1,\"id\":0}}],\"jsonrpc\":\"2.0\",\"id\":8}}\r\n{filler}\nlast"
        );
        let expected = [
            Frame::Line("{\"a\":\"文字\"}\r".into()),
            create_oversized_response(7),
            create_oversized_response(8),
            Frame::TooLong { envelope: Envelope::UNKNOWN },
            Frame::Line("last".into()),
        ];
        let mut rng = StdRng::seed_from_u64(2);
        for _ in 0..200 {
            let (mut lines, mut buffer, mut frames) =
                (LineCodec::new(500), BytesMut::new(), Vec::new());
            let size = rng.random_range(1..2000);
            for chunk in input.as_bytes().chunks(size) {
                buffer.extend_from_slice(chunk);
                frames.extend(std::iter::from_fn(|| lines.decode(&mut buffer).unwrap()));
                assert!(buffer.len() <= 500);
            }
            frames.extend(std::iter::from_fn(|| lines.decode_eof(&mut buffer).unwrap()));
            assert_eq!(frames, expected, "in chunks of {size}");
        }
    }

    #[test]
    fn oversized_blank_line_in_one_chunk_is_too_long() {
        let frame = LineCodec::new(2).decode(&mut BytesMut::from("   \n")).unwrap();
        assert_eq!(frame, Some(Frame::TooLong { envelope: Envelope::UNKNOWN }));
    }
}
