//! The transfer agent, on each of its transports.

use std::time::Duration;
use tensortier_client::agent::Direction::{Read, Write};
use tensortier_client::agent::{Agent, Direction, Error, Handle, Options, Peer, Range, Transfer};
use tensortier_client::{Access, Memory, Transport};
use tensortier_integration_tests::*;

transport_tests!(
    scattered_ranges_move_both_ways,
    many_transfers_of_several_agents_share_one_target,
    notifications_arrive_once_in_order_and_after_their_bytes,
    bad_requests_change_no_memory,
    no_transfer_changes_memory_that_is_claimed,
    a_token_is_required_besides_the_connection_info,
    deregistering_waits_for_a_transfer_that_has_begun,
    a_frozen_peer_times_out_and_a_dead_one_fails,
);

guest_tests!(late_packets_of_a_cancelled_read_never_land);

async fn agent(name: &str, transport: Transport) -> Agent {
    agent_with(name, transport, None).await
}

async fn agent_with(name: &str, transport: Transport, token: Option<&str>) -> Agent {
    let mut options = Options::default();
    options.token = token.map(Into::into);
    options.transport = transport;
    options.timeout = MINUTE;
    if transport == Transport::Rdma {
        options.rdma_devices = vec![if name == "target" { "rxe0" } else { "rxe1" }.into()];
    }
    Agent::new(name, options).await.unwrap()
}

async fn a_token_is_required_besides_the_connection_info(transport: Transport) {
    let target = agent_with("target", transport, Some("s3cret")).await;
    let load = async |token| {
        agent_with("source", transport, token).await.load(&target.connection_info()).await
    };
    for wrong in [None, Some("s3cre")] {
        assert!(matches!(load(wrong).await, Err(Error::Refused(why)) if why.contains("token")));
    }
    assert_eq!(load(Some("s3cret")).await.unwrap(), "target");
}

/// Two agents, named `source` and `target`. The source has loaded the target's connection info.
async fn pair(transport: Transport) -> (Agent, Agent) {
    let source = agent("source", transport).await;
    let target = agent("target", transport).await;
    assert_eq!(source.load(&target.connection_info()).await.unwrap(), "target");
    assert_eq!(source.transport_to("target"), Ok(transport));
    (source, target)
}

fn register(agent: &Agent, bytes: Vec<u8>) -> (Memory, Range) {
    let memory = Memory::new(bytes);
    (memory.clone(), agent.register(memory).unwrap())
}

fn bytes(memory: &Memory) -> Vec<u8> {
    memory.try_claim(Access::Read).unwrap().bytes().unwrap().to_vec()
}

fn with_target<'a>(direction: Direction, local: &'a [Range], remote: &'a [Range]) -> Transfer<'a> {
    Transfer::new(direction, Peer::Agent("target"), local, remote)
}

/// Waits until a submitted transfer has ended.
async fn outcome(handle: Result<Handle, Error>) -> Result<(), Error> {
    handle?.wait(MINUTE).await.expect("it has not ended")
}

async fn scattered_ranges_move_both_ways(transport: Transport) {
    let (source, target) = pair(transport).await;
    let lens = [vec![0, 1, 100, 3 * MIB + 1], vec![300; 5000]].concat();
    let total: usize = lens.iter().sum();
    let (sent, from) = register(&source, content("k", 1, total));
    let (back, to) = register(&source, vec![0; total]);
    let (target_memory, there) = register(&target, vec![0; total]);
    let mut lists = [vec![], vec![], vec![]];
    let mut expected = vec![0; total];
    let mut at = 0;
    let original = bytes(&sent);
    for &len in &lens {
        let mirrored = total - at - len;
        expected[mirrored..][..len].copy_from_slice(&original[at..][..len]);
        for (list, (whole, at)) in lists.iter_mut().zip([(from, at), (there, mirrored), (to, at)]) {
            list.push(whole.part(at as u64, len as u64));
        }
        at += len;
    }
    let before = (transport == Transport::Rdma).then(|| [0, 1].map(packets_sent));
    assert_eq!(source.is_registered("target", &lists[1]).await, Ok(true));
    outcome(source.submit(with_target(Write, &lists[0], &lists[1]))).await.unwrap();
    assert!(bytes(&target_memory) == expected);
    outcome(source.submit(with_target(Read, &lists[2], &lists[1]))).await.unwrap();
    assert_eq!(version_in("k", &bytes(&back)), 1);
    outcome(source.submit(with_target(Read, &[], &[]))).await.unwrap();
    if let Some(before) = before {
        assert!(
            packets_sent(0) - before[0] > total / 4096
                && packets_sent(1) - before[1] > total / 4096
        );
        assert_eq!((source.stats().bytes, source.stats().staged_bytes), (2 * total as u64, 0));
    }
}

async fn many_transfers_of_several_agents_share_one_target(transport: Transport) {
    const LEN: u64 = 64 << 10;
    let (first, target) = pair(transport).await;
    let second = agent("second", transport).await;
    second.load(&target.connection_info()).await.unwrap();
    let (memory, from) = register(&first, content("k", 1, 40 * LEN as usize));
    assert_eq!(second.register(memory), Ok(from));
    let (target_memory, there) = register(&target, vec![0; from.len as usize]);
    let submit = |(at, agent): (u64, &Agent)| {
        agent.submit(with_target(Write, &[from.part(at * LEN, LEN)], &[there.part(at * LEN, LEN)]))
    };
    let handles: Vec<_> = (0..40).zip([&first, &second].into_iter().cycle()).map(submit).collect();
    for handle in handles {
        outcome(handle).await.unwrap();
    }
    assert_eq!(version_in("k", &bytes(&target_memory)), 1);
    first.close().await;
    outcome(submit((0, &second))).await.unwrap();
}

async fn notifications_arrive_once_in_order_and_after_their_bytes(transport: Transport) {
    let (source, target) = pair(transport).await;
    target.load(&source.connection_info()).await.unwrap();
    let (_, from) = register(&source, content("k", 1, 4 * MIB));
    let (target_memory, there) = register(&target, vec![0; 4 * MIB]);
    let nowhere = [there.part(1, there.len)];
    let from = [from];
    let there = [there];
    let written = source.submit(with_target(Write, &from, &there).notifying(b"\0\xff written"));
    let failed = source.submit(with_target(Write, &from, &nowhere).notifying(b"never"));
    let mut expected = vec![b"\0\xff written".to_vec(), Vec::new(), vec![7; 64 * KIB]];
    expected.extend((0..50u8).map(|number| vec![number]));
    let mut sent: Vec<_> =
        expected[1..].iter().map(|message| source.notify("target", message).unwrap()).collect();
    let mut arrived = target.notifications(MINUTE).await.remove("source").unwrap();
    assert_eq!(version_in("k", &bytes(&target_memory)), 1);
    sent.pop().unwrap().await.unwrap();
    arrived.extend(target.notifications(Duration::ZERO).await.into_values().flatten());
    assert!(
        arrived == expected && outcome(written).await.is_ok() && outcome(failed).await.is_err()
    );

    target.notify("source", b"thanks").unwrap().await.unwrap();
    assert_eq!(
        source.notifications(MINUTE).await,
        [("target".into(), vec![b"thanks".to_vec()])].into()
    );
    assert!(target.notifications(Duration::ZERO).await.is_empty());
    assert!(source.notify("target", &[0; 64 * KIB + 1]).is_err());
}

async fn bad_requests_change_no_memory(transport: Transport) {
    const HALF: u64 = 64 << 10;
    let (source, target) = pair(transport).await;
    let (ours, local) = register(&source, vec![1; 128 * KIB]);
    let (theirs, remote) = register(&target, vec![2; 128 * KIB]);
    let halves = |whole: Range, shift| vec![whole.part(0, HALF), whole.part(HALF + shift, HALF)];
    let wrapping = vec![remote.part(0, HALF), Range { address: u64::MAX, len: HALF }];
    let cases = [
        (halves(local, 1), halves(remote, 0), "locally, the range of 65536 bytes"),
        (halves(local, 0), halves(remote, 1), "at index 1, is outside registered memory"),
        (halves(local, 0), wrapping, "at agent \"target\""),
        (halves(local, 0), vec![remote], "2 local ranges but 1 remote"),
        (vec![local], vec![remote.part(0, 1)], "131072 bytes but the remote one 1"),
    ];
    let refused = async |local: &[Range], remote: &[Range], cause: &str| {
        for direction in [Read, Write] {
            let error = outcome(source.submit(with_target(direction, local, remote))).await;
            assert!(matches!(&error, Err(Error::Invalid(why)) if why.contains(cause)), "{error:?}");
        }
    };
    for (local, remote, cause) in &cases {
        refused(local, remote, cause).await;
    }
    assert_eq!(source.is_registered("target", &halves(remote, 1)).await, Ok(false));
    target.register(theirs.clone()).unwrap();
    for is_registered in [true, false] {
        target.deregister(remote).unwrap().await;
        assert_eq!(source.is_registered("target", &[remote]).await, Ok(is_registered));
    }
    refused(&[local], &[remote], "outside registered memory").await;
    target.register(theirs.clone()).unwrap();
    source.invalidate("target").unwrap();
    refused(&[local], &[remote], "not loaded, or has been invalidated").await;
    assert!(bytes(&ours) == [1; 128 * KIB] && bytes(&theirs) == [2; 128 * KIB]);
    source.load(&target.connection_info()).await.unwrap();
    outcome(source.submit(with_target(Write, &[local], &[remote]))).await.unwrap();
    assert!(bytes(&theirs) == [1; 128 * KIB]);
}

async fn no_transfer_changes_memory_that_is_claimed(transport: Transport) {
    let (source, target) = pair(transport).await;
    for direction in [Read, Write] {
        let (ours, local) = register(&source, vec![1; 128 * KIB]);
        let (theirs, remote) = register(&target, vec![2; 128 * KIB]);
        let twice = source.submit(with_target(direction, &[local; 2], &[remote; 2]));
        let error = outcome(twice).await;
        assert!(matches!(&error, Err(Error::Invalid(why)) if why.contains("overlap")), "{error:?}");

        let written = if direction == Read { &ours } else { &theirs };
        let before = bytes(written);
        let claim = written.try_claim(Access::Read).unwrap();
        let handle = source.submit(with_target(direction, &[local], &[remote])).unwrap();
        assert_eq!(handle.wait(Duration::from_millis(100)).await, None);
        assert!(claim.bytes().unwrap() == before);
        drop(claim);
        outcome(Ok(handle)).await.unwrap();
        assert!(bytes(&ours) == bytes(&theirs));
    }
}

#[tokio::test]
async fn a_transfer_to_ranges_that_stay_in_use_is_refused_and_its_peer_stays_usable() {
    let mut options = Options::default();
    options.timeout = SHORT;
    let target = Agent::new("target", options).await.unwrap();
    let source = agent("source", Transport::Tcp).await;
    source.load(&target.connection_info()).await.unwrap();
    let (_, local) = register(&source, vec![1; KIB]);
    let (theirs, remote) = register(&target, vec![2; KIB]);
    let claim = theirs.try_claim(Access::Read).unwrap();
    let error = outcome(source.submit(with_target(Write, &[local], &[remote]))).await;
    assert!(matches!(&error, Err(Error::Refused(why)) if why.contains("in use")), "{error:?}");
    drop(claim);
    outcome(source.submit(with_target(Write, &[local], &[remote]))).await.unwrap();
    assert_eq!(bytes(&theirs), [1; KIB]);
}

async fn deregistering_waits_for_a_transfer_that_has_begun(transport: Transport) {
    let (source, target) = pair(transport).await;
    let len = large(transport) + 2 * MIB;
    let (_, from) = register(&source, content("k", 1, len));
    let (target_memory, there) = register(&target, vec![0; len]);
    let handle = source.submit(with_target(Write, &[from], &[there]));
    eventually("it has begun", async || {
        target_memory.try_claim(Access::Read).map_or(true, |claim| claim.bytes().unwrap()[0] == 1)
    })
    .await;
    // A caller that has given the first wait up is refused only once the transfer has ended.
    drop(target.deregister(there).unwrap());
    if let Ok(released) = target.deregister(there) {
        released.await;
    }
    assert_eq!(version_in("k", &bytes(&target_memory)), 1);
    outcome(handle).await.unwrap();
}

async fn a_frozen_peer_times_out_and_a_dead_one_fails(transport: Transport) {
    let dir = tempfile::tempdir().unwrap();
    let address = free_address().to_string();
    let file = dir.path().join("info");
    let serving = async || {
        let process =
            Process::ready(command().args(["agent", &address, transport.name()]).arg(&file)).await;
        (process, serde_json::from_slice::<(Vec<u8>, u64)>(&std::fs::read(&file).unwrap()).unwrap())
    };
    let (mut peer, (info, start)) = serving().await;
    let mut options = Options::default();
    options.transport = transport;
    options.timeout = 2 * short(transport);
    let source = Agent::new("source", options).await.unwrap();
    source.load(&info).await.unwrap();
    let (memory, local) = register(&source, vec![0; MIB]);
    let read = || source.submit(with_target(Read, &[local], &[Range { address: start, ..local }]));
    let unreachable = |outcome: Result<(), Error>, cause: &str| {
        assert!(
            matches!(&outcome, Err(Error::Unreachable(why)) if why.contains(cause)),
            "{outcome:?}"
        );
    };

    peer.pause().await;
    let cancelled = read().unwrap();
    let timed_out = read();
    assert_eq!(cancelled.wait(Duration::from_millis(10)).await, None);
    cancelled.cancel().await;
    assert_eq!(cancelled.poll(), Some(Err(Error::Cancelled)));
    unreachable(outcome(timed_out).await, "silent");
    peer.resume();
    eventually("it answers", async || source.is_registered("target", &[]).await.is_ok()).await;
    assert!(bytes(&memory) == [0; MIB]);
    outcome(read()).await.unwrap();
    assert_eq!(version_in("k", &bytes(&memory)), 1);

    memory.try_claim(Access::Write).unwrap().bytes_mut().unwrap().fill(0);
    peer.kill();
    unreachable(outcome(read()).await, "agent \"target\"");
    let (_successor, (new_info, _)) = serving().await;
    unreachable(source.load(&info).await.map(drop), "load its new connection info");
    assert!(outcome(read()).await.is_err() && bytes(&memory) == [0; MIB]);
    source.load(&new_info).await.unwrap();
    assert_eq!(source.is_registered("target", &[]).await, Ok(true));
}

async fn late_packets_of_a_cancelled_read_never_land() {
    let (source, target) = pair(Transport::Rdma).await;
    let (memory, local) = register(&source, vec![0; 64 * KIB]);
    let (_, remote) = register(&target, vec![1; 64 * KIB]);
    let stall = Impairment::on(0, "delay 2s");
    let handle = source.submit(with_target(Read, &[local], &[remote])).unwrap();
    eventually("its packets are delayed", async || stall.held_packets() >= 16).await;
    handle.cancel().await;
    stall.drain().await;
    assert!(bytes(&memory) == [0; 64 * KIB]);
}

#[tokio::test]
async fn files_are_written_and_read_at_any_size() {
    let agent = agent("source", Transport::Tcp).await;
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("blocks");
    let run = async |direction, path: &std::path::Path, local: Range, offset| {
        let remote = [Range { address: offset, len: local.len }];
        outcome(agent.submit(Transfer::new(direction, Peer::File(path), &[local], &remote))).await
    };
    for len in [100, 4096, 33 * MIB + 1] {
        let (_, from) = register(&agent, content("k", 1, len));
        let (back, to) = register(&agent, vec![0; len]);
        run(Write, &path, from, 3).await.unwrap();
        assert_eq!(version_in("k", &std::fs::read(&path).unwrap()[3..]), 1);
        for (path, offset, cause) in [
            (&*path, 4, "past the end"),
            (&path, u64::MAX, "past the end"),
            (dir.path(), 0, "not a regular file"),
        ] {
            assert!(run(Read, path, to, offset).await.unwrap_err().to_string().contains(cause));
        }
        assert!(bytes(&back) == vec![0; len]);
        run(Read, &path, to, 3).await.unwrap();
        assert_eq!(version_in("k", &bytes(&back)), 1);
    }
}
