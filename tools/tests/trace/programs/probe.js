// Runs after the page's own script, uses the page, and adds what it finds as JSON.
{
  const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
  const range = $("range").value;
  $("reset").click();
  const picture = () => canvas.toDataURL();

  /** The pixels of `band` that have exactly `colour`. */
  const count = (colour, [top, bottom]) => {
    const wanted = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
    const { data } = pen.getImageData(x.first, top, x.last - x.first, bottom - top);
    let pixels = 0;
    for (let at = 0; at < data.length; at += 4) pixels += wanted.every((part, i) => data[at + i] === part);
    return pixels;
  };
  const pixels = {
    host: count(HOST, BANDS.chunks),
    device: count(DEVICES[0], BANDS.chunks),
    faults: count(FAULT, BANDS.chunks),
    kernels: count(KERNEL, BANDS.kernels),
    occupancy: count(DEVICES[0], BANDS.pools),
  };

  const send = (Kind, type, left, top, more) => {
    const box = canvas.getBoundingClientRect();
    canvas.dispatchEvent(new Kind(type, { clientX: box.left + left, clientY: box.top + top, ...more }));
  };
  const [start, , row] = faults[0] ?? [0, 0, 0];
  send(PointerEvent, "pointermove", x.pixel(start), y.pixel(row + 0.5));
  const tip = $("tip").hidden ? "" : $("tip").textContent;

  send(PointerEvent, "click", x.pixel(start), y.pixel(row + 0.5));
  const tapped = $("readout").textContent;

  const fits = (node) => node.scrollWidth <= node.clientWidth && node.scrollHeight <= node.clientHeight;
  const lineHeight = parseFloat(getComputedStyle(document.body).lineHeight);
  send(PointerEvent, "pointermove", x.last - 1, 200);
  const box = $("tip").getBoundingClientRect();
  const wheel = new WheelEvent("wheel", { deltaY: 100, cancelable: true });
  const layout = {
    page: document.documentElement.scrollWidth <= innerWidth,
    findings: fits($("findings")),
    rows: [...document.querySelectorAll("tr")].every((line) => line.offsetHeight < 2 * lineHeight),
    tip: box.width > 0 && box.left >= 0 && box.right <= innerWidth,
    scrolls: canvas.dispatchEvent(wheel),
  };

  const whole = picture();
  const redraws = (gesture) => {
    const before = picture();
    gesture();
    return picture() !== before;
  };
  const redrawn = {
    wheel: redraws(() => send(WheelEvent, "wheel", 600, 200, { deltaY: -100, ctrlKey: true })),
    addresses: redraws(() => send(WheelEvent, "wheel", 600, 200, { deltaY: -100, shiftKey: true })),
    drag: redraws(() => send(PointerEvent, "pointermove", 600, 200, { buttons: 1, movementX: 50 })),
    button: redraws(() => $("zoom-in").click()),
    key: redraws(() => send(KeyboardEvent, "keydown", 0, 0, { key: "ArrowRight" })),
    addressKey: redraws(() => send(KeyboardEvent, "keydown", 0, 0, { key: "]" })),
  };
  $("reset").click();
  const reset = picture() === whole;

  let stepped = "";
  for (let presses = 0; presses < 20; presses++) {
    send(KeyboardEvent, "keydown", 0, 0, { key: "n" });
    stepped += $("readout").textContent;
  }

  const visits = [...document.querySelectorAll(".leads .link")].map((link) => {
    link.click();
    const marks = count(MARK, [0, BANDS.chunks[1]]);
    const visit = { text: link.textContent, marks, hash: location.hash, range: $("range").value };
    $("back").click();
    return { ...visit, returned: document.activeElement === link && picture() === whole };
  });

  rows = rows.map(() => []);
  draw();
  const untouched = count(getComputedStyle(canvas).getPropertyValue("--ink").trim(), BANDS.chunks);

  const found = {
    errors,
    fetching: document.querySelectorAll("[src], [href]").length,
    kinds: texts(".kind"),
    buffers: texts(".buffer"),
    cells: texts("td"),
    thinned: !$("thinned").hidden,
    dark: matchMedia("(prefers-color-scheme: dark)").matches,
    plots: $("process").length,
    range,
    reset,
    layout,
    stepped,
    tapped,
    visits,
    untouched,
    pixels,
    redrawn,
    tip,
  };
  const result = Object.assign(document.createElement("script"), { id: "found", type: "application/json" });
  result.textContent = JSON.stringify(found).replaceAll("<", "\\u003c");
  document.body.append(result);
}
