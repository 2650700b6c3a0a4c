//! The frame around stored metadata: a magic, the format, a length and a checksum, then bincode.
//! Later formats keep the frame, so that this release knows to leave them alone.

use bincode::config::{Config, standard};
use bincode::{Decode, Encode};
use tensortier_platform::checksum;

pub const FORMAT: u32 = 1;
pub const FRAME_BYTES: usize = 20;
pub const MAX_BODY_BYTES: usize = 64 << 20;

pub type Magic = [u8; 8];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unreadable {
    Damaged,
    /// Unless it is `intact`, a flipped bit may have made it look so.
    Newer {
        format: u32,
        intact: bool,
    },
}

fn config() -> impl Config {
    standard().with_limit::<MAX_BODY_BYTES>()
}

/// The checksum starts from `seed`, which ties the bytes to a place.
pub fn seal(magic: &Magic, seed: u32, body: &impl Encode) -> Vec<u8> {
    let body = bincode::encode_to_vec(body, config()).expect("a Vec takes any write");
    let head = [magic, &FORMAT.to_le_bytes()[..], &(body.len() as u32).to_le_bytes()].concat();
    let sum = checksum::append(checksum::append(seed, head[..].into()), body[..].into());
    [&head[..], &sum.to_le_bytes(), &body].concat()
}

fn field(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("within the frame"))
}

/// The length of the envelope that `bytes` begin with, if they begin with one.
pub fn sealed_len(magic: &Magic, bytes: &[u8]) -> Option<usize> {
    (bytes.len() >= FRAME_BYTES && bytes.starts_with(magic))
        .then(|| FRAME_BYTES + field(bytes, 12) as usize)
}

/// Bytes may follow the envelope.
pub fn unseal<T: Decode<()>>(magic: &Magic, seed: u32, bytes: &[u8]) -> Result<T, Unreadable> {
    let len = sealed_len(magic, bytes).ok_or(Unreadable::Damaged)?;
    let head_sum = checksum::append(seed, bytes[..16].into());
    let body = bytes
        .get(FRAME_BYTES..len)
        .filter(|&body| checksum::append(head_sum, body.into()) == field(bytes, 16));
    match field(bytes, 8) {
        format if format > FORMAT => Err(Unreadable::Newer { format, intact: body.is_some() }),
        _ => body
            .and_then(|body| Some(bincode::decode_from_slice(body, config()).ok()?.0))
            .ok_or(Unreadable::Damaged),
    }
}

/// The newer format that several copies of one thing are in, if they are.
pub fn newer_format<T>(copies: &[Result<T, Unreadable>]) -> Option<u32> {
    let none_readable = copies.iter().all(Result::is_err);
    copies.iter().find_map(|copy| match copy {
        Err(Unreadable::Newer { format, intact }) if *intact || none_readable => Some(*format),
        _ => None,
    })
}
