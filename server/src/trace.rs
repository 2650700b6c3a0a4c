//! Parses the traces of KV-cache requests that `tensortier replay` takes.
//!
//! A trace is a sequence or an array of JSON objects, usually one to a line. The `hash_ids` of each
//! object name the blocks of one request, in order.

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::{self, Deserialize, Deserializer};
use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use tensortier_common::limits::{MAX_BATCH_KEYS, check_key};
use tensortier_common::{ByteSize, text};

const MAX_TRACE_BYTES: ByteSize = ByteSize(1 << 30);

// Estimates of the memory, in bytes, that reading and replaying a trace take.
/// For each byte of the file.
const TEXT_COST: usize = 3;
/// For each request.
const REQUEST_COST: usize = 96;
/// For each time that a request names a block.
const ACCESS_COST: usize = 32;
/// For each distinct block, in addition to its id.
const BLOCK_COST: usize = 500;

/// A block's key. The number 7 and the string "7" are the same block.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BlockId(Arc<str>);

impl AsRef<[u8]> for BlockId {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl<'de> Deserialize<'de> for BlockId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = BlockId;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a block id: a 64-bit integer or a string")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<BlockId, E> {
                check_key(text.as_bytes()).map(|()| BlockId(text.into())).map_err(E::custom)
            }
            fn visit_i64<E: de::Error>(self, id: i64) -> Result<BlockId, E> {
                self.visit_str(&id.to_string())
            }
            fn visit_u64<E: de::Error>(self, id: u64) -> Result<BlockId, E> {
                self.visit_str(&id.to_string())
            }
            /// Some exporters write 7 as 7.0. Above 2^53, different ids may have been rounded to
            /// the same float.
            fn visit_f64<E: de::Error>(self, id: f64) -> Result<BlockId, E> {
                if id.fract() == 0.0 && id.abs() < (1u64 << 53) as f64 {
                    return self.visit_i64(id as i64);
                }
                Err(E::invalid_value(de::Unexpected::Float(id), &self))
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

#[derive(serde::Deserialize)]
#[serde(expecting = "an object with hash_ids")]
struct Request {
    #[serde(deserialize_with = "bounded_blocks")]
    hash_ids: Vec<BlockId>,
}

/// Parses one request's blocks. It stops at the limit of a batch, since a long line would otherwise
/// fill the memory before it is refused.
fn bounded_blocks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<BlockId>, D::Error> {
    let mut blocks = Vec::new();
    deserializer.deserialize_seq(EachItem::of("a list of block ids", |block| {
        ensure!(blocks.len() < MAX_BATCH_KEYS, "it names more than {MAX_BATCH_KEYS} blocks");
        blocks.push(block);
        Ok(())
    }))?;
    Ok(blocks)
}

/// A serde visitor that passes each item of a list to a callback, without collecting the list.
struct EachItem<'a, T> {
    expected: &'static str,
    take: Box<dyn FnMut(T) -> Result<()> + 'a>,
}

impl<'a, T> EachItem<'a, T> {
    fn of(expected: &'static str, take: impl FnMut(T) -> Result<()> + 'a) -> Self {
        Self { expected, take: Box::new(take) }
    }
}

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for EachItem<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            (self.take)(item).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

/// The requests that have been parsed, and an estimate of the memory that replaying them will take.
struct Trace {
    requests: Vec<Vec<BlockId>>,
    distinct: HashSet<BlockId>,
    used_bytes: u64,
    memory: ByteSize,
}

impl Trace {
    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.used_bytes += bytes as u64;
        ensure!(
            self.used_bytes <= self.memory.0,
            "the trace needs more than the {} of memory that is available; replay a part of it",
            self.memory
        );
        Ok(())
    }

    /// Adds a request. All requests that name a block share one copy of its id.
    fn add(&mut self, Request { hash_ids: mut blocks }: Request) -> Result<()> {
        self.charge(REQUEST_COST + ACCESS_COST * blocks.len())?;
        for block in &mut blocks {
            if let Some(known) = self.distinct.get(block) {
                *block = known.clone();
            } else {
                self.charge(BLOCK_COST + 2 * block.0.len())?;
                self.distinct.insert(block.clone());
            }
        }
        blocks.shrink_to_fit();
        self.requests.push(blocks);
        Ok(())
    }

    /// An error names the line on which its request starts, since the parser notices a truncated
    /// line only on the next one.
    fn add_sequence(&mut self, text: &str) -> Result<()> {
        let mut stream = serde_json::Deserializer::from_str(text).into_iter();
        loop {
            let start = text.len() - text[stream.byte_offset()..].trim_ascii_start().len();
            let Some(request) = stream.next() else { return Ok(()) };
            let added = request.map_err(|error| explain(text, &error)).and_then(|it| self.add(it));
            added.with_context(|| format!("line {}", text[..start].split('\n').count()))?;
        }
    }

    fn add_array(&mut self, text: &str) -> Result<()> {
        let mut json = serde_json::Deserializer::from_str(text);
        let added = json.deserialize_seq(EachItem::of("a list of requests", |it| self.add(it)));
        added.and_then(|()| json.end()).map_err(|error| explain(text, &error))
    }
}

/// Adds the offending text to a syntax error, for which serde gives only a position. Other errors
/// are shortened, since they may quote any amount of text.
fn explain(text: &str, error: &serde_json::Error) -> anyhow::Error {
    let line = text.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
    match error.is_syntax() {
        true => anyhow!("{:?} is not JSON: {error}", &rest[..rest.floor_char_boundary(40)]),
        false => anyhow!("{:.300}", error.to_string()),
    }
}

/// Python writes floats that are not finite as words that JSON lacks. They become null, which is
/// harmless in a field that is ignored and is refused as a block's id.
fn without_non_finite(text: &str) -> Cow<'_, str> {
    const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    if !WORDS.iter().any(|word| text.contains(word)) {
        return text.into();
    }
    let mut json = String::with_capacity(text.len() + text.matches("NaN").count());
    let mut rest = text;
    let mut is_in_string = false;
    while let Some(character) = rest.chars().next() {
        if let Some(after) = WORDS.iter().find_map(|word| rest.strip_prefix(word))
            && !is_in_string
        {
            json.push_str("null");
            rest = after;
            continue;
        }
        is_in_string ^= character == '"';
        let escaped = usize::from(character == '\\');
        let (taken, after) = rest.split_at(rest.ceil_char_boundary(1 + escaped));
        json.push_str(taken);
        rest = after;
    }
    json.into()
}

/// Reads a trace from a file, as [`parse`] does. `-` is standard input.
pub fn read(path: &Path, memory: ByteSize) -> Result<Vec<Vec<BlockId>>> {
    let bytes = crate::text::read_bytes(path, MAX_TRACE_BYTES)?;
    parse(&bytes, memory).with_context(|| format!("cannot read {path:?} as a trace"))
}

/// Returns the blocks of each request. Refuses a trace whose replay would take more than `memory`.
pub fn parse(bytes: &[u8], memory: ByteSize) -> Result<Vec<Vec<BlockId>>> {
    let mut trace = Trace { requests: Vec::new(), distinct: HashSet::new(), used_bytes: 0, memory };
    trace.charge(TEXT_COST * bytes.len())?;
    let text = text::decode(bytes)?;
    let text = without_non_finite(&text);
    match text.trim_start().starts_with('[') {
        true => trace.add_array(&text)?,
        false => trace.add_sequence(&text)?,
    }
    ensure!(!trace.distinct.is_empty(), "it names no blocks");
    Ok(trace.requests)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<Vec<BlockId>>> {
        super::parse(text.as_bytes(), ByteSize(1 << 20))
    }

    #[test]
    fn floats_that_are_not_finite_matter_only_as_ids() {
        let text = r#"{"a\\": NaN, "b": [-Infinity, Infinity], "hash_ids": ["NaN", "\"NaN"]}"#;
        assert_eq!(parse(text).unwrap().concat(), ["NaN", "\"NaN"].map(|id| BlockId(id.into())));
        let refusal = |text| format!("{:#}", parse(text).unwrap_err());
        assert!(refusal(r#"{"hash_ids": [NaN]}"#).contains("expected a block id"));
        assert!(refusal(r#"{"a": None, "hash_ids": [1]}"#).contains("\"None, "));
    }

    #[test]
    fn a_trace_over_the_memory_limit_is_refused() {
        let lines = |id: fn(u32) -> u32| {
            Vec::from_iter((0..3000).map(|at| format!("{{\"hash_ids\": [{}]}}", id(at))))
        };
        assert!(parse(&lines(|at| at % 10).join("\n")).is_ok());
        for text in [lines(|at| at).join("\n"), format!("[{}]", lines(|at| at).join(","))] {
            assert!(format!("{:#}", parse(&text).unwrap_err()).contains("1 MiB of memory"));
        }
    }

    #[test]
    fn reads_lines_or_an_array_with_any_spelling_of_ids() {
        let plain =
            parse("{\"timestamp\": 0, \"hash_ids\": [1, 2]}\n{\"hash_ids\": [-3]}\n").unwrap();
        assert_eq!(plain.concat(), ["1", "2", "-3"].map(|id| BlockId(id.into())));
        assert_eq!(
            parse("\n{\"hash_ids\": [\"1\", 2.0]}\n\n{\n\"hash_ids\": [-3]\n}").unwrap(),
            plain
        );
        assert_eq!(parse(" [{\"hash_ids\": [1, 2]},\n{\"hash_ids\": [-3]}]").unwrap(), plain);
    }

    #[test]
    fn a_bad_line_is_reported_with_its_number() {
        for bad in [
            "{\"ids\": [1]}",
            "{\"hash_ids\": [1.5]}",
            "{\"hash_ids\": [\"\"]}",
            "{\"hash_ids\": [1",
            "x",
        ] {
            let message = parse(&format!("{{\"hash_ids\": [1]}}\n\n{bad}\n{{\"hash_ids\": []}}"))
                .unwrap_err()
                .to_string();
            assert_eq!(message, "line 3");
        }
        assert!(parse("\n").unwrap_err().to_string().contains("no blocks"));
    }
}
