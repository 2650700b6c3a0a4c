# etcd and three nodes, for clients on this host: docker compose up
#
# The nodes have no token, so TENSORTIER_HOST must stay a loopback address.
x-build: &build
  context: .
  args:
    BUILD_IMAGE: ${BUILD_IMAGE:-rust:1.95-slim-bookworm}
    RUN_IMAGE: ${RUN_IMAGE:-debian:bookworm-slim}

x-settings: &settings
  TENSORTIER_CLUSTER_ETCD: http://etcd:2379
  TENSORTIER_DRAM_CAPACITY: ${TENSORTIER_DRAM_CAPACITY:-512MiB}
  TENSORTIER_FILE_PATHS: /data
  TENSORTIER_FILE_CAPACITY: ${TENSORTIER_FILE_CAPACITY:-2GiB}

x-node: &node
  build:
    <<: *build
    target: node
  command: serve --listen 0.0.0.0:7400 --admin 0.0.0.0:7401 --insecure
  depends_on:
    etcd:
      condition: service_healthy
  healthcheck:
    # It fails until the node has joined, and while any keys are unavailable.
    test: [CMD, tensortier, status, --check]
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
    command: >-
      --data-dir /data/etcd --auto-compaction-mode revision --auto-compaction-retention 1000
      --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://etcd:2379
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 2s
      retries: 15
    restart: unless-stopped
    volumes: ["etcd:/data"]

  node-a:
    <<: *node
    environment:
      <<: *settings
      TENSORTIER_NODE_ID: a
      TENSORTIER_NODE_ADVERTISE: ${TENSORTIER_HOST:-127.0.0.1}:7400
      TENSORTIER_NODE_PEER_ADDRESS: node-a:7400
    ports:
      - ${TENSORTIER_HOST:-127.0.0.1}:7400:7400
      - ${TENSORTIER_HOST:-127.0.0.1}:7400:7400/udp
      - ${TENSORTIER_HOST:-127.0.0.1}:7401:7401
    volumes: ["node-a:/data"]

  node-b:
    <<: *node
    environment:
      <<: *settings
      TENSORTIER_NODE_ID: b
      TENSORTIER_NODE_ADVERTISE: ${TENSORTIER_HOST:-127.0.0.1}:7410
      TENSORTIER_NODE_PEER_ADDRESS: node-b:7400
    ports:
      - ${TENSORTIER_HOST:-127.0.0.1}:7410:7400
      - ${TENSORTIER_HOST:-127.0.0.1}:7410:7400/udp
      - ${TENSORTIER_HOST:-127.0.0.1}:7411:7401
    volumes: ["node-b:/data"]

  node-c:
    <<: *node
    environment:
      <<: *settings
      TENSORTIER_NODE_ID: c
      TENSORTIER_NODE_ADVERTISE: ${TENSORTIER_HOST:-127.0.0.1}:7420
      TENSORTIER_NODE_PEER_ADDRESS: node-c:7400
    ports:
      - ${TENSORTIER_HOST:-127.0.0.1}:7420:7400
      - ${TENSORTIER_HOST:-127.0.0.1}:7420:7400/udp
      - ${TENSORTIER_HOST:-127.0.0.1}:7421:7401
    volumes: ["node-c:/data"]

volumes:
  etcd:
  node-a:
  node-b:
  node-c:
