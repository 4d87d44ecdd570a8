
// The plot.

/** What is known of the process that is shown. */
let addresses, rows, labels, faults, requests, pools, names;
/** What is marked: boxes of times and rows, single faults, and requests. */
let marked = {};

const HOST = "#6fa8dc";
const DEVICES = ["#f0a23b", "#5cbf91", "#d987b5", "#c9b93a"];
const SEVERAL = "#a48be0";
const [KERNEL, REQUEST] = ["#3f7d5c", "#7d8794"];
const FAULT = "#1c2128";
const MARK = "#e0218a";
const leftMargin = () => Math.min(130, canvas.clientWidth / 5);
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
  constructor(least, pixels) {
    Object.assign(this, { least, pixels });
  }
  cover(total) {
    this.total = Math.max(total, this.least);
    this.show(0, this.total);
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
  /** Shows `start..end` with a margin, which is `share` of it on each side. */
  frame(start, end, share) {
    const length = Math.max((end - start) * (1 + 2 * share), this.least);
    this.show((start + end - length) / 2, length);
  }
  pan(distance) {
    this.show(this.start + distance, this.length);
  }
}

const x = new Axis(20, () => [leftMargin(), canvas.clientWidth - 8]);
const y = new Axis(1, () => BANDS.chunks.toReversed());
const isVisible = (start, end) => end >= x.start && start <= x.end;
const placesAt = (row, us) => rows[row]?.[stepAt(rows[row], us)]?.[1] ?? 0;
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

function drawFaults(theme) {
  const visible = faults.filter(([start, stall]) => isVisible(start, start + stall));
  const dot = visible.length > 4000 ? 1 : visible.length > 400 ? 2 : 4;
  for (const [start, stall, row] of visible) {
    // An untouched chunk has the colour of the page.
    pen.fillStyle = placesAt(row, start) ? FAULT : theme.ink;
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

function drawMarks() {
  Object.assign(pen, { strokeStyle: MARK, lineWidth: 2 });
  const outline = (start, end, top, bottom) => {
    if (!isVisible(start, end) || top === bottom) return;
    pen.strokeRect(xOf(start) - 2, top, xOf(end) - xOf(start) + 4, bottom - top);
  };
  const inRows = (pixel) => clamp(pixel, ...BANDS.chunks);
  for (const [from, until, first, end] of marked.boxes ?? []) {
    outline(from, until, inRows(y.pixel(end)), inRows(y.pixel(first)));
  }
  for (const [start, stall, row] of marked.faults ?? []) {
    outline(start, start + stall, inRows(y.pixel(row + 0.5) - 4), inRows(y.pixel(row + 0.5) + 4));
  }
  for (const [start, end, isKernel] of marked.requests ?? []) {
    outline(start, end, ...(isKernel ? BANDS.kernels : BANDS.requests));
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
  caption(leftMargin() < 130 ? "pools" : "pool occupancy", (top + bottom) / 2, theme.ink);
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
  caption(leftMargin() < 130 ? "requests" : "prefetch, hold, loan", BANDS.requests[0] + 8, theme.quiet);
  inBand(BANDS.chunks, theme, () => [drawChunks(), drawFaults(theme)]);
  drawLabels(theme);
  drawMarks();
  drawPools(theme);
  drawTicks(theme);
  $("range").value = [x.start, x.end].map((us) => time(us, x.end, x.length / 100)).join(" to ");
}

function drawLegend() {
  const places = [...new Set(pools.map(({ place }) => place))];
  const keys = places.map((place) => ["■", placeColour(place), placeName(place)]);
  keys.push(["■", SEVERAL, "duplicated"], ["▪━", "inherit", "fault and stall"]);
  $("legend").replaceChildren();
  for (const [mark, colour, name] of keys) {
    const swatch = element("i", "", mark);
    swatch.style.color = colour;
    $("legend").append(element("span", "", swatch, name), " ");
  }
}

/** Shows the whole of one process's `plot`. */
function openPlot(plot) {
  ({ addresses, rows, labels, faults, requests, pools, names } = plot);
  x.cover(plot.duration);
  y.cover(rows.length);
  $("thinned").hidden = !plot.thinned;
  $("process").value = plot.process;
  drawLegend();
}
