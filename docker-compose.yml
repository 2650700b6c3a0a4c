# etcd and three nodes, for clients on this host: docker compose up
#
# The nodes have no token, so they admit only root and the user who owns this file, or the user ids in
# TENSORTIER_USERS. They use the host's network, since a published port would hide who has connected.
# etcd has no network at all, and the nodes reach it through a socket.
#
# The nodes keep their DRAM in the volume `dram`, so a restart or an upgrade of a node loses none of it.
# Docker frees that memory once no container has the volume, as after `docker compose down`.
x-build: &build
  context: .
  args:
    BUILD_IMAGE: ${BUILD_IMAGE:-rust:1.95-slim-bookworm}
    RUN_IMAGE: ${RUN_IMAGE:-debian:bookworm-slim}

x-settings: &settings
  TENSORTIER_CLUSTER_ETCD: unix:///run/etcd/etcd:2379
  TENSORTIER_DRAM_CAPACITY: ${TENSORTIER_DRAM_CAPACITY:-512MiB}
  TENSORTIER_FILE_PATHS: /data
  TENSORTIER_FILE_CAPACITY: ${TENSORTIER_FILE_CAPACITY:-2GiB}
  USERS: ${TENSORTIER_USERS:-}

x-node: &node
  build:
    <<: *build
    target: node
  network_mode: host
  entrypoint:
    - sh
    - -c
    - TENSORTIER_SECURITY_USERS=$${USERS:-$$(stat -c %u /compose.yml)} exec tensortier serve
  command: []
  depends_on:
    etcd:
      condition: service_healthy
  healthcheck:
    # It fails until the node has joined, and while any keys are unavailable.
    test: [CMD-SHELL, 'tensortier status --check --address "$$TENSORTIER_NODE_LISTEN"']
    interval: 3s
    start_period: 60s
  # Longer than file.flush_timeout.
  stop_grace_period: 30s
  restart: unless-stopped

services:
  etcd:
    build:
      <<: *build
      target: etcd
    network_mode: none
    # etcd makes its socket here, and names it after the URL.
    working_dir: /run/etcd
    command: >-
      --data-dir /data/etcd --auto-compaction-mode revision --auto-compaction-retention 1000
      --listen-client-urls unix://etcd:2379 --advertise-client-urls unix://etcd:2379
    healthcheck:
      test: [CMD, etcdctl, --endpoints, "unix://etcd:2379", endpoint, health]
      interval: 2s
      retries: 15
    restart: unless-stopped
    # etcd does not use `dram`, but keeps it mounted while all nodes are replaced at once.
    volumes: ["etcd:/data", "etcd-socket:/run/etcd", "dram:/dram:ro"]

  node-a:
    <<: *node
    environment:
      <<: *settings
      TENSORTIER_NODE_ID: a
      TENSORTIER_DRAM_PATH: /dram/a
      TENSORTIER_NODE_LISTEN: ${TENSORTIER_HOST:-127.0.0.1}:7400
      TENSORTIER_NODE_ADMIN: ${TENSORTIER_HOST:-127.0.0.1}:7401
    volumes: ["node-a:/data", "dram:/dram", "etcd-socket:/run/etcd", "./docker-compose.yml:/compose.yml:ro"]

  node-b:
    <<: *node
    environment:
      <<: *settings
      TENSORTIER_NODE_ID: b
      TENSORTIER_DRAM_PATH: /dram/b
      TENSORTIER_NODE_LISTEN: ${TENSORTIER_HOST:-127.0.0.1}:7410
      TENSORTIER_NODE_ADMIN: ${TENSORTIER_HOST:-127.0.0.1}:7411
    volumes: ["node-b:/data", "dram:/dram", "etcd-socket:/run/etcd", "./docker-compose.yml:/compose.yml:ro"]

  node-c:
    <<: *node
    environment:
      <<: *settings
      TENSORTIER_NODE_ID: c
      TENSORTIER_DRAM_PATH: /dram/c
      TENSORTIER_NODE_LISTEN: ${TENSORTIER_HOST:-127.0.0.1}:7420
      TENSORTIER_NODE_ADMIN: ${TENSORTIER_HOST:-127.0.0.1}:7421
    volumes: ["node-c:/data", "dram:/dram", "etcd-socket:/run/etcd", "./docker-compose.yml:/compose.yml:ro"]

volumes:
  dram:
    driver_opts: {type: tmpfs, device: tmpfs, o: "uid=10001,gid=10001,mode=0700,size=100%"}
  etcd:
  etcd-socket:
  node-a:
  node-b:
  node-c:
