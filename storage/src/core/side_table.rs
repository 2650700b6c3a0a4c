//! Vectors that hold an item for each entry id, beside the index.

/// Lengthens `items` so that it has an item for `id`.
///
/// It grows by an eighth at a time. A vector that doubled would briefly need three times its size,
/// which a node near its memory limit does not have.
#[inline]
pub fn extend_to<T: Clone>(items: &mut Vec<T>, id: u32, filler: T) {
    let len = id as usize + 1;
    if len > items.capacity() {
        items.reserve_exact(len - items.len() + len / 8 + 64);
    }
    if len > items.len() {
        items.resize(len, filler);
    }
}
