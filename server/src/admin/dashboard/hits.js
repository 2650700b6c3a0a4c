// Explains one cache's hit ratio: where its usable blocks were, and why the others missed.

const MISS_NAMES = { never_stored: "never stored", evicted: "evicted", expired: "expired", node_away: "node away" };

function numberTable(headings, rows) {
  const heading = (text, at) => element("th", at > 0 ? "number" : "", text);
  const head = element("thead", "", element("tr", "", ...headings.map(heading)));
  return element("table", "", head, element("tbody", "", ...rows));
}

function countsTable({ lookups, gets_found, gets_missed }) {
  const { asked, local, remote, misses } = lookups;
  const all = asked || gets_found + gets_missed;
  const line = (what, number) => row([what], [count(number), percent(number / all)]);
  if (asked === 0) return numberTable(["Gets, since there were no lookups", "Keys", "Share"], [line("Found", gets_found), line("Missed", gets_missed)]);
  const usable = (where, byTier) => Object.entries(byTier).map(([tier, blocks]) => line(`Usable: ${where}, ${tierName(tier)}`, blocks));
  const missed = Object.entries(MISS_NAMES).map(([cause, words]) => line(`Missed: ${words}`, misses[cause] ?? 0));
  return numberTable(["Since the node started", "Blocks", "Share"], [line("Asked for", asked), ...usable("local", local), ...usable("remote", remote), ...missed]);
}

function estimateTable({ blocks, at_half, at_twice, at_four_times }) {
  const line = (memory, usable) => row([memory], [percent(usable / blocks)]);
  const rows = [line("Half the memory", at_half), line("Twice the memory", at_twice), line("Four times the memory", at_four_times)];
  return numberTable(["Estimate from recent traffic", "Hit ratio"], rows);
}

function showHits({ kind, counts, hit_ratio, estimate }) {
  const nothing = kind === "retained" ? "Only a cache has a hit ratio." : "No client has read it at this node.";
  const parts = [hit_ratio === null ? element("p", "empty", nothing) : countsTable(counts)];
  if (estimate?.blocks > 0) parts.push(estimateTable(estimate));
  show(byId("hit-details"), ...parts);
}
