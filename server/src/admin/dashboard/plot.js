// A line plot of the last minutes. Its legend shows the latest values, or those under the pointer.

const SHORTEST_SPAN_SECONDS = 60;
const LONGEST_SPAN_SECONDS = 600;
const MARGIN = { left: 64, right: 4, top: 8, bottom: 20 };

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Rounds up to a number whose half is also round, since the axis is labelled at its middle. */
function roundUp(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return power * [1, 2, 4, 6, 10].find((factor) => factor * power >= number * 0.999);
}

class Plot {
  #points = [];
  #pointerX = null;

  /**
   * Each series names a `field` of the points, and has a `label` and a CSS class, `style`. The
   * vertical axis reaches at least `minimumTop`.
   */
  constructor(figure, { series, format, minimumTop, whenEmpty }) {
    Object.assign(this, { series, format, minimumTop, whenEmpty });
    this.svg = svgElement("svg", { class: "plot", "aria-hidden": true });
    this.legend = element("figcaption", "");
    figure.append(this.svg, this.legend);
    const point = (x) => {
      this.#pointerX = x;
      this.#draw();
    };
    this.svg.addEventListener("pointermove", (event) => point(event.clientX - this.svg.getBoundingClientRect().left));
    this.svg.addEventListener("pointerleave", () => point(null));
    new ResizeObserver(() => this.#draw()).observe(figure);
  }

  add(point) {
    this.#points = [...this.#points.filter(({ time }) => time >= point.time - LONGEST_SPAN_SECONDS), point];
    this.#draw();
  }

  #draw() {
    const { width, height } = this.svg.getBoundingClientRect();
    if (width === 0) return;
    const { left, top } = MARGIN;
    const right = width - MARGIN.right;
    const bottom = height - MARGIN.bottom;
    const points = this.#points;
    const now = points.at(-1)?.time;
    const span = Math.max(SHORTEST_SPAN_SECONDS, points.length && now - points[0].time);
    const values = points.flatMap((point) => this.series.map(({ field }) => point[field] ?? []).flat());
    const axisTop = roundUp(Math.max(this.minimumTop, ...values));
    const x = (time) => right - ((right - left) * (now - time)) / span;
    const y = (value) => bottom - ((bottom - top) * value) / axisTop;
    const label = (x, y, anchor, text) => svgElement("text", { x, y, "text-anchor": anchor }, text);

    const parts = [0, axisTop / 2, axisTop].flatMap((value) => [
      svgElement("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      label(left - 8, y(value) + 4, "end", value ? this.format(value) : "0"),
    ]);
    parts.push(label(left, height - 3, "start", `${age(span)} ago`), label(right, height - 3, "end", "now"));
    if (values.length === 0) parts.push(label((left + right) / 2, y(axisTop * 0.7), "middle", this.whenEmpty));
    for (const { field, style } of this.series) {
      // "h0" adds a line of length zero, so that a point between two gaps is drawn as a dot.
      const step = (point, at) => {
        if (point[field] == null) return "";
        return `${points[at - 1]?.[field] == null ? "M" : "L"}${x(point.time)} ${y(point[field])}h0`;
      };
      parts.push(svgElement("path", { class: style, d: points.map(step).join("") }));
    }
    let selected = points.at(-1);
    if (selected && this.#pointerX !== null) {
      const distance = ({ time }) => Math.abs(x(time) - this.#pointerX);
      selected = points.reduce((nearest, point) => (distance(point) < distance(nearest) ? point : nearest));
      parts.push(svgElement("line", { x1: x(selected.time), x2: x(selected.time), y1: top, y2: bottom }));
    }
    this.svg.replaceChildren(...parts);
    show(this.legend, ...this.series.map((series) => this.#entry(series, selected?.[series.field])));
  }

  #entry({ label, style }, value) {
    const reading = element("b", "", value == null ? "–" : this.format(value));
    return element("span", "", element("i", style), element("span", "quiet", label), " ", reading);
  }
}
