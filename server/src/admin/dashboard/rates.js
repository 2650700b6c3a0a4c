// Computes rates and latencies from the difference between the counters of two polls.

/** For each operation, maps each latency bound in seconds to a count of requests, over all transports. */
function latencyBuckets(metrics) {
  const operations = { get: new Map(), put: new Map() };
  const samples = metrics.matchAll(/^tensortier_request_duration_seconds_bucket\{(.*)\} (\S+)$/gm);
  for (const [, labels, total] of samples) {
    const label = (name) => labels.match(`\\b${name}="([^"]*)"`)[1];
    const buckets = operations[label("operation")];
    const bound = Number(label("le").replace("+Inf", "Infinity"));
    buckets?.set(bound, (buckets.get(bound) ?? 0) + Number(total));
  }
  return operations;
}

/** Sums the samples of a metric whose labels end with `lastLabel`, over all namespaces. */
function sumOf(metrics, name, lastLabel = "") {
  const samples = metrics.matchAll(new RegExp(`^tensortier_${name}\\{.*${lastLabel}\\} (\\S+)$`, "gm"));
  return [...samples].reduce((sum, [, value]) => sum + Number(value), 0);
}

/** The two sides of the hit ratio. A cache that has had no lookups counts the keys of its gets. */
function cacheReads(metrics) {
  return {
    hits: sumOf(metrics, "cache_usable_blocks_total") + sumOf(metrics, "cache_plain_gets_total", 'result="found"'),
    asked: sumOf(metrics, "cache_asked_blocks_total") + sumOf(metrics, "cache_plain_gets_total"),
  };
}

/** Interpolates within a bucket, as Prometheus does. Returns `null` if there was no request. */
function quantile(share, before, after) {
  const requestsUpTo = (bound) => after.get(bound) - before.get(bound);
  const rank = share * requestsUpTo(Infinity);
  if (!(rank > 0)) return null;
  let lower = 0;
  let below = 0;
  for (const bound of after.keys()) {
    const within = requestsUpTo(bound) - below;
    if (bound === Infinity) break;
    if (below + within >= rank) return lower + ((bound - lower) * (rank - below)) / within;
    lower = bound;
    below += within;
  }
  return lower;
}

/** Returns a point for the plots. If the node has restarted, the point has no values and leaves a gap. */
function ratesBetween(before, after) {
  const increase = (counter) => after.stats.counters[counter] - before.stats.counters[counter];
  const restarted =
    after.stats.uptime_seconds < before.stats.uptime_seconds || ["hits", "misses", "puts"].some((name) => increase(name) < 0);
  if (restarted) return { time: after.time };
  const seconds = after.time - before.time;
  const hits = after.reads.hits - before.reads.hits;
  const asked = after.reads.asked - before.reads.asked;
  const took = (operation, share) => quantile(share, before.buckets[operation], after.buckets[operation]);
  return {
    time: after.time,
    get: increase("hit_bytes") / seconds,
    put: increase("put_bytes") / seconds,
    // The sums fall when a namespace is dropped, which leaves a gap too.
    hitRatio: asked > 0 && hits >= 0 ? Math.min(hits / asked, 1) : null,
    getMedian: took("get", 0.5),
    getTail: took("get", 0.99),
    putMedian: took("put", 0.5),
    putTail: took("put", 0.99),
  };
}
