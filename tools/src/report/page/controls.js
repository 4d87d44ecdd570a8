
// Using the plot. The page's address holds the subject that is shown, so Back and Reload work.

/** What the reader came from, and where the reader is among the events. */
let [cameFrom, cursor] = [null, -1];

function visit(subject, from) {
  cameFrom = from;
  history.pushState(null, "", `#${new URLSearchParams(subject)}`);
  showSubject();
}

function leave() {
  history.pushState(null, "", "#");
  showSubject();
}

function showSubject() {
  const subject = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const weight = (plot) => Object.values(partsOf(plot, subject)).flat().length;
  const own = report.plots.find(({ process }) => String(process) === subject.process);
  const plot = own ?? report.plots.reduce((best, plot) => (weight(plot) > weight(best) ? plot : best));
  openPlot(plot);
  [marked, cursor] = [partsOf(plot, subject), -1];
  const name = [subject.buffer, subject.kernel, subject.line].filter((part) => part !== undefined).join(" at ");
  if (subject.at !== undefined) {
    x.frame(Number(subject.at), Number(subject.at) + Number(subject.for), 2);
    marked.boxes = marked.boxes.filter(([from, until]) => isVisible(from, until));
  } else if (weight(plot)) {
    x.frame(...timesOf(marked), 0.1);
  }
  if (marked.boxes.length) y.frame(...hull(marked.boxes.map(([, , first, end]) => [first, end])), 0.25);
  if (!(x.length > 0)) x.cover(plot.duration);

  $("subject").textContent = weight(plot) ? `Showing ${name}.` : `The plot has nothing of ${name}.`;
  $("chosen").hidden = !name;
  read(subject.at === undefined ? [] : marked.faults.map(describeFault));
  draw();
  if (name || (own && cameFrom)) {
    $("timeline").scrollIntoView();
    canvas.focus({ preventScroll: true });
  } else if (cameFrom) {
    cameFrom.scrollIntoView({ block: "center" });
    cameFrom.querySelector("button").focus({ preventScroll: true });
  }
}

function read(lines) {
  $("readout").replaceChildren(...lines.map((line) => element("p", "", line)));
}

/** Marks and reads out the next fault or request in time, or with -1 the one before. */
function step(direction) {
  const events = [...faults.map((fault) => ({ fault })), ...requests.map((request) => ({ request }))];
  const startOf = ({ fault, request }) => (fault ?? request)[0];
  events.sort((a, b) => startOf(a) - startOf(b));
  if (!events.length) return;
  const first = events.findIndex((event) => startOf(event) >= x.start);
  cursor = clamp(cursor < 0 ? first : cursor + direction, 0, events.length - 1);
  const { fault, request } = events[cursor];
  marked = { boxes: marked.boxes, faults: fault ? [fault] : [], requests: request ? [request] : [] };
  const start = startOf(events[cursor]);
  if (start < x.start || start > x.end) x.show(start - x.length / 2, x.length);
  if (fault && (fault[2] < y.start || fault[2] >= y.end)) y.show(fault[2] - y.length / 2, y.length);
  read([fault ? describeFault(fault) : describeRequest(request)]);
}

function showTip({ offsetX, offsetY, clientX, clientY }) {
  const [tip, lines] = [$("tip"), describe(offsetX, offsetY)];
  tip.replaceChildren(...lines.map((line) => element("p", "", line)));
  tip.hidden = !lines.length;
  // Its width depends on where it is.
  tip.style.left = "0";
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.left = `${Math.max(Math.min(clientX + 14, clientWidth - tip.offsetWidth - 4), 0)}px`;
  tip.style.top = `${Math.max(Math.min(clientY + 14, clientHeight - tip.offsetHeight), 0)}px`;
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
  "]": () => y.zoom(2),
  "[": () => y.zoom(0.5),
  0: () => [x, y].forEach((axis) => axis.zoom(0)),
  n: () => step(1),
  p: () => step(-1),
  Escape: leave,
  ArrowLeft: () => x.pan(-x.length / 4),
  ArrowRight: () => x.pan(x.length / 4),
  ArrowUp: () => y.pan(y.length / 4),
  ArrowDown: () => y.pan(-y.length / 4),
};
for (const button of document.querySelectorAll("[data-key]")) on(button, "click", KEYS[button.dataset.key]);
on(canvas, "dblclick", KEYS[0]);
on(canvas, "keydown", ({ key, ctrlKey, metaKey }) => key in KEYS && !ctrlKey && !metaKey && KEYS[key]());
on(canvas, "wheel", ({ deltaX, deltaY, shiftKey, ctrlKey, metaKey, offsetX, offsetY }) => {
  // By itself, the wheel scrolls the page.
  if (!shiftKey && !ctrlKey && !metaKey) return false;
  const [axis, pixel] = shiftKey ? [y, offsetY] : [x, offsetX];
  return axis.zoom(2 ** (-clamp(deltaY || deltaX, -100, 100) / 200), axis.value(pixel));
});
on(canvas, "pointermove", (event) => {
  if (!event.buttons) return showTip(event) ?? false;
  x.pan(x.value(0) - x.value(event.movementX));
  return y.pan(y.value(0) - y.value(event.movementY));
});
on(canvas, "click", ({ offsetX, offsetY }) => read(describe(offsetX, offsetY)));
on(canvas, "pointerleave", () => true);
on($("process"), "change", ({ target }) => visit({ process: target.value }, null));
on(window, "popstate", showSubject);
on(window, "resize", () => true);
on(matchMedia("(prefers-color-scheme: dark)"), "change", () => true);

$("process").append(...report.plots.map(({ process, pid }) => new Option(`process ${pid}`, process)));
$("process").hidden = report.plots.length < 2;
history.scrollRestoration = location.hash.length > 1 ? "manual" : "auto";
showSubject();
