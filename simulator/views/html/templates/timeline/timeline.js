// The timeline's state, and what `createTimeline` returns. component.py joins these files into it.

const LEAST_SPAN = 1000;

function timelineIn(element) {
  const parts = frameIn(element);
  const pathBox = parts.path.querySelector("input");
  const withPath = () => pathBox.checked && !parts.path.hidden;
  // What the pointer and the keys work on.
  const timeline = { parts, data: null, view: null, chosen: null, allowed, showSpan, showAll, zoom, pan, choose };
  let cursorTime = null;

  function allowed(span) {
    return Math.min(Math.max(span, LEAST_SPAN), timeline.data.end);
  }

  function showSpan(from, to) {
    const { data } = timeline;
    const span = allowed(to - from);
    from = clamp((from + to - span) / 2, 0, data.end - span);
    // A hidden timeline keeps its width: JupyterLab hides the page for a moment to switch theme.
    const width = parts.rows.clientWidth || (timeline.view?.right ?? 0);
    const view = (timeline.view = viewOf(data, from, from + span, width));
    data.colours = coloursOf(parts.root, data);
    const axisPen = penFor(parts.axis, view.right, AXIS_PIXELS, data.colours.paper);
    if (data.rows.length) drawAxis(axisPen, data, view);
    drawRows(penFor(parts.rows, view.right, data.height, data.colours.paper), data, view, withPath());
    const ends = [view.from, view.to].map((time) => instant(time, view.pixel));
    parts.shown.textContent = data.rows.length ? ends.join(" to ") : "";
    markChosen();
    markTime();
  }

  function showAll() {
    showSpan(0, timeline.data.end);
  }

  function redraw() {
    showSpan(timeline.view.from, timeline.view.to);
  }

  function zoom(factor, about = (timeline.view.from + timeline.view.to) / 2) {
    const { from, to } = timeline.view;
    factor = allowed((to - from) * factor) / (to - from);
    showSpan(about + (from - about) * factor, about + (to - about) * factor);
  }

  function pan(share) {
    const { from, to } = timeline.view;
    showSpan(from + share * (to - from), to + share * (to - from));
  }

  function details({ row, op }) {
    return [...describeOp(timeline.data, row, op), ...describeFaults(row.group, row.start[op])];
  }

  // Outlines an op, and shows and announces its details. Null lets go of it.
  function choose(chosen) {
    timeline.chosen = chosen;
    const lines = chosen ? [chosen.row.group.title, chosen.row.title, ...details(chosen)] : [];
    parts.spoken.textContent = lines.filter(Boolean).join(". ");
    markChosen();
    if (chosen) parts.chosen.scrollIntoView({ block: "nearest" });
  }

  function markChosen() {
    const { chosen, view } = timeline;
    parts.chosen.hidden = parts.tip.hidden = true;
    if (!chosen) return;
    const { row, op } = chosen;
    if (row.end[op] < view.from || row.start[op] > view.to) return;
    const [left, right] = [row.start[op], row.end[op]].map((time) => clamp(view.x(time), view.left, view.right));
    place(parts.chosen, { left, width: right - left, top: row.top, height: row.height });
    showTip(parts, details(chosen), (left + right) / 2, row.top + row.height / 2, row.height / 2 + 6);
  }

  function markTime() {
    const { view } = timeline;
    parts.cursor.hidden = true;
    if (cursorTime === null || cursorTime < view.from - 1 || cursorTime > view.to + 1) return;
    place(parts.cursor, { left: clamp(view.x(cursorTime) - 1, view.left, view.right - 2) });
  }

  // Draws runs, each a {label, data}, above each other. With keepZoom, a view that was zoomed in stays so.
  // With fitFrom, an element around the timeline, rows shrink so that one window holds its top and them.
  function show(runs, { keepZoom = false, fitFrom = null } = {}) {
    const { view, data: old } = timeline;
    const zoomedIn = old && view.to - view.from < old.end - 1;
    const data = (timeline.data = merged(runs));
    timeline.chosen = null;
    parts.colours.replaceChildren(...legendOf(data).map(legendEntry));
    parts.path.hidden = !data.groups.some((group) => group.path.length);
    parts.notes.textContent = data.notes.join(" ");
    const above = fitFrom && parts.rows.getBoundingClientRect().top - fitFrom.getBoundingClientRect().top;
    data.height = layOut(data, fitFrom ? (window.innerHeight - above) / zoomOf(parts.root) : Infinity);
    if (keepZoom && zoomedIn) showSpan(view.from, view.to);
    else showAll();
  }

  show([]);
  followPointer(timeline);
  followKeys(timeline);
  parts.all.onclick = showAll;
  parts.in.onclick = () => zoom(0.5);
  parts.out.onclick = () => zoom(2);
  parts.earlier.onclick = () => pan(-0.5);
  parts.later.onclick = () => pan(0.5);
  pathBox.onchange = redraw;
  // Whatever changes the theme changes the canvas's CSS colour, which has a transition for this.
  parts.rows.ontransitionend = redraw;
  // Drawing changes sizes, which an observer's own callback must not do.
  const resizes = new ResizeObserver(() =>
    requestAnimationFrame(() => parts.rows.clientWidth !== timeline.view.right && redraw()),
  );
  resizes.observe(parts.root);

  return {
    show,
    setTime(seconds) {
      cursorTime = seconds === null ? null : seconds * 1e9;
      markTime();
    },
    // A saved picture has no window to fit, so its rows have their full height.
    toPng(title = timeline.data.name) {
      const { data, view } = timeline;
      const shownHeight = data.height;
      data.height = layOut(data, Infinity);
      const picture = pictureOf(data, view, title, withPath());
      data.height = layOut(data, shownHeight);
      return picture;
    },
    destroy() {
      resizes.disconnect();
      parts.root.remove();
    },
  };
}
