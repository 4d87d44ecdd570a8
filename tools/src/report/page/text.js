"use strict";
// Whatever comes from the trace is added as a text node or drawn on the canvas, never parsed.
// Times are in microseconds. A place is -1 for the host or a device's number.

const $ = (id) => document.getElementById(id);
const report = JSON.parse($("data").textContent);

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

/** Makes a click on `node`, or Enter on the button in it, show `subject` on the plot. */
function leadingTo(subject, node) {
  node.classList.add("leads");
  // A click that ends a selection is for copying the text.
  node.addEventListener("click", () => getSelection().isCollapsed && visit(subject, node));
  return node;
}

function showFinding({ kind, buffer, time_lost_ns, evidence, advice, line_to_edit, source, process }) {
  const lost = element("span", "lost", `${time(time_lost_ns / 1000)} lost`);
  const fix = advice.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
  const where = line_to_edit ? [" The line to edit is ", element("bdi", "line", line_to_edit), "."] : [];
  const name = element("button", "link", element("bdi", "buffer", buffer));
  const item = element(
    "li",
    "",
    element("h3", "", element("span", "kind", kind), name, lost),
    element("p", "", evidence),
    element("p", "", element("b", "", "Fix: "), ...fix, ...where),
  );
  return leadingTo({ process, buffer, ...(source && { line: source }) }, item);
}

function showTable({ title, columns, rows, subjects, omitted }) {
  const line = (tag, cells) =>
    element("tr", "", ...cells.map((cell, index) => element(tag, columns[index][1] ? "figure" : "", cell)));
  const headings = line("th", columns.map(([heading]) => heading));
  const leading = ([first, ...rest], index) =>
    leadingTo(subjects[index], line("td", [element("button", "link", first), ...rest]));
  const table = element("div", "wide", element("table", "", headings, ...rows.map(leading)));
  const rest = omitted ? [element("p", "quiet", `and ${omitted} more, which --json has`)] : [];
  return element("section", "", element("h2", "", title), table, ...rest);
}

function showTotal([name, figure, detail]) {
  const figures = [element("dd", "figure", figure), element("dd", "quiet", detail)];
  return element("div", "", element("dt", "", name), ...figures);
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** The least that devices of other sizes would need, with the run's own figure as a ring. */
function showCurve({ capacity, bytes_to_device, curve }) {
  const most = Math.max(bytes_to_device, ...curve.map((point) => point.least_bytes_to_device));
  const xAt = (index) => 40 + (index * 480) / Math.max(curve.length - 1, 1);
  const yAt = (bytes) => 120 - (100 * bytes) / most;
  const points = curve.map((point, index) => [xAt(index), yAt(point.least_bytes_to_device)]);
  const marks = curve.flatMap((point, index) => [
    shape("circle", { cx: points[index][0], cy: points[index][1], r: 3 }),
    shape("text", { x: points[index][0], y: points[index][1] + 15 }, size(point.least_bytes_to_device)),
    shape("text", { x: points[index][0], y: 156, class: "axis" }, size(point.capacity)),
  ]);
  const own = xAt(curve.findLastIndex((point) => point.capacity <= capacity));
  const run = [
    shape("circle", { cx: own, cy: yAt(bytes_to_device), r: 5, class: "run" }),
    shape("text", { x: own, y: yAt(bytes_to_device) - 9 }, "this run"),
  ];
  const label = curve.map((point) => `${size(point.least_bytes_to_device)} with ${size(point.capacity)}`).join(", ");
  const attributes = { viewBox: "0 0 560 162", role: "img", "aria-label": label };
  const caption =
    "The least that must come to a device of each size, if each launch touches all that it names, in order. " +
    "Real policies bring more.";
  const chart = shape("svg", attributes, shape("polyline", { points: points.join(" ") }), ...marks, ...run);
  return element("figure", "", chart, element("figcaption", "quiet", caption));
}

function showHeadroom([sentence, device]) {
  const curve = device.curve.length > 1 ? [showCurve(device)] : [];
  return element("div", "", element("p", "", sentence), ...curve);
}

const program = report.program.split("/").pop() || "uvm report";
document.title = `${program}: uvm report`;
$("program").append(program);
$("run").append(report.run);
$("warnings").append(...report.warnings.map((warning) => element("p", "", `Warning: ${warning}.`)));
$("totals").append(...report.totals.map(showTotal));
$("findings").append(...report.findings.map(showFinding));
if (!report.findings.length) $("findings").append(element("li", "", "No findings."));
$("tables").append(...report.tables.map(showTable));
$("headroom").append(...report.headroom.map(showHeadroom));
$("headroom").hidden = !report.headroom.length;
