//! What this host offers a node. Each check makes the call that the node would make.

use crate::config::Config;
use crate::descriptors::Budget;
use anyhow::Result;
use rustix::fs::OFlags;
use serde::Serialize;
use std::fmt::{self, Display};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use tensortier_common::ByteSize;
use tensortier_platform::{Arena, cuda, disk, huge_page_bytes, memory, rdma};

/// What QUIC asks for.
const UDP_BUFFER: ByteSize = ByteSize(8 << 20);

#[derive(clap::Args)]
pub struct Args {
    /// A directory on the disk for the file tier [default: the temporary directory]
    #[arg(long, value_name = "DIR")]
    path: Option<PathBuf>,
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    found: String,
    remedy: Option<&'static str>,
}

#[derive(Serialize)]
struct Report {
    checks: Vec<Check>,
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { name, ok, found, remedy } in &self.checks {
            writeln!(f, "{name:<14} {:<4} {found}", if *ok { "ok" } else { "no" })?;
            remedy.iter().try_for_each(|remedy| writeln!(f, "{:<19} {remedy}", ""))?;
        }
        Ok(())
    }
}

/// What was found, either way.
type Finding = Result<String, String>;

fn finding(ok: bool, found: String) -> Finding {
    if ok { Ok(found) } else { Err(found) }
}

fn text(error: impl Display) -> String {
    error.to_string()
}

fn verbs() -> Finding {
    let ports: Vec<_> = rdma::ports().map_err(text)?.iter().map(text).collect();
    if ports.is_empty() { Err("no device has an active port".into()) } else { Ok(ports.join(", ")) }
}

fn gpu() -> Finding {
    let free = cuda::Device::open(0).and_then(cuda::Device::free_bytes).map_err(text)?;
    Ok(format!("device 0 has {} free", ByteSize(free)))
}

fn with_direct_file(
    dir: &Path,
    probe: impl FnOnce(std::fs::File) -> Result<(), String>,
) -> Finding {
    let name = tempfile::NamedTempFile::new_in(dir).map_err(text)?;
    let mut options = std::fs::File::options();
    let file =
        options.read(true).write(true).custom_flags(OFlags::DIRECT.bits() as i32).open(&name);
    probe(file.map_err(|error| format!("in {dir:?}: {error}"))?).map(|()| format!("in {dir:?}"))
}

fn huge_pages() -> Finding {
    let size = ByteSize(huge_page_bytes() as u64);
    match Arena::new(huge_page_bytes()).map_err(text)?.has_huge_pages() {
        true => Ok(format!("the arena gets them, of {size} each")),
        false => Err(format!("the arena does not get them, of {size} each")),
    }
}

fn free_memory() -> Finding {
    let available = ByteSize(memory::available_bytes().ok_or("the system does not say")?);
    finding(available >= Config::default().dram_capacity, format!("{available} available"))
}

fn locked_memory() -> Finding {
    let Some(limit) = rdma::lock_limit().map(ByteSize) else { return Ok("unlimited".into()) };
    finding(limit >= Config::default().dram_capacity, format!("up to {limit}"))
}

fn open_files() -> Finding {
    let wanted = Config::default().max_connections;
    let streams = Budget::claim(wanted).streams;
    finding(streams == wanted, format!("enough for {streams} connections"))
}

fn udp_buffers() -> Finding {
    let read = |name| {
        let limit = std::fs::read_to_string(format!("/proc/sys/net/core/{name}")).map_err(text)?;
        limit.trim().parse().map(ByteSize).map_err(text)
    };
    let limit = read("rmem_max")?.min(read("wmem_max")?);
    finding(limit >= UDP_BUFFER, format!("up to {limit}"))
}

pub fn run(args: Args) -> Result<()> {
    let dir = args.path.unwrap_or_else(std::env::temp_dir);
    let register = |file| cuda::file::DirectFile::register(file, None).map(drop).map_err(text);
    let gpu = gpu();
    let gpu_remedy = match gpu.as_ref().is_err_and(|why| why == cuda::STUB_FOUND) {
        true => "There is no GPU tier. Take the stubs directory off LD_LIBRARY_PATH.",
        false => {
            "There is no GPU tier. Install NVIDIA's driver, and start a container with --gpus."
        }
    };
    let findings = [
        (
            "RDMA",
            verbs(),
            "TCP is used. Install ibverbs-providers, and give a container /dev/infiniband.",
        ),
        ("CUDA", gpu, gpu_remedy),
        (
            "GDS",
            with_direct_file(&dir, register),
            "Files reach a GPU through DRAM. Install libcufile and nvidia-fs.",
        ),
        (
            "io_uring",
            disk::probe_io_uring().map(|()| "available".into()).map_err(text),
            "Files use threads. Allow it in the seccomp profile, and set kernel.io_uring_disabled to 0.",
        ),
        (
            "direct I/O",
            with_direct_file(&dir, |_| Ok(())),
            "Files go through the page cache. Give --path a directory on ext4 or XFS.",
        ),
        (
            "huge pages",
            huge_pages(),
            "Copies are slower. Use Linux 6.1 or later, with transparent_hugepage/shmem_enabled not deny.",
        ),
        ("memory", free_memory(), "Lower dram.capacity, or raise the container's limit."),
        (
            "locked memory",
            locked_memory(),
            "RDMA locks all of dram.capacity. Use ulimit -l unlimited, or Docker's --ulimit memlock=-1. \
             On Kubernetes, set LimitMEMLOCK=infinity for containerd.",
        ),
        ("open files", open_files(), "Raise the hard limit with ulimit -n or LimitNOFILE."),
        (
            "UDP buffers",
            udp_buffers(),
            "QUIC is slower. Set net.core.rmem_max and net.core.wmem_max to 8388608.",
        ),
    ];
    let check = |(name, finding, remedy): (_, Finding, _)| {
        let ok = finding.is_ok();
        let (Ok(found) | Err(found)) = finding;
        Check { name, ok, found, remedy: (!ok).then_some(remedy) }
    };
    super::print_report(&Report { checks: findings.map(check).into() }, args.json)
}
