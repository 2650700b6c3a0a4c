//! Which CPUs, memory, GPUs and network cards of this host are near each other, as sysfs says.
//!
//! All of it only serves speed. What the system does not report counts as neither near nor far.

use rustix::thread::CpuSet;
use std::cmp::Reverse;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use tensortier_common::gpu::PciAddress;

/// A smaller arena is not divided among NUMA nodes.
const MIN_ZONE_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NumaNode {
    pub id: u16,
    /// Those that this process may run on.
    pub cpus: Vec<usize>,
    pub memory_bytes: u64,
}

/// The part of an arena that lies on one NUMA node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Zone {
    pub numa_node: u16,
    pub bytes: Range<usize>,
}

/// Where some memory or a device is.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Place {
    pub numa_node: Option<u16>,
    /// A device's directory, whose path names each PCIe bridge above it. It is empty for the host's memory.
    path: PathBuf,
}

impl Place {
    pub fn on(numa_node: Option<u16>) -> Self {
        Self { numa_node, path: PathBuf::new() }
    }

    /// Whether bytes between the two cross from one CPU socket, or part of one, to another.
    pub fn is_far_from(&self, other: &Self) -> bool {
        self.numa_node.zip(other.numa_node).is_some_and(|(own, other)| own != other)
    }

    /// It only orders the distances from one place.
    fn distance(&self, other: &Self) -> impl Ord + use<> {
        let shared = self.path.iter().zip(&other.path).take_while(|(own, other)| own == other);
        let is_on_same_node = self.numa_node.is_some() && self.numa_node == other.numa_node;
        (self.is_far_from(other), !is_on_same_node, Reverse(shared.count()))
    }

    /// The keys of those candidates than which none is nearer.
    pub fn nearest<'p, K>(
        &self,
        candidates: impl Iterator<Item = (K, &'p Self)> + Clone,
    ) -> impl Iterator<Item = K> {
        let least = candidates.clone().map(|(_, place)| self.distance(place)).min();
        let is_nearest = move |place: &Self| least.as_ref() == Some(&self.distance(place));
        candidates.filter(move |(_, place)| is_nearest(place)).map(|(key, _)| key)
    }
}

#[derive(Debug)]
pub struct Topology {
    sysfs: PathBuf,
    /// Those with memory and with a CPU that this process may run on. That leaves out the memory of GPUs
    /// and of expansion cards, which some hosts list as nodes.
    pub numa_nodes: Vec<NumaNode>,
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// Reads a list such as `0-3,8`.
fn numbers(list: &str) -> impl Iterator<Item = usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten()
}

impl Topology {
    pub fn host() -> &'static Self {
        static HOST: LazyLock<Topology> = LazyLock::new(|| {
            // The calling thread may be bound more narrowly than its process.
            let allowed = rustix::thread::sched_getaffinity(Some(rustix::process::getpid())).ok();
            let may_run_on =
                |cpu| allowed.is_some_and(|set| cpu < CpuSet::MAX_CPU && set.is_set(cpu));
            Topology::read("/sys".as_ref(), may_run_on)
        });
        &HOST
    }

    /// Reads the topology from a directory that is laid out as `/sys` is.
    pub fn read(sysfs: &Path, may_run_on: impl Fn(usize) -> bool) -> Self {
        let nodes = sysfs.join("devices/system/node");
        let node = |id: usize| {
            let directory = nodes.join(format!("node{id}"));
            let cpus: Vec<_> =
                numbers(&read(directory.join("cpulist"))?).filter(|&it| may_run_on(it)).collect();
            let memory = read(directory.join("meminfo"))?;
            let kib: u64 =
                memory.split_once("MemTotal:")?.1.split_whitespace().next()?.parse().ok()?;
            let id = id.try_into().ok().filter(|_| !cpus.is_empty() && kib > 0)?;
            Some(NumaNode { id, cpus, memory_bytes: kib << 10 })
        };
        let online = read(nodes.join("online")).unwrap_or_default();
        Self { sysfs: sysfs.into(), numa_nodes: numbers(&online).filter_map(node).collect() }
    }

    /// Divides an arena among the NUMA nodes, in proportion to their memory and at multiples of `unit`. It
    /// returns no zone if there is nothing to divide.
    pub fn zones(&self, len: usize, unit: usize) -> Vec<Zone> {
        if self.numa_nodes.len() < 2 || len / self.numa_nodes.len() < MIN_ZONE_BYTES.max(unit) {
            return Vec::new();
        }
        // A node's size differs a little from boot to boot, and between nodes that are alike.
        let weight = |node: &NumaNode| node.memory_bytes.div_ceil(1 << 30) as u128;
        let total: u128 = self.numa_nodes.iter().map(weight).sum();
        let (mut start, mut passed) = (0, 0);
        let zone = |node| {
            passed += weight(node);
            let end = ((len as u128 * passed / total) as usize).next_multiple_of(unit).min(len);
            Zone { numa_node: node.id, bytes: std::mem::replace(&mut start, end)..end }
        };
        self.numa_nodes.iter().map(zone).collect()
    }

    fn place_of(&self, device: PathBuf) -> Option<Place> {
        let path = device.canonicalize().ok()?;
        // A virtio device lies below the PCI device that has the attribute, which is -1 for none.
        let numa_node = path.ancestors().find_map(|it| read(it.join("numa_node")));
        Some(Place { numa_node: numa_node.and_then(|text| text.parse().ok()), path })
    }

    pub fn pci_device(&self, address: PciAddress) -> Place {
        self.place_of(self.sysfs.join(format!("bus/pci/devices/{address}"))).unwrap_or_default()
    }

    /// The card of an RDMA device. One in software is where its network interface is.
    pub fn rdma_device(&self, name: &str) -> Place {
        let device = self.sysfs.join("class/infiniband").join(name);
        let interface = || Some(self.sysfs.join("class/net").join(read(device.join("parent"))?));
        let card = self.place_of(device.join("device"));
        card.or_else(|| self.place_of(interface()?.join("device"))).unwrap_or_default()
    }

    /// NVIDIA's GPUs. This needs no driver.
    pub fn gpus(&self) -> Vec<Place> {
        let is_gpu = |device: &PathBuf| {
            read(device.join("vendor")).is_some_and(|vendor| vendor == "0x10de")
                && read(device.join("class")).is_some_and(|class| class.starts_with("0x03"))
        };
        let devices = fs::read_dir(self.sysfs.join("bus/pci/devices")).into_iter().flatten();
        let gpus = devices.flatten().map(|entry| entry.path()).filter(is_gpu);
        gpus.filter_map(|device| self.place_of(device)).collect()
    }
}

/// Whether the host has several NUMA nodes, whichever of them this process may run on.
pub fn has_numa() -> bool {
    static HAS_NUMA: LazyLock<bool> = LazyLock::new(|| {
        // Miri has no files.
        !cfg!(miri)
            && read("/sys/devices/system/node/online").is_some_and(|it| numbers(&it).count() > 1)
    });
    *HAS_NUMA
}

/// The NUMA node that this thread runs on at the moment, if the host has several.
pub fn current_numa_node() -> Option<u16> {
    let cpu = has_numa().then(rustix::thread::sched_getcpu)?;
    Topology::host().numa_nodes.iter().find(|node| node.cpus.contains(&cpu)).map(|node| node.id)
}

/// The NUMA node of this process's memory at the address, if the host has several. A container may forbid
/// asking, and it then takes the thread's node, on which the thread's own memory usually is.
pub fn numa_node_at(address: u64) -> Option<u16> {
    const MPOL_F_NODE_OF_ADDRESS: libc::c_ulong = 3;
    let mut node: libc::c_int = -1;
    let no_mask = std::ptr::null_mut::<libc::c_ulong>();
    // SAFETY: the kernel writes one int, and checks the address.
    let ask = || unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            no_mask,
            0,
            address,
            MPOL_F_NODE_OF_ADDRESS,
        )
    };
    has_numa().then(ask)?;
    node.try_into().ok().or_else(current_numa_node)
}

/// Has this thread run on these CPUs, so that the memory which it first touches is on their node. Unlike a
/// memory policy, that is allowed in a container.
pub(crate) fn run_on(cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    let _ = rustix::thread::sched_setaffinity(None, &set);
}

/// A description of a host with two sockets, each with two PCIe switches. Each switch has a GPU and a card,
/// `mlx5_0` to `mlx5_3`, and `mlx5_4` hangs on the first socket itself. For tests.
#[doc(hidden)]
pub fn describe_gpu_host(sysfs: &Path) -> std::io::Result<()> {
    let write = |path: PathBuf, text: &str| {
        fs::create_dir_all(path.parent().expect("it is in a directory"))?;
        fs::write(path, format!("{text}\n"))
    };
    let link = |path: PathBuf, target: &Path| {
        fs::create_dir_all(path.parent().expect("it is in a directory"))?;
        std::os::unix::fs::symlink(target, path)
    };
    let nodes = sysfs.join("devices/system/node");
    write(nodes.join("online"), "0-2")?;
    for (id, cpus, gib) in [(0, "0-3,8-11", 256), (1, "4-7,12-15", 768), (2, "", 96)] {
        write(nodes.join(format!("node{id}/cpulist")), cpus)?;
        write(
            nodes.join(format!("node{id}/meminfo")),
            &format!("Node {id} MemTotal: {} kB", gib << 20),
        )?;
    }
    for number in 0..5 {
        let node = number / 2 % 2;
        let switch = sysfs.join(format!("devices/pci0000:{node}0/0000:{node}0:0{number}.0"));
        let card = switch.join(format!("0000:a{number}:00.0"));
        write(card.join("numa_node"), &node.to_string())?;
        link(sysfs.join(format!("class/infiniband/mlx5_{number}/device")), &card)?;
        if number < 4 {
            let gpu = switch.join(format!("0000:b{number}:00.0"));
            write(gpu.join("numa_node"), &node.to_string())?;
            write(gpu.join("vendor"), "0x10de")?;
            write(gpu.join("class"), "0x030200")?;
            link(sysfs.join(format!("bus/pci/devices/0000:b{number}:00.0")), &gpu)?;
        }
    }
    Ok(())
}

#[cfg(all(test, not(miri)))]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    fn gpu_host(may_run_on: impl Fn(usize) -> bool) -> (Topology, tempfile::TempDir) {
        let sysfs = tempfile::tempdir().unwrap();
        describe_gpu_host(sysfs.path()).unwrap();
        (Topology::read(sysfs.path(), may_run_on), sysfs)
    }

    #[test]
    fn an_arena_is_divided_among_the_nodes_that_the_process_can_run_on() {
        let (host, _sysfs) = gpu_host(|_| true);
        assert_eq!(host.numa_nodes[1].cpus, [4, 5, 6, 7, 12, 13, 14, 15]);
        let zones = [(0, 0..100 * GIB), (1, 100 * GIB..400 * GIB)];
        let zones = zones.map(|(numa_node, bytes)| Zone { numa_node, bytes });
        assert_eq!(host.zones(400 * GIB, 2 << 20), zones);
        assert_eq!(host.zones(32 << 20, 2 << 20), []);
        assert_eq!(gpu_host(|cpu| cpu < 4).0.zones(400 * GIB, 2 << 20), []);
        assert_eq!(Topology::read("/nowhere".as_ref(), |_| true).zones(400 * GIB, 2 << 20), []);
    }

    #[test]
    fn the_nearest_cards_share_a_switch_or_else_a_numa_node() {
        let (host, _sysfs) = gpu_host(|_| true);
        let cards: Vec<_> = (0..6).map(|it| host.rdma_device(&format!("mlx5_{it}"))).collect();
        let nearest = |place: &Place, among: &[usize]| -> Vec<_> {
            place.nearest(among.iter().map(|&at| (at, &cards[at]))).collect()
        };
        let all = [0, 1, 2, 3, 4, 5];
        let gpu = host.pci_device(PciAddress { domain: 0, bus: 0xb3, device: 0 });
        assert_eq!(nearest(&gpu, &all), [3]);
        assert_eq!(nearest(&gpu, &[0, 1, 2, 4]), [2]);
        assert_eq!(nearest(&gpu, &[0, 5]), [5], "an unknown place comes before a far one");
        assert!(gpu.is_far_from(&cards[0]) && !gpu.is_far_from(&cards[2]));
        assert_eq!(nearest(&Place::on(Some(0)), &all), [0, 1, 4]);
        assert_eq!(nearest(&Place::default(), &all), all);
        assert_eq!(host.gpus().len(), 4);
    }
}
