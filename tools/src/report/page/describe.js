
// What is on the plot, in words.

const moment = (us) => time(us, x.total, x.length / 1000);

function describeFault([start, stall, , side, write, thread, buffer, source, evictions]) {
  const evicted = evictions ? `, evicting ${size(evictions * 2 ** 21)}` : "";
  const touch = `${write ? "write to" : "read of"} ${names[buffer]} by thread ${thread} (${placeName(side)})`;
  return `${moment(start)}: ${touch} at ${names[source]} stalled ${time(stall)}${evicted}`;
}

function describeRequest([start, end, , name, source]) {
  return `${moment(start)}: ${names[name]} took ${time(end - start)}, from ${names[source]}`;
}

/** The `most` of `items` that are nearest, if they are less than four pixels away. */
function nearest(items, distance, most) {
  const near = items.filter((item) => distance(item) < 4);
  return near.sort((a, b) => distance(a) - distance(b)).slice(0, most);
}

/** Lines about what is at a point of the canvas. */
function describe(left, top) {
  const us = x.value(left);
  const within = (band) => top >= band[0] && top < band[1] && left >= x.first;
  const across = (start, end) => Math.max(x.pixel(start) - left, left - x.pixel(end), 0);
  if (within(BANDS.pools)) {
    return [moment(us), ...pools.map(({ name, steps }) => `${name}: ${size(steps[stepAt(steps, us)]?.[1] ?? 0)}`)];
  }
  if (within(BANDS.kernels) || within(BANDS.requests)) {
    const ofBand = requests.filter(([, , isKernel]) => Boolean(isKernel) === within(BANDS.kernels));
    return nearest(ofBand, ([start, end]) => across(start, end), 4).map(describeRequest);
  }
  const row = Math.floor(y.value(top));
  if (!within(BANDS.chunks) || !rows[row]) return [];
  const label = labels.find(([from, until, first, end]) => us >= from && us <= until && row >= first && row < end);
  const places = placesIn(placesAt(row, us)).map(placeName).join(" and ") || "nowhere";
  const distance = ([start, stall, at]) =>
    Math.hypot(across(start, start + stall), at === row ? 0 : y.pixel(at + 0.5) - top);
  const chunk = `${moment(us)}: ${label ? names[label[4]] : "chunk"} at ${addresses[row]}: ${places}`;
  return [chunk, ...nearest(faults, distance, 3).map(describeFault)];
}

/** The parts of `plot` that belong to a subject: a buffer, a kernel, a source line or a stall. */
function partsOf(plot, { buffer, kernel, line, at }) {
  const is = (number, name) => plot.names[number] === name;
  const boxes = plot.labels.filter((label) => is(label[4], buffer));
  const matches = (fault) =>
    (buffer === undefined || is(fault[6], buffer)) &&
    (line === undefined || is(fault[7], line)) &&
    (at === undefined || fault[0] === Number(at));
  const faults = plot.faults.filter((fault) => (buffer ?? line) !== undefined && matches(fault));
  const requests = plot.requests.filter((it) => (it[2] && is(it[3], kernel)) || is(it[4], line));
  return { boxes, faults, requests };
}

/** From the least first item of `spans` to the greatest second one. */
const hull = (spans) => spans.reduce(([a, b], [c, d]) => [Math.min(a, c), Math.max(b, d)], [Infinity, -Infinity]);

/** The times at which anything happened to `parts`. */
function timesOf({ boxes, faults, requests }) {
  const events = [...faults.map(([start, stall]) => [start, start + stall]), ...requests];
  if (events.length) return hull(events);
  const changes = boxes.flatMap(([from, until, first, end]) =>
    rows.slice(first, end).flatMap((steps) => steps.filter(([us]) => us >= from && us <= until)),
  );
  return hull(changes.length ? changes.map(([us]) => [us, us]) : boxes);
}
