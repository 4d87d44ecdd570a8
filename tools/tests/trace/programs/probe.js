// Runs after the page's own script, uses the page, and adds what it finds as JSON.
{
  const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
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

  const whole = picture();
  const redraws = (gesture) => {
    const before = picture();
    gesture();
    return picture() !== before;
  };
  const redrawn = {
    wheel: redraws(() => send(WheelEvent, "wheel", 600, 200, { deltaY: -100 })),
    addresses: redraws(() => send(WheelEvent, "wheel", 600, 200, { deltaY: -100, shiftKey: true })),
    drag: redraws(() => send(PointerEvent, "pointermove", 600, 200, { buttons: 1, movementX: 50 })),
    button: redraws(() => $("zoom-in").click()),
    key: redraws(() => send(KeyboardEvent, "keydown", 0, 0, { key: "ArrowRight" })),
  };
  $("reset").click();

  const found = {
    errors,
    fetching: document.querySelectorAll("[src], [href]").length,
    kinds: texts(".kind"),
    buffers: texts(".buffer"),
    cells: texts("td"),
    thinned: !$("thinned").hidden,
    reset: picture() === whole,
    pixels,
    redrawn,
    tip,
  };
  const result = Object.assign(document.createElement("script"), { id: "found", type: "application/json" });
  result.textContent = JSON.stringify(found).replaceAll("<", "\\u003c");
  document.body.append(result);
}
