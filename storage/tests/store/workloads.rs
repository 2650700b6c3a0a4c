//! Seeded traffic. A request names keys in order, and only its leading hits count.

use fastrand::Rng;

pub type Request = Vec<u64>;
/// Takes a seed's generator and a scale, which is about the keys that are in use at a time.
pub type Workload = fn(&mut Rng, u64) -> Vec<Request>;

/// The keys that a workload names, in units of its scale.
const LENGTH: u64 = 30;

pub const ALL: [(&str, Workload); 12] = [
    ("chat", |rng, scale| sessions(rng, scale, 0.5, false)),
    ("long chats", |rng, scale| sessions(rng, scale, 0.1, false)),
    ("agent loops", |rng, scale| sessions(rng, scale, 0.0, true)),
    ("zipf", |rng, scale| singles(scale, |_| zipf(rng, 20 * scale))),
    ("uniform", |rng, scale| singles(scale, |_| rng.u64(..2 * scale))),
    ("loop", |_, scale| singles(scale, |at| at % scale)),
    ("scans", scans),
    ("shifting", |rng, scale| singles(scale, |at| at / (5 * scale) * scale + rng.u64(..scale))),
    ("drifting", |rng, scale| singles(scale, |at| at / 4 + zipf(rng, scale))),
    ("recency", recency),
    ("handoff", handoff),
    ("phases", phases),
];

fn singles(scale: u64, key: impl FnMut(u64) -> u64) -> Vec<Request> {
    (0..LENGTH * scale).map(key).map(|key| vec![key]).collect()
}

fn zipf(rng: &mut Rng, keys: u64) -> u64 {
    (keys as f64).powf(rng.f64()) as u64
}

/// Conversations that grow with each turn, after one of a few prompts. Agents take turns in order,
/// and each takes eight.
fn sessions(rng: &mut Rng, scale: u64, leaving: f64, agents: bool) -> Vec<Request> {
    let mut open = vec![(Request::new(), 0); (scale as usize / 20).max(2)];
    let mut requests = Vec::new();
    let mut named = 0;
    let mut fresh = 1000..;
    while named < LENGTH * scale {
        let at = if agents { requests.len() % open.len() } else { rng.usize(..open.len()) };
        let (blocks, turns) = &mut open[at];
        if blocks.is_empty() || rng.f64() < leaving || (agents && *turns >= 8) {
            let prompt = 4 * zipf(rng, 8);
            *turns = if blocks.is_empty() { rng.u32(..8) } else { 0 };
            *blocks = (prompt..prompt + 3).chain(fresh.by_ref().take(rng.usize(..16))).collect();
        }
        blocks.extend(fresh.by_ref().take(rng.usize(1..4)));
        *turns += 1;
        named += blocks.len() as u64;
        requests.push(blocks.clone());
    }
    requests
}

/// A working set, and now and then twice as many keys that never come again.
fn scans(rng: &mut Rng, scale: u64) -> Vec<Request> {
    singles(scale, |at| if at / scale % 6 >= 4 { scale + at } else { rng.u64(..scale) })
}

/// The chance of a use depends on the time since the last, and on nothing else.
fn recency(rng: &mut Rng, scale: u64) -> Vec<Request> {
    let mut stack = Vec::new();
    let mut fresh = 0..;
    singles(scale, |_| {
        let depth = (-(1.0 - rng.f64()).ln() * scale as f64 / 2.0) as usize;
        let known = depth < stack.len() && rng.u8(..10) < 7;
        let key = if known { stack.remove(stack.len() - 1 - depth) } else { fresh.next().unwrap() };
        stack.push(key);
        key
    })
}

/// Each key is read once, soon after it is written: a use means that there will be no more.
fn handoff(_: &mut Rng, scale: u64) -> Vec<Request> {
    singles(scale, |at| scale + at / 2 - at % 2 * (scale / 3))
}

/// What is learned in one phase is wrong in the next.
fn phases(rng: &mut Rng, scale: u64) -> Vec<Request> {
    singles(scale, |at| match at / (5 * scale) % 2 {
        0 if rng.bool() => rng.u64(..scale / 2) << 32,
        0 => at << 1 | 1,
        _ => (scale + at / 2 - at % 2 * (scale / 4)) << 1,
    })
}
