// The configuration checker, which sends a draft to the node for validation.

const draft = byId("draft");
const verdict = byId("verdict");
/** Increases with each check and each edit, so that the answer for an older text is ignored. */
let checks = 0;

function selectLine(number) {
  const lines = draft.value.split("\n");
  const start = lines.slice(0, number - 1).reduce((sum, line) => sum + line.length + 1, 0);
  draft.focus();
  draft.setSelectionRange(start, start + (lines[number - 1]?.length ?? 0));
  draft.scrollTop = (number - 3) * parseFloat(getComputedStyle(draft).lineHeight);
}

function problemItem({ field, message, line, value }) {
  const heading = element("p", "");
  if (line != null) heading.append(button("link", `Line ${line}`, () => selectLine(line)));
  if (field != null) heading.append(element("b", "", literal(field)));
  if (value != null) heading.append(element("span", "quiet", " = ", literal(value)));
  return element("li", "", heading, element("p", "", message));
}

async function validate(body) {
  // No TOML document starts with a brace.
  const headers = { "Content-Type": body.trimStart().startsWith("{") ? "application/json" : "application/toml" };
  try {
    await request("v1/config/validate", {}, { method: "POST", headers, body });
    return [element("p", "notice good", "The configuration is valid.")];
  } catch (error) {
    if (error.status !== 422) return [element("p", "notice bad", error.message)];
    const list = element("ul", "", ...error.errors.map(problemItem));
    return [element("p", "notice bad", plural(error.errors.length, "problem")), list];
  }
}

byId("checker").addEventListener("submit", async (event) => {
  event.preventDefault();
  const check = ++checks;
  const result = await validate(draft.value);
  if (check !== checks) return;
  verdict.classList.remove("stale");
  verdict.replaceChildren(...result);
});

// After an edit, the problems stay visible so that they can be fixed, but are marked as stale.
draft.addEventListener("input", () => {
  checks += 1;
  verdict.classList.add("stale");
});

draft.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) draft.form.requestSubmit();
});
