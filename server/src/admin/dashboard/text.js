// Builds elements, and formats numbers and users' text. No script parses a string as HTML.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function button(className, label, onClick) {
  const made = element("button", className, label);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

function row(texts, numbers) {
  const cells = (className, contents) => contents.map((content) => element("td", className, content));
  return element("tr", "", ...cells("", texts), ...cells("number", numbers));
}

/**
 * Replaces the children of `parent`, unless they are unchanged. A poll therefore neither clears the
 * user's selection nor makes a screen reader repeat itself.
 */
function show(parent, ...children) {
  const wanted = parent.cloneNode();
  wanted.append(...children);
  if (!wanted.isEqualNode(parent)) parent.replaceChildren(...wanted.childNodes);
}

/** Renders a user's text, with escapes for characters that are invisible or reorder their neighbours. */
function literal(text) {
  const parts = text.split(/([\p{Cc}\p{Cf}\p{Zl}\p{Zp}])/u);
  const escape = (character) => element("span", "escape", `\\u{${character.codePointAt(0).toString(16)}}`);
  return element("span", "literal", ...parts.map((part, at) => (at % 2 ? escape(part) : part)));
}

/** Renders a key. One that is not UTF-8, such as a hash, is shown in hexadecimal. */
function literalBytes(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  try {
    return literal(new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes));
  } catch {
    const digits = Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0"));
    return element("span", "literal escape", `0x${digits.join("")}`);
  }
}

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (ratio) => `${Number((100 * ratio).toFixed(1))}%`;

function scaled(number, step, units) {
  let unit = 0;
  for (; number >= step && unit < units.length - 1; unit += 1) number /= step;
  return `${number >= 100 ? Math.round(number) : Number(number.toPrecision(3))} ${units[unit]}`;
}

const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const speed = (bytesPerSecond) => scaled(bytesPerSecond, 1000, ["B/s", "kB/s", "MB/s", "GB/s"]);
const latency = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);

function age(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [length, unit] = units.find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

const TIER_NAMES = { gpu: "GPU", dram: "DRAM", file: "File", object: "Object store" };
const tierName = (tier) => TIER_NAMES[tier] ?? tier;
