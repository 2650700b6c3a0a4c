// Lists the namespaces, and the hits and keys of the chosen namespace.

const TYPING_PAUSE_MS = 200;

const namespaceList = new Pager(byId("namespace-list"), "Loading.");
const keyList = new Pager(byId("key-list"), "Choose a namespace.");
let chosenName = null;

function keyRow({ key_base64, size: bytes, tier, pins, dtype, shape }) {
  const type = dtype === null ? "bytes" : element("span", "", literal(dtype), shape ? ` [${shape.join(", ")}]` : "");
  return row([literalBytes(key_base64), type, tierName(tier)], [size(bytes), count(pins)]);
}

function listKeys() {
  const prefix = byId("prefix").value;
  keyList.open({
    // The name goes in the query, since a browser would remove "." and ".." from the path.
    path: "v1/namespaces/-/keys",
    query: { name: chosenName, prefix },
    field: "keys",
    toRow: keyRow,
    whenEmpty: prefix ? "No key on this node starts with that." : "This node has no key of this namespace.",
  });
}

/** A namespace may have a quota in the whole cluster, and another on this node. */
function quotaText({ limits, quota_bytes }) {
  const quotas = [limits.quota_bytes !== null && size(limits.quota_bytes), quota_bytes !== null && `${size(quota_bytes)} here`];
  return quotas.filter(Boolean).join(", ") || "–";
}

function namespaceRow(namespace) {
  const { name, kind, objects, bytes, limits, hit_ratio } = namespace;
  const choice = button("link", literal(name), () => {
    chosenName = name;
    for (const other of namespaceList.body.querySelectorAll("button")) other.ariaPressed = other === choice;
    byId("chosen").replaceChildren("in ", literal(name));
    Object.assign(byId("prefix"), { disabled: false, value: "" });
    showHits(namespace);
    listKeys();
  });
  choice.ariaPressed = name === chosenName;
  if (name === chosenName) showHits(namespace);
  const reserve = limits.reserve_bytes === null ? "–" : size(limits.reserve_bytes);
  const ratio = hit_ratio === null ? "–" : percent(hit_ratio);
  return row([choice, kind ?? "not created"], [count(objects), size(bytes), quotaText(namespace), reserve, ratio]);
}

function listNamespaces() {
  const whenEmpty = "No namespace yet. A client creates one when it connects.";
  namespaceList.open({ path: "v1/namespaces", field: "namespaces", toRow: namespaceRow, whenEmpty });
}

let typingTimer;
byId("prefix").addEventListener("input", () => {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(listKeys, TYPING_PAUSE_MS);
});
