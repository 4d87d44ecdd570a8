"use strict";
// Whatever comes from the trace is added as a text node or drawn on the canvas, never parsed.
// Times are in microseconds. A place is -1 for the host or a device's number.

const $ = (id) => document.getElementById(id);
const report = JSON.parse($("data").textContent);
const { addresses, rows, labels, faults, requests, pools, names, thinned } = report.plot;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** `us` in the unit that suits `scale`, with enough digits to tell apart times `step` apart. */
function time(us, scale = us, step = us / 100) {
  const [unit, name] = scale >= 1e6 ? [1e6, "s"] : scale >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  const digits = Math.max(0, Math.ceil(Math.log10(unit / Math.max(step, 1)) - 1e-9));
  return `${(us / unit).toFixed(digits)} ${name}`;
}

function size(bytes) {
  const [unit, name] = bytes >= 2 ** 30 ? [2 ** 30, "GiB"] : [2 ** 20, "MiB"];
  return `${+(bytes / unit).toFixed(2)} ${name}`;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** The last of `steps`, which each begin with a time, that is not after `us`; or -1. */
function stepAt(steps, us) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle][0] <= us) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

// The text.

function showFinding({ kind, buffer, time_lost_ns, evidence, advice }) {
  const lost = element("span", "lost", `${time(time_lost_ns / 1000)} lost`);
  const fix = advice.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
  return element(
    "li",
    "",
    element("h3", "", element("span", "kind", kind), element("bdi", "buffer", buffer), lost),
    element("p", "", evidence),
    element("p", "", element("b", "", "Fix: "), ...fix),
  );
}

function showTable({ title, columns, rows, omitted }) {
  const line = (tag, cells) =>
    element("tr", "", ...cells.map((cell, index) => element(tag, columns[index][1] ? "figure" : "", cell)));
  const headings = line("th", columns.map(([heading]) => heading));
  const table = element("table", "", headings, ...rows.map((row) => line("td", row)));
  const rest = omitted ? [element("p", "quiet", `and ${omitted} more, which --json has`)] : [];
  return element("section", "", element("h2", "", title), table, ...rest);
}

function showTotal([name, figure, detail]) {
  const figures = [element("dd", "figure", figure), element("dd", "quiet", detail)];
  return element("div", "", element("dt", "", name), ...figures);
}

const program = report.program.split("/").pop() || "uvm report";
document.title = `${program}: uvm report`;
$("program").append(program);
$("run").append(`process ${report.pid}, ${time(report.duration)}`);
$("warnings").append(...report.warnings.map((warning) => element("p", "", `Warning: ${warning}.`)));
$("totals").append(...report.totals.map(showTotal));
$("findings").append(...report.findings.map(showFinding));
if (!report.findings.length) $("findings").append(element("li", "", "No findings."));
$("tables").append(...report.tables.map(showTable));
$("thinned").hidden = !thinned;

// The plot.

const HOST = "#6fa8dc";
const DEVICES = ["#f0a23b", "#5cbf91", "#d987b5", "#c9b93a"];
const SEVERAL = "#a48be0";
const [KERNEL, REQUEST] = ["#3f7d5c", "#7d8794"];
const FAULT = "#1c2128";
const MARGIN = { left: 130, right: 8 };
/** The top and the bottom of each band. */
const BANDS = { kernels: [4, 20], requests: [23, 39], chunks: [45, 335], pools: [351, 436] };

const placeName = (place) => (place < 0 ? "host" : `device ${place}`);
const placeColour = (place) => (place < 0 ? HOST : DEVICES[place % DEVICES.length]);
const placesIn = (set) => [...Array(16).keys()].filter((bit) => (set >> bit) & 1).map((bit) => bit - 1);
const setColour = (set) => (set & (set - 1) ? SEVERAL : placeColour(30 - Math.clz32(set)));

const canvas = $("plot");
const pen = canvas.getContext("2d");

/** Part of `0..total`, shown between two pixels. */
class Axis {
  constructor(total, least, pixels) {
    Object.assign(this, { total, least: Math.min(least, total), pixels });
    this.show(0, total);
  }
  get length() {
    return this.end - this.start;
  }
  show(start, length) {
    length = clamp(length, this.least, this.total);
    this.start = clamp(start, 0, this.total - length);
    this.end = this.start + length;
    [this.first, this.last] = this.pixels();
  }
  pixel(value) {
    return this.first + ((value - this.start) / this.length) * (this.last - this.first);
  }
  value(pixel) {
    return this.start + ((pixel - this.first) / (this.last - this.first)) * this.length;
  }
  zoom(factor, around = this.start + this.length / 2) {
    const length = clamp(this.length / factor, this.least, this.total);
    this.show(around - ((around - this.start) * length) / this.length, length);
  }
  pan(distance) {
    this.show(this.start + distance, this.length);
  }
}

const x = new Axis(Math.max(report.duration, 1), 20, () => [MARGIN.left, canvas.clientWidth - MARGIN.right]);
const y = new Axis(Math.max(rows.length, 1), 1, () => BANDS.chunks.toReversed());
const isVisible = (start, end) => end >= x.start && start <= x.end;
const xOf = (us) => clamp(x.pixel(us), x.first, x.last);

function text(string, left, middle, colour, align = "left", room = Infinity) {
  // The end is what tells paths apart.
  let shown = string.slice(-120);
  while (shown.length > 2 && pen.measureText(shown).width > room) shown = `…${shown.slice(2)}`;
  Object.assign(pen, { fillStyle: colour, textAlign: align });
  pen.fillText(shown, left, middle);
}

const caption = (string, middle, colour) => text(string, x.first - 8, middle, colour, "right", x.first - 12);

function inBand([top, bottom], theme, draw) {
  pen.save();
  pen.beginPath();
  pen.rect(x.first, top, x.last - x.first, bottom - top);
  pen.fillStyle = theme.card;
  pen.fill();
  pen.clip();
  draw();
  pen.restore();
}

function drawRequests(band, kernels) {
  const [top, bottom] = band;
  for (const [start, end, isKernel, name] of requests) {
    if (Boolean(isKernel) !== kernels || !isVisible(start, end)) continue;
    const [left, width] = [xOf(start), xOf(end) - xOf(start)];
    pen.fillStyle = kernels ? KERNEL : REQUEST;
    pen.fillRect(left, top, Math.max(width - 1, 1), bottom - top);
    if (width > 36) text(names[name], left + 3, (top + bottom) / 2, "#fff", "left", width - 6);
  }
}

function drawChunks() {
  for (let row = Math.floor(y.start); row < Math.min(y.end, rows.length); row++) {
    const [top, bottom] = [Math.round(y.pixel(row + 1)), Math.round(y.pixel(row))];
    const steps = bottom > top ? rows[row] : [];
    for (let at = Math.max(stepAt(steps, x.start), 0); steps[at]?.[0] < x.end; at++) {
      const [left, right] = [steps[at][0], steps[at + 1]?.[0] ?? x.total].map((us) => Math.round(xOf(us)));
      if (!steps[at][1] || left === right) continue;
      pen.fillStyle = setColour(steps[at][1]);
      pen.fillRect(left, top, right - left, bottom - top);
    }
  }
}

function drawFaults() {
  const visible = faults.filter(([start, stall]) => isVisible(start, start + stall));
  const dot = visible.length > 4000 ? 1 : visible.length > 400 ? 2 : 4;
  pen.fillStyle = FAULT;
  for (const [start, stall, row] of visible) {
    const middle = y.pixel(row + 0.5);
    pen.fillRect(x.pixel(start) - dot / 2, middle - dot / 2, dot, dot);
    if (dot > 1) pen.fillRect(xOf(start), middle - 0.5, xOf(start + stall) - xOf(start), 1);
  }
}

function drawLabels(theme) {
  const taken = [];
  for (const [from, until, first, end, name] of labels) {
    const [top, bottom] = [end, first].map((row) => clamp(y.pixel(row), ...BANDS.chunks));
    if (!isVisible(from, until) || top === bottom) continue;
    pen.fillStyle = theme.paper;
    if (bottom - top > 4) pen.fillRect(xOf(from), Math.round(top), xOf(until) - xOf(from), 1);
    const middle = (top + bottom) / 2;
    if (taken.some((other) => Math.abs(other - middle) < 13)) continue;
    taken.push(middle);
    caption(names[name], middle, theme.ink);
  }
}

function drawPools(theme) {
  const [top, bottom] = BANDS.pools;
  const peaks = pools.map(({ steps }) => Math.max(...steps.map(([, bytes]) => bytes)));
  const most = Math.max(1, ...peaks);
  const yOf = (bytes) => bottom - 1 - (bytes / most) * (bottom - top - 8);
  inBand(BANDS.pools, theme, () => {
    for (const { place, capacity, steps } of pools) {
      Object.assign(pen, { strokeStyle: placeColour(place), lineWidth: 2, lineJoin: "round" });
      pen.beginPath();
      for (let at = Math.max(stepAt(steps, x.start), 0); steps[at]?.[0] <= x.end; at++) {
        pen.lineTo(xOf(steps[at][0]), yOf(steps[at][1]));
        pen.lineTo(xOf(steps[at + 1]?.[0] ?? x.total), yOf(steps[at][1]));
      }
      pen.stroke();
      if (capacity === null) continue;
      pen.fillStyle = theme.quiet;
      for (let left = x.first; left < x.last; left += 8) pen.fillRect(left, yOf(capacity) - 2, 4, 1);
      text(`capacity ${size(capacity)}`, x.first + 4, yOf(capacity) + 8, theme.quiet);
    }
  });
  caption(size(most), yOf(most), theme.quiet);
  caption("pool occupancy", (top + bottom) / 2, theme.ink);
  caption("0", bottom - 4, theme.quiet);
}

function drawTicks(theme) {
  const rough = x.length / Math.max((x.last - x.first) / 110, 1);
  const decade = 10 ** Math.floor(Math.log10(Math.max(rough, 1)));
  const step = decade * [1, 2, 5, 10].find((factor) => decade * factor >= rough);
  const first = Math.ceil(x.start / step);
  for (let tick = first; tick * step <= x.end && tick < first + 100; tick++) {
    const [left, top] = [x.pixel(tick * step), BANDS.pools[1]];
    text(time(tick * step, x.end, step), Math.min(left, x.last - 16), top + 14, theme.quiet, "center");
    pen.fillRect(left, top, 1, 4);
  }
}

function draw() {
  const style = getComputedStyle(canvas);
  const colour = (name) => [name, style.getPropertyValue(`--${name}`)];
  const theme = Object.fromEntries(["paper", "card", "ink", "quiet"].map(colour));
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
  x.pan(0);

  inBand(BANDS.kernels, theme, () => drawRequests(BANDS.kernels, true));
  inBand(BANDS.requests, theme, () => drawRequests(BANDS.requests, false));
  caption("kernels", BANDS.kernels[0] + 8, theme.quiet);
  caption("prefetch, hold, loan", BANDS.requests[0] + 8, theme.quiet);
  inBand(BANDS.chunks, theme, () => [drawChunks(), drawFaults()]);
  drawLabels(theme);
  drawPools(theme);
  drawTicks(theme);
  $("range").value = [x.start, x.end].map((us) => time(us, x.end, x.length / 100)).join(" to ");
}

/** Lines about what is at a point of the canvas. */
function describe(left, top) {
  const [us, slack] = [x.value(left), x.value(4) - x.value(0)];
  const within = (band) => top >= band[0] && top < band[1] && left >= x.first;
  if (within(BANDS.pools)) {
    return pools.map(({ name, steps }) => `${name}: ${size(steps[stepAt(steps, us)]?.[1] ?? 0)}`);
  }
  if (within(BANDS.kernels) || within(BANDS.requests)) {
    const under = ([start, end, isKernel]) =>
      Boolean(isKernel) === within(BANDS.kernels) && us >= start - slack && us <= end + slack;
    const line = ([start, end, , name, source]) => `${names[name]}: ${time(end - start)}, from ${names[source]}`;
    return requests.filter(under).slice(0, 4).map(line);
  }
  const row = Math.floor(y.value(top));
  if (!within(BANDS.chunks) || !rows[row]) return [];
  const label = labels.find(([from, until, first, end]) => us >= from && us <= until && row >= first && row < end);
  const places = placesIn(rows[row][stepAt(rows[row], us)]?.[1] ?? 0).map(placeName);
  const lines = [`${label ? names[label[4]] : "chunk"} at ${addresses[row]}: ${places.join(" and ") || "nowhere"}`];
  const near = ([start, stall, at]) =>
    us >= start - slack && us <= start + stall + slack && (at === row || Math.abs(y.pixel(at + 0.5) - top) < 4);
  for (const [, stall, , side, write, thread, buffer, source, evictions] of faults.filter(near).slice(0, 3)) {
    const evicted = evictions ? `, evicting ${size(evictions * 2 ** 21)}` : "";
    const touch = `${write ? "write to" : "read of"} ${names[buffer]} by thread ${thread} (${placeName(side)})`;
    lines.push(`${touch} at ${names[source]} stalled ${time(stall)}${evicted}`);
  }
  return lines;
}

/** Listens for `type`, and redraws after each that `change` does not answer with false. */
function on(target, type, change) {
  const listener = (event) => {
    if (change(event) === false) return;
    event.preventDefault();
    $("tip").hidden = true;
    draw();
  };
  target.addEventListener(type, listener, { passive: false });
}

const KEYS = {
  "+": () => x.zoom(2),
  "=": () => x.zoom(2),
  "-": () => x.zoom(0.5),
  0: () => [x, y].forEach((axis) => axis.zoom(0)),
  ArrowLeft: () => x.pan(-x.length / 4),
  ArrowRight: () => x.pan(x.length / 4),
  ArrowUp: () => y.pan(y.length / 4),
  ArrowDown: () => y.pan(-y.length / 4),
};
on($("zoom-in"), "click", KEYS["+"]);
on($("zoom-out"), "click", KEYS["-"]);
on($("reset"), "click", KEYS[0]);
on(canvas, "dblclick", KEYS[0]);
on(canvas, "keydown", ({ key, ctrlKey, metaKey }) => key in KEYS && !ctrlKey && !metaKey && KEYS[key]());
on(canvas, "wheel", ({ deltaX, deltaY, shiftKey, offsetX, offsetY }) => {
  const [axis, pixel] = shiftKey ? [y, offsetY] : [x, offsetX];
  axis.zoom(2 ** (-clamp(deltaY || deltaX, -100, 100) / 200), axis.value(pixel));
});
on(canvas, "pointermove", ({ buttons, movementX, movementY, offsetX, offsetY, clientX, clientY }) => {
  if (buttons) {
    x.pan(x.value(0) - x.value(movementX));
    y.pan(y.value(0) - y.value(movementY));
    return true;
  }
  const [tip, lines] = [$("tip"), describe(offsetX, offsetY)];
  tip.replaceChildren(...lines.map((line) => element("p", "", line)));
  tip.hidden = !lines.length;
  tip.style.left = `${clamp(clientX + 14, 0, innerWidth - 420)}px`;
  tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight)}px`;
  return false;
});
on(canvas, "pointerleave", () => true);
on(window, "resize", () => true);
on(matchMedia("(prefers-color-scheme: dark)"), "change", () => true);

const shown = [...new Set(pools.map(({ place }) => place))];
const keys = shown.map((place) => ["■", placeColour(place), placeName(place)]);
keys.push(["■", SEVERAL, "duplicated"], ["▪━", "inherit", "fault and stall"]);
for (const [mark, colour, name] of keys) {
  const swatch = element("i", "", mark);
  swatch.style.color = colour;
  $("legend").append(element("span", "", swatch, name), " ");
}
draw();
