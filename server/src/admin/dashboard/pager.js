// A table that loads one page at a time, using the cursors that the node returns.

const PAGE_ROWS = 50;
/** A rare prefix gives many empty responses. After this many requests, the user must press Next. */
const REQUESTS_PER_PAGE = 50;

class Pager {
  /** The cursor of each page up to the one that is shown. */
  #cursors = [];
  #next = null;
  #source = null;
  /** Counts the loads, so that one can tell that a later load has replaced it. */
  #loads = 0;

  constructor(card, placeholder) {
    this.body = card.querySelector("tbody");
    this.message = element("p", "empty", placeholder);
    this.position = element("span", "quiet");
    this.back = button("", "Previous", () => this.#load(this.#cursors.slice(0, -1)));
    this.forward = button("", "Next", () => this.#load([...this.#cursors, this.#next]));
    this.controls = element("div", "pager", this.position, this.back, this.forward);
    this.controls.hidden = true;
    card.append(this.message, this.controls);
  }

  /**
   * Shows the first page. `source` has the request's `path` and `query`, the `field` of the response
   * that holds the items, a function `toRow` that renders one, and the message `whenEmpty`.
   */
  open(source) {
    this.#source = source;
    this.#load([null]);
  }

  async #load(cursors) {
    const load = ++this.#loads;
    const { path, query, field, toRow, whenEmpty } = this.#source;
    const items = [];
    let next = cursors.at(-1);
    let requests = 0;
    let failure = null;
    this.back.disabled = this.forward.disabled = true;
    this.body.classList.add("stale");
    try {
      do {
        const page = await requestJson(path, { ...query, cursor: next, limit: PAGE_ROWS - items.length });
        items.push(...page[field]);
        next = page.next;
      } while (load === this.#loads && next !== null && items.length < PAGE_ROWS && ++requests < REQUESTS_PER_PAGE);
    } catch (error) {
      failure = error;
    }
    if (load !== this.#loads) return;
    this.#cursors = cursors;
    this.#next = next;
    const isFirst = cursors.length === 1;
    const isLast = next === null;
    this.body.classList.remove("stale");
    this.body.replaceChildren(...items.map(toRow));
    const nothing = isLast ? (isFirst ? whenEmpty : "That was all.") : "None so far. Press Next to keep searching.";
    this.message.className = failure ? "notice bad" : "empty";
    this.message.hidden = !failure && items.length > 0;
    this.message.replaceChildren(failure?.message ?? nothing);
    if (failure) this.message.append(" ", button("link", "Try again", () => this.#load(cursors)));
    this.position.textContent = `Page ${cursors.length}`;
    this.back.disabled = isFirst;
    this.forward.disabled = isLast || failure !== null;
    this.controls.hidden = this.back.disabled && this.forward.disabled;
  }
}
