//! A pool of memory, and the reference-counted blocks that it is divided into. Whoever may touch a
//! block's pages owns a reference to it, so nothing else, and no timer, can free them.

use super::allocator::{Allocator, Extents, PAGE_BYTES, footprint};
use crate::cuda::Allocation;
use crate::segment::DeviceWrites;
use crate::topology::{Zone, current_numa_node};
use crate::{Arena, Memory, Owned, Piece, Segment, SegmentMut, Span, SpanMut};
use parking_lot::Mutex;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tensortier_common::TierStats;
use tensortier_common::gpu::pool_offset;
use tensortier_common::wire::Extent;
use tokio::sync::Notify;

/// Owns memory, and hands it out in blocks. Asking for the bytes of a block panics if its pool has
/// no memory.
///
/// A node shows blocks of its arena and of its GPU to clients on its host, under the protocol that
/// [`crate::SharedMapping`] describes. It must keep each block for as long as a client may touch it.
///
/// The allocator's lock is the innermost: nothing else is locked while it is held.
#[derive(Debug)]
pub struct Pool {
    allocator: Mutex<Allocator>,
    capacity_bytes: u64,
    /// The NUMA node of each zone. It is empty if the memory is not divided.
    numa_nodes: Vec<u16>,
    /// The pages at which the zones after the first begin.
    borders: Vec<u64>,
    backing: Backing,
    /// All of the backing's bytes. It cannot be claimed.
    memory: Option<Memory>,
    /// Whether a task may be waiting for `changed`.
    has_waiters: AtomicBool,
    changed: Notify,
}

#[derive(Debug)]
enum Backing {
    /// The heap, or no memory at all.
    Plain,
    Arena(Arc<Arena>),
    /// The pool's number in the GPU tier, and its memory, or `None` if the GPU is simulated.
    Gpu(u8, Option<Arc<Allocation>>),
    /// A block of another pool. Such a pool allocates nothing, and has one block: a part of that one.
    Part(Block),
}

impl Pool {
    /// A pool of offsets with no memory behind them: for a disk's space, and for simulations.
    pub fn new(capacity_bytes: u64) -> Arc<Self> {
        Self::with_backing(capacity_bytes, Backing::Plain, None)
    }

    /// [`Pool::new`], with blocks that count as being on a GPU.
    pub fn on_simulated_gpu(number: u8, capacity_bytes: u64) -> Arc<Self> {
        Self::with_backing(capacity_bytes, Backing::Gpu(number, None), None)
    }

    /// [`Pool::new`], divided into these zones.
    pub fn in_simulated_zones(zones: &[Zone]) -> Arc<Self> {
        let capacity_bytes = zones.last().map_or(0, |zone| zone.bytes.end as u64);
        Self::with_zones(capacity_bytes, zones, Backing::Plain, None)
    }

    /// A pool on the heap, for tests that must make no system call.
    pub fn on_heap(capacity_bytes: usize) -> Arc<Self> {
        let memory = Owned::new(vec![0; capacity_bytes]).memory().clone();
        Self::with_backing(memory.size(), Backing::Plain, Some(memory))
    }

    pub fn on_arena(arena: Arena) -> Arc<Self> {
        let arena = Arc::new(arena);
        let memory = arena.memory();
        Self::with_zones(memory.size(), arena.zones(), Backing::Arena(arena.clone()), Some(memory))
    }

    pub fn on_gpu(number: u8, allocation: Allocation) -> Arc<Self> {
        let allocation = Arc::new(allocation);
        let memory = allocation.memory();
        Self::with_backing(memory.size(), Backing::Gpu(number, Some(allocation)), Some(memory))
    }

    fn with_backing(capacity_bytes: u64, backing: Backing, memory: Option<Memory>) -> Arc<Self> {
        Self::with_zones(capacity_bytes, &[], backing, memory)
    }

    fn with_zones(
        capacity_bytes: u64,
        zones: &[Zone],
        backing: Backing,
        memory: Option<Memory>,
    ) -> Arc<Self> {
        let borders: Vec<_> =
            zones.iter().skip(1).map(|zone| zone.bytes.start as u64 / PAGE_BYTES).collect();
        Arc::new(Self {
            allocator: Mutex::new(Allocator::new(capacity_bytes, &borders)),
            numa_nodes: zones.iter().map(|zone| zone.numa_node).collect(),
            borders,
            capacity_bytes: capacity_bytes / PAGE_BYTES * PAGE_BYTES,
            backing,
            memory,
            has_waiters: AtomicBool::new(false),
            changed: Notify::new(),
        })
    }

    pub fn arena(&self) -> Option<&Arena> {
        if let Backing::Arena(arena) = &self.backing { Some(arena) } else { None }
    }

    pub fn gpu_allocation(&self) -> Option<&Arc<Allocation>> {
        if let Backing::Gpu(_, allocation) = &self.backing { allocation.as_ref() } else { None }
    }

    /// The pool's memory, for registration with a network card. It gives no access to the bytes.
    pub fn memory(&self) -> Option<&Memory> {
        self.memory.as_ref()
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.capacity_bytes
    }

    pub fn used_bytes(&self) -> u64 {
        self.allocator.lock().used_bytes()
    }

    /// Adds the pool's space to that of a tier.
    pub fn add_to(&self, stats: &mut TierStats) {
        stats.capacity_bytes += self.capacity_bytes;
        stats.used_bytes += self.used_bytes();
        stats.largest_free_bytes = stats.largest_free_bytes.max(self.longest_run_bytes());
    }

    /// Returns `None` if too little space is free. The block has whatever bytes its pages held before.
    pub fn allocate(self: &Arc<Self>, len: u64) -> Option<BlockMut> {
        self.allocate_near(len, None)
    }

    pub fn has_zones(&self) -> bool {
        !self.numa_nodes.is_empty()
    }

    /// The zone on this NUMA node, by default on that of the calling thread.
    fn zone_on(&self, numa_node: Option<u16>) -> Option<usize> {
        let numa_node = self.has_zones().then(|| numa_node.or_else(current_numa_node))??;
        self.numa_nodes.iter().position(|&it| it == numa_node)
    }

    /// Whether the pool has a zone on this NUMA node, and that zone cannot take `len` more bytes.
    pub fn is_full_near(&self, len: u64, numa_node: Option<u16>) -> bool {
        self.zone_on(numa_node).is_some_and(|zone| self.allocator.lock().free_bytes_in(zone) < len)
    }

    /// [`Pool::allocate`], on this NUMA node if that has room. The default is that of the calling thread.
    pub fn allocate_near(self: &Arc<Self>, len: u64, numa_node: Option<u16>) -> Option<BlockMut> {
        let zone = self.zone_on(numa_node).unwrap_or(0);
        let extents = self.allocator.lock().allocate(len, zone)?;
        let block = ManuallyDrop::new(self.block(extents));
        Some(BlockMut { block, device_writes: DeviceWrites::default() })
    }

    /// Allocates exactly these whole pages, as far as they are within the capacity. Returns `None`
    /// unless they are all free.
    ///
    /// Panics if the pool has memory: the extents come from a disk, and are not trusted that far.
    pub fn claim(self: &Arc<Self>, extents: &[Extent]) -> Option<Block> {
        assert!(self.memory.is_none(), "only a pool without memory gives out chosen pages");
        let clip = |&Extent { offset, len }: &Extent| Extent {
            offset,
            len: len.min(self.capacity_bytes.saturating_sub(offset)),
        };
        let extents: Extents = extents.iter().map(clip).filter(|extent| extent.len > 0).collect();
        let claimed = self.allocator.lock().claim(&extents);
        claimed.then(|| self.block(extents))
    }

    /// Gives out the blocks that an earlier process had allocated, with the bytes that they have. Returns
    /// `None` unless the pool is empty, and they could all have been allocated from it.
    pub fn adopt(self: &Arc<Self>, values: Vec<Extents>) -> Option<Vec<Block>> {
        let adopted = Allocator::with_values(self.capacity_bytes, &self.borders, &values)?;
        let mut allocator = self.allocator.lock();
        *allocator = (allocator.used_bytes() == 0).then_some(adopted)?;
        drop(allocator);
        Some(values.into_iter().map(|extents| self.block(extents)).collect())
    }

    /// Copies bytes that lie beyond the capacity, in the file of an arena that has been larger, to the
    /// offset `to`. Panics unless the pool is on an arena, and is empty.
    pub fn copy_from_excess(&self, from: Extent, to: u64) {
        let allocator = self.allocator.lock();
        assert_eq!(allocator.used_bytes(), 0, "the pool has blocks");
        // SAFETY: no block exists, and none can be allocated while the lock is held.
        unsafe { self.arena().expect("the pool is on an arena").copy_from_excess(from, to) };
    }

    fn block(self: &Arc<Self>, extents: Extents) -> Block {
        Block(triomphe::Arc::new(BlockInner { pool: self.clone(), extents }))
    }

    pub fn longest_run_bytes(&self) -> u64 {
        self.allocator.lock().longest_run_bytes()
    }

    /// Resolves once space has been freed or become evictable, counted from this call. So call it
    /// before the attempt that may have to wait.
    pub fn change(&self) -> impl Future<Output = ()> {
        let changed = self.changed.notified();
        self.has_waiters.store(true, Ordering::SeqCst);
        changed
    }

    /// Resolves every future from [`Pool::change`].
    #[inline]
    pub fn announce_change(&self) {
        // Every put calls this several times, and a load costs far less than a swap.
        if self.has_waiters.load(Ordering::SeqCst) && self.has_waiters.swap(false, Ordering::SeqCst)
        {
            self.changed.notify_waiters();
        }
    }
}

/// The space of one value, read-only. It is freed with the last clone.
///
/// ```compile_fail,E0599
/// # use tensortier_platform::pages::Pool;
/// let mut block = Pool::on_heap(4096).allocate(1).unwrap().freeze();
/// block.spans_mut();
/// ```
#[derive(Debug, Clone)]
pub struct Block(
    // This `Arc` has no weak count, which keeps the allocation within 48 bytes.
    triomphe::Arc<BlockInner>,
);

#[derive(Debug)]
struct BlockInner {
    pool: Arc<Pool>,
    extents: Extents,
}

impl Block {
    #[inline]
    pub fn extents(&self) -> &[Extent] {
        &self.0.extents
    }

    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        self.gpu_pool().is_some()
    }

    /// The number of the block's pool in the GPU tier, or `None` if it is not there.
    #[inline]
    pub fn gpu_pool(&self) -> Option<u8> {
        if let Backing::Gpu(number, _) = self.whole().0.pool.backing { Some(number) } else { None }
    }

    /// A block of these bytes of this one, in order. It keeps all of this one allocated.
    pub fn part(&self, runs: impl Iterator<Item = Range<u64>>) -> Self {
        let extents = runs.flat_map(|run| self.extents_in(run)).collect();
        let backing = Backing::Part(self.whole().clone());
        Pool::with_backing(0, backing, None).block(extents)
    }

    /// The block that this is a part of, or else this one.
    #[inline]
    pub fn whole(&self) -> &Self {
        if let Backing::Part(whole) = &self.0.pool.backing { whole } else { self }
    }

    /// Where these bytes of the value are. Bytes past its end are left out.
    fn extents_in(&self, bytes: Range<u64>) -> impl Iterator<Item = Extent> {
        let mut end = 0;
        self.extents().iter().filter_map(move |extent| {
            let start = end;
            end += extent.len;
            let (from, to) = (bytes.start.max(start), bytes.end.min(end));
            (from < to).then(|| Extent { offset: extent.offset + from - start, len: to - from })
        })
    }

    /// Some bytes of a block in host memory. Panics on a GPU.
    pub fn spans_in(&self, bytes: Range<u64>) -> impl Iterator<Item = Span<'_>> {
        self.segments_at(self.extents_in(bytes)).map(host_span)
    }

    /// The extents with the offsets that the node sends to a client on its host.
    pub fn shared_extents(&self) -> impl Iterator<Item = Extent> {
        let base = self.gpu_pool().map_or(0, pool_offset);
        self.extents()
            .iter()
            .map(move |&Extent { offset, len }| Extent { offset: base + offset, len })
    }

    /// The value's length in bytes.
    #[inline]
    pub fn size(&self) -> u64 {
        self.extents().iter().map(|extent| extent.len).sum()
    }

    /// The space that the block takes from its pool.
    #[inline]
    pub fn footprint(&self) -> u64 {
        footprint(self.size())
    }

    /// The block's extents, each rounded up to a multiple of `unit`, which must stay within the block.
    fn segments_in_units(&self, unit: u64) -> impl Iterator<Item = Segment<'_>> {
        let rounded = move |it: &Extent| Extent { len: it.len.next_multiple_of(unit), ..*it };
        self.segments_at(self.extents().iter().map(rounded))
    }

    /// The extents must be within the block's pages.
    fn segments_at(
        &self,
        extents: impl Iterator<Item = Extent>,
    ) -> impl Iterator<Item = Segment<'_>> {
        let pool = &self.whole().0.pool;
        assert!(pool.arena().is_none_or(Arena::is_mapped), "a forked child has no arena");
        let memory = pool.memory.as_ref().expect("the pool has no memory");
        // SAFETY: only this block's parts are used. They are written only through a `BlockMut`,
        // which is then borrowed exclusively, and is the only reference to the block.
        let whole = unsafe { memory.segment() };
        extents.map(move |extent| whole.part(extent.offset as usize, extent.len as usize))
    }

    pub fn segments(&self) -> impl Iterator<Item = Segment<'_>> {
        self.segments_in_units(1)
    }

    /// The bytes of a block in host memory. Panics on a GPU.
    pub fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        self.segments().map(host_span)
    }

    /// The whole pages, for direct I/O. Panics if the block shares its page with others.
    pub fn pages(&self) -> impl Iterator<Item = Segment<'_>> {
        let has_own_pages = self.footprint().is_multiple_of(PAGE_BYTES) && self.whole() == self;
        assert!(has_own_pages, "a small block, or a part of one, has no whole page");
        self.segments_in_units(PAGE_BYTES)
    }
}

fn host_span(segment: Segment<'_>) -> Span<'_> {
    segment.host().expect("the CPU cannot reach a GPU's block")
}

impl PartialEq for Block {
    fn eq(&self, other: &Self) -> bool {
        triomphe::Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for BlockInner {
    fn drop(&mut self) {
        if !matches!(self.pool.backing, Backing::Part(_)) {
            self.pool.allocator.lock().free(&self.extents);
            self.pool.announce_change();
        }
    }
}

/// The only reference to a new block, through which it is filled. Dropping it frees the block.
///
/// ```compile_fail,E0505
/// # use tensortier_platform::pages::Pool;
/// let mut block = Pool::on_heap(4096).allocate(1).unwrap();
/// let span = block.spans_mut().next();
/// let readable = block.freeze();
/// drop(span);
/// ```
///
/// If a transfer into the block has been leaked, the block is never freed, and access to it panics.
#[derive(Debug)]
pub struct BlockMut {
    block: ManuallyDrop<Block>,
    device_writes: DeviceWrites,
}

impl BlockMut {
    /// Ends all writing.
    #[inline]
    pub fn freeze(self) -> Block {
        self.device_writes.assert_none_leaked();
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is neither used nor dropped afterwards.
        unsafe { ManuallyDrop::take(&mut this.block) }
    }

    pub fn extents(&self) -> &[Extent] {
        self.block.extents()
    }

    pub fn is_on_gpu(&self) -> bool {
        self.block.is_on_gpu()
    }

    pub fn shared_extents(&self) -> impl Iterator<Item = Extent> {
        self.block.shared_extents()
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.block.size()
    }

    pub fn footprint(&self) -> u64 {
        self.block.footprint()
    }

    /// The block, for reading. It must not be cloned, since a clone could read during a later write.
    fn readable(&self) -> &Block {
        self.device_writes.assert_none_leaked();
        &self.block
    }

    pub fn segments(&self) -> impl Iterator<Item = Segment<'_>> {
        self.readable().segments()
    }

    /// The bytes of a block in host memory. Panics on a GPU.
    pub fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        self.readable().spans()
    }

    pub fn segments_mut(&mut self) -> impl Iterator<Item = SegmentMut<'_>> {
        // SAFETY: no other reference to the block exists, its extents are disjoint, and every use
        // of `self`, its drop included, checks the counter.
        self.readable()
            .segments()
            .map(|it| unsafe { SegmentMut::of_owner(it, &self.device_writes) })
    }

    /// The bytes of a block in host memory. Panics on a GPU.
    pub fn spans_mut(&mut self) -> impl Iterator<Item = SpanMut<'_>> {
        self.segments_mut().map(|it| it.host().expect("the CPU cannot reach a GPU's block"))
    }

    /// The whole pages, for direct I/O. Panics if the block shares its page with others.
    pub fn pages_mut(&mut self) -> impl Iterator<Item = SegmentMut<'_>> {
        // SAFETY: as in `segments_mut`.
        self.readable().pages().map(|it| unsafe { SegmentMut::of_owner(it, &self.device_writes) })
    }
}

impl Drop for BlockMut {
    fn drop(&mut self) {
        if !self.device_writes.has_leaked() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.block) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::copy;
    use crate::{Access, ClaimError, InFlight};

    fn content(block: &Block) -> Vec<u8> {
        block.spans().flat_map(|span| span.with_slice(<[u8]>::to_vec)).collect()
    }

    #[test]
    fn blocks_are_filled_in_parallel_and_freed_with_their_last_clone() {
        let pool = Pool::on_heap(4 * PAGE_BYTES as usize);
        let lens = [100, 300, 5000];
        let mut blocks = lens.map(|len| pool.allocate(len).unwrap());
        std::thread::scope(|scope| {
            for (number, block) in (1..).zip(&mut blocks) {
                scope.spawn(move || {
                    for span in block.spans_mut() {
                        copy(vec![number; span.len()][..].into(), span);
                    }
                });
            }
        });
        let blocks = blocks.map(BlockMut::freeze);
        for ((number, block), len) in (1..).zip(&blocks).zip(lens) {
            assert_eq!(content(block), vec![number; len as usize]);
        }
        let clone = blocks[2].clone();
        drop(blocks);
        assert_eq!(clone.pages().map(|page| page.len() as u64).sum::<u64>(), pool.used_bytes());
        drop(clone);
        assert_eq!(pool.used_bytes(), 0);
    }

    #[test]
    fn a_part_keeps_its_whole_block_allocated() {
        let pool = Pool::on_heap(4096);
        let mut block = pool.allocate(6).unwrap();
        copy(b"abcdef"[..].into(), block.spans_mut().next().unwrap());
        let part = block.freeze().part([1..3, 4..9].into_iter());
        assert_eq!((content(&part), pool.used_bytes()), (b"bcef".to_vec(), 256));
        drop(part);
        assert_eq!(pool.used_bytes(), 0);
    }

    #[test]
    fn a_pool_alone_gives_access_to_its_memory() {
        let claim = Pool::on_heap(4096).memory().unwrap().try_claim(Access::Read);
        assert_eq!(claim.err(), Some(ClaimError::NotShared));
    }

    #[test]
    #[should_panic(expected = "no whole page")]
    fn a_small_block_cannot_reach_its_neighbours() {
        Pool::on_heap(4096).allocate(1).unwrap().pages_mut().for_each(drop);
    }

    #[test]
    #[cfg_attr(miri, ignore = "it leaks on purpose")]
    fn a_block_stays_allocated_after_a_leaked_transfer() {
        let pool = Pool::on_heap(4096);
        let mut block = pool.allocate(4096).unwrap();
        std::mem::forget(InFlight::new(&mut block.segments_mut().collect::<Vec<_>>()));
        drop(block);
        assert!(pool.allocate(1).is_none());
    }

    #[test]
    fn a_block_takes_48_bytes_of_the_heap() {
        // The reference count and malloc's header take a word each.
        assert!(size_of::<BlockInner>() + 2 * size_of::<usize>() <= 48);
    }
}
