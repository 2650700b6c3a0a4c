//! Giving the values and the holds that a start has found their pages, also if the capacity has shrunk.

use foldhash::HashMap;
use std::collections::BTreeMap;
use std::sync::Arc;
use tensortier_common::wire::Extent;
use tensortier_platform::pages::{Block, Extents, PAGE_BYTES, Pool, footprint};

/// The blocks of an empty pool that have been claimed.
pub struct Claimed {
    /// One for each value.
    pub values: Vec<Block>,
    /// The blocks that cover each held extent, by its offset.
    pub held: HashMap<u64, Vec<Block>>,
}

/// The parts of an extent below and beyond a capacity. Either may be empty.
fn split(Extent { offset, len }: Extent, capacity: u64) -> [Extent; 2] {
    let below = len.min(capacity.saturating_sub(offset));
    [Extent { offset, len: below }, Extent { offset: offset + below, len: len - below }]
}

fn below(extents: &[Extent], capacity: u64) -> impl Iterator<Item = Extent> {
    extents.iter().map(move |&extent| split(extent, capacity)[0]).filter(|it| it.len > 0)
}

/// Claims the values' pages, and the `held` extents as far as they are within the pool. A held extent is
/// either a value's, or of a value that has gone. Returns `None` if the extents contradict each other.
pub fn claim(pool: &Arc<Pool>, mut values: Vec<Extents>, held: &[Extent]) -> Option<Claimed> {
    let mut held_lens = BTreeMap::<u64, u64>::new();
    for Extent { offset, len } in below(held, pool.capacity_bytes()) {
        let longest = held_lens.entry(offset).or_default();
        *longest = len.max(*longest);
    }
    let mut covering = Vec::new();
    let mut covered_lens = HashMap::default();
    for (at, extents) in values.iter().enumerate().take_while(|_| !held_lens.is_empty()) {
        for extent in extents.iter().filter(|extent| held_lens.contains_key(&extent.offset)) {
            covering.push((extent.offset, at));
            covered_lens.insert(extent.offset, extent.len);
        }
    }
    let count = values.len();
    for (&offset, &len) in &held_lens {
        // A value covers only a part of a held extent if a smaller capacity has moved the rest.
        let covered = covered_lens.get(&offset).copied().unwrap_or(0);
        if covered < len {
            covering.push((offset, values.len()));
            values.push(Extents::from_elem(
                Extent { offset: offset + covered, len: len - covered },
                1,
            ));
        }
    }
    let mut blocks = pool.adopt(values)?;
    let mut held = HashMap::<_, Vec<_>>::default();
    for (offset, at) in covering {
        held.entry(offset).or_default().push(blocks[at].clone());
    }
    blocks.truncate(count);
    Some(Claimed { values: blocks, held })
}

/// The bytes to copy, each with its new offset.
pub type Copies = Vec<(Extent, u64)>;

/// Where values go that lie beyond a smaller capacity.
pub struct Shrinking {
    /// For each value its new extents, or `None` if it is dropped.
    pub extents: Vec<Option<Extents>>,
    /// No target overlaps a value that stays, or a hold.
    pub copies: Copies,
}

/// Plans to keep as many of `values` as fit, from the first on. Returns `None` as [`claim`] does.
pub fn plan_shrinking(capacity: u64, values: &[Extents], held: &[Extent]) -> Option<Shrinking> {
    let pool = Pool::new(capacity);
    let capacity = pool.capacity_bytes();
    // The end of a large value takes a whole page, even if it is the only part that stays.
    let part_below = |extents: &Extents| {
        let unit = if is_small(extents) { 1 } else { PAGE_BYTES };
        below(extents, capacity)
            .map(|it| Extent { len: it.len.next_multiple_of(unit), ..it })
            .collect()
    };
    let parts_below = values.iter().map(part_below).collect();
    let Claimed { values: mut staying, held: _held } = claim(&pool, parts_below, held)?;
    let mut plan = Shrinking { extents: vec![None; values.len()], copies: Vec::new() };
    let mut targets = Vec::new();
    let mut at = 0;
    while at < staying.len() {
        let beyond = values[at].iter().map(|&it| split(it, capacity)[1].len);
        let bytes = if is_small(&values[at]) { beyond.sum() } else { whole_pages(beyond) };
        let Some(target) = pool.allocate(bytes) else {
            staying.pop();
            continue;
        };
        let mut free: Vec<_> = target.extents().iter().rev().copied().collect();
        let mut extents = Extents::new();
        for [stays, mut moves] in values[at].iter().map(|&extent| split(extent, capacity)) {
            extents.extend((stays.len > 0).then_some(stays));
            while moves.len > 0 {
                let room = free.pop().expect("the target has as many bytes as move");
                let [taken, left] = split(room, room.offset + moves.len);
                let copied;
                [copied, moves] = split(moves, moves.offset + taken.len);
                free.extend((left.len > 0).then_some(left));
                extents.push(taken);
                plan.copies.push((copied, taken.offset));
            }
        }
        plan.extents[at] = Some(extents);
        targets.push(target);
        at += 1;
    }
    Some(plan)
}

/// Whether the value lies in a slab.
fn is_small(extents: &[Extent]) -> bool {
    footprint(extents.iter().map(|it| it.len).sum()) < PAGE_BYTES
}

fn whole_pages(lens: impl Iterator<Item = u64>) -> u64 {
    lens.map(|len| len.next_multiple_of(PAGE_BYTES)).sum()
}
