// The mouse, the wheel and fingers. A mouse drags out a span; one finger pans, and two pinch.

const DRAG_PIXELS = 4; // less is a click or a tap

function followPointer(timeline) {
  const { parts } = timeline;
  const { chart, rows, selection, tip } = parts;
  const xOf = (event) => (event.clientX - rows.getBoundingClientRect().left) / zoomOf(rows);
  const fingers = new Map(); // the x of each
  let grip = null; // the fingers and the view when a finger last came or went
  let anchor = null; // where a drag of the mouse began

  function point(event) {
    const { data, view } = timeline;
    const [x, y] = [xOf(event), (event.clientY - rows.getBoundingClientRect().top) / zoomOf(rows)];
    const time = view.time(x);
    const row = data.rows.find((each) => each.top <= y && y <= each.top + each.height);
    let lines = [];
    if (row && view.from <= time && time <= view.to) {
      const op = opAt(row, time, (row.computes ? 0.5 : 3) * view.pixel);
      lines = op < 0 ? describeIdle(row, time) : describeOp(data, row, op);
      if (lines.length) lines.push(...describeFaults(row.group, time));
    }
    showTip(parts, lines, x, y);
  }

  function dragged(event) {
    const { left, right } = timeline.view;
    return [anchor, xOf(event)].map((x) => clamp(x, left, right)).sort((a, b) => a - b);
  }

  function hand() {
    const [left, right] = [Math.min(...fingers.values()), Math.max(...fingers.values())];
    // Fingers one above the other have no width to speak of, and would zoom without bound.
    return { middle: (left + right) / 2, width: Math.max(right - left, 40) };
  }

  function regrip() {
    grip = { ...hand(), view: timeline.view, moved: false };
  }

  // Keeps the time that was between the fingers between them.
  function moveFingers() {
    const [{ middle, width }, { view }] = [hand(), grip];
    grip.moved ||= fingers.size > 1 || Math.abs(middle - grip.middle) > DRAG_PIXELS;
    if (!grip.moved) return;
    const span = timeline.allowed(((view.to - view.from) * grip.width) / width);
    const from = view.time(grip.middle) - (span * (middle - view.left)) / (view.right - view.left);
    timeline.showSpan(from, from + span);
  }

  chart.onpointerdown = (event) => {
    if (event.button) return;
    timeline.choose(null);
    if (event.pointerType === "touch") {
      fingers.set(event.pointerId, xOf(event));
      regrip();
    } else anchor = xOf(event);
    chart.setPointerCapture(event.pointerId);
    if (fingers.size < 2) point(event); // a finger cannot hover
  };
  chart.onpointermove = (event) => {
    if (fingers.has(event.pointerId)) {
      fingers.set(event.pointerId, xOf(event));
      moveFingers();
    } else if (anchor !== null) {
      const [left, right] = dragged(event);
      place(selection, { left, width: right - left });
      tip.hidden = true;
    } else point(event);
  };
  chart.onpointerup = chart.onpointercancel = (event) => {
    const lifted = event.type === "pointerup"; // or else the page took over, to scroll
    if (!lifted) tip.hidden = true;
    if (fingers.delete(event.pointerId)) return regrip();
    if (anchor === null) return;
    const [left, right] = dragged(event);
    anchor = null;
    selection.hidden = true;
    if (lifted && right - left > DRAG_PIXELS) timeline.showSpan(...[left, right].map(timeline.view.time));
  };
  chart.onpointerleave = (event) => {
    if (event.pointerType !== "touch" && !timeline.chosen) tip.hidden = true;
  };
  chart.ondblclick = timeline.showAll;

  function onWheel(event) {
    const { view } = timeline;
    // A plain wheel still scrolls the page. A pinch on a touchpad arrives as a wheel with Ctrl held.
    if (event.ctrlKey || event.metaKey) {
      timeline.zoom(Math.exp(clamp(event.deltaY / 100, -0.4, 0.4)), view.time(xOf(event)));
    } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      timeline.pan((event.deltaX || event.deltaY) / (view.right - view.left));
    } else return;
    event.preventDefault();
  }
  chart.addEventListener("wheel", onWheel, { passive: false });
}
