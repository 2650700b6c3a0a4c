//! How much memory this process can still allocate, and hints to the kernel about large buffers.

use crate::{Access, Memory, Piece, SpanMut};
use rustix::process::{Resource, getrlimit};
use std::fs;
use std::path::Path;

/// The bytes that can be allocated without swapping or being killed, by the limits of the host and of
/// the process's control groups. Returns `None` if the system does not report them.
pub fn available_bytes() -> Option<u64> {
    available_under(Path::new("/"))
}

/// What the heap can still grow by: [`available_bytes`], or less under `ulimit -d` or `ulimit -v`.
pub fn heap_room_bytes() -> Option<u64> {
    let limits = [(Resource::Data, "VmData:"), (Resource::As, "VmSize:")];
    let rooms = limits.into_iter().filter_map(|(resource, usage)| {
        let limit = getrlimit(resource).current?;
        let used_kib = field(Path::new("/proc/self/status"), usage).unwrap_or(0);
        Some(limit.saturating_sub(used_kib * 1024))
    });
    rooms.chain(available_bytes()).min()
}

/// [`available_bytes`], with `/proc` and `/sys` read beneath `root`. It knows cgroup v1 and v2.
fn available_under(root: &Path) -> Option<u64> {
    let host = field(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024);
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, names) = match controllers {
            "" => ("sys/fs/cgroup", ["memory.max", "memory.current", ""]),
            "memory" => (
                "sys/fs/cgroup/memory",
                ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"],
            ),
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| group_room(&root.join(mount).join(group), names)).min()
    });
    rooms.chain(host).min()
}

/// The bytes that one control group has left, or `None` if it has no limit.
fn group_room(group: &Path, [limit, usage, stat_prefix]: [&str; 3]) -> Option<u64> {
    let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
    let stat = |name| field(&group.join("memory.stat"), &format!("{stat_prefix}{name} "));
    // The kernel drops cached files before it kills anything.
    let cached: u64 = ["inactive_file", "active_file"].into_iter().filter_map(stat).sum();
    Some(number(limit)?.saturating_sub(number(usage)?.saturating_sub(cached)))
}

/// The number that follows `label` at the start of a line of the file.
fn field(file: &Path, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

/// Asks for huge pages under a fresh buffer, which makes its first fill several times faster.
pub fn prefer_huge_pages(span: SpanMut<'_>) {
    if span.len() >= 4 << 20 {
        advise(span.address(), span.len(), rustix::mm::Advice::LinuxHugepage);
    }
}

/// Allocates the pages of writable host memory now, so that no transfer pays for their faults.
pub fn fault_in(memory: &Memory) {
    if memory.is_writable() && memory.device().is_none() {
        advise(memory.address(), memory.size() as usize, rustix::mm::Advice::LinuxPopulateWrite);
    }
}

/// What this process may do with all of a range of addresses. `None` if it cannot even read them.
pub fn access_to(address: u64, len: u64) -> std::io::Result<Option<Access>> {
    let maps = fs::read("/proc/self/maps")?;
    Ok(access_in(&String::from_utf8_lossy(&maps), address, len))
}

fn access_in(maps: &str, mut address: u64, len: u64) -> Option<Access> {
    let end = address.checked_add(len)?;
    let mut access = Access::Write;
    for line in maps.lines() {
        let (range, rights) = line.split_once(' ')?;
        let (first, last) = range.split_once('-')?;
        let mapped = u64::from_str_radix(first, 16).ok()?..u64::from_str_radix(last, 16).ok()?;
        if address < end && mapped.contains(&address) && rights.starts_with('r') {
            access = if rights.starts_with("rw") { access } else { Access::Read };
            address = mapped.end;
        }
    }
    (address >= end).then_some(access)
}

/// Gives the kernel a hint. Both hints only affect speed, so a kernel that lacks them is no error.
fn advise(address: u64, len: usize, advice: rustix::mm::Advice) {
    let skip = address as usize % rustix::param::page_size();
    let start = std::ptr::with_exposed_provenance_mut(address as usize - skip);
    // SAFETY: neither hint changes a byte, whatever the range.
    let _ = unsafe { rustix::mm::madvise(start, skip + len, advice) };
}

/// Allocates zeroed bytes, or returns `None` if the allocator refuses. A large allocation takes no
/// memory until it is written.
pub fn zeroed(len: usize) -> Option<Vec<u8>> {
    if len == 0 {
        return Some(Vec::new());
    }
    let layout = std::alloc::Layout::array::<u8>(len).ok()?;
    // SAFETY: the layout is not empty, and is the one that a `Vec<u8>` of this capacity frees.
    let mut bytes = unsafe {
        let start = std::ptr::NonNull::new(std::alloc::alloc_zeroed(layout))?;
        Vec::from_raw_parts(start.as_ptr(), len, len)
    };
    prefer_huge_pages(bytes.as_mut_slice().into());
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "it uses files, and no unsafe code")]
    fn the_lowest_limit_of_the_host_and_the_control_groups_applies() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            available_under(root.path())
        };
        assert_eq!(write("proc/self/cgroup", "4:memory:/job\n0::/pod/app\n"), None);
        assert_eq!(write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:  10 kB\n"), Some(10_240));
        write("sys/fs/cgroup/pod/app/memory.max", "max\n");
        write("sys/fs/cgroup/pod/memory.max", "8000\n");
        assert_eq!(write("sys/fs/cgroup/pod/memory.current", "3000\n"), Some(5000));
        assert_eq!(write("sys/fs/cgroup/pod/memory.stat", "inactive_file 500\n"), Some(5500));
        write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "2000\n");
        assert_eq!(write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "100\n"), Some(1900));
    }

    #[test]
    #[cfg_attr(miri, ignore = "Miri stops when an allocation fails")]
    fn an_impossible_allocation_is_refused() {
        assert_eq!(zeroed(5), Some(vec![0; 5]));
        assert!(std::hint::black_box(zeroed(1 << 60)).is_none());
    }
}
