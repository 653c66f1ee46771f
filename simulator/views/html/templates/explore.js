// The timeline's pointer, wheel and buttons.

const element = (id) => document.getElementById(id);
const data = await unpack(element("timeline-data").textContent);
const [canvas, tip, selection] = ["rows", "tip", "selection"].map(element);
const rows = data.groups.flatMap((group) => group.rows);
const height = layOut(data);
const LEAST_SPAN = Math.min(1000, data.end);
const view = {
  from: 0,
  to: data.end,
  left: Math.min(14 + 7 * Math.max(...rows.map((row) => row.title.length)), 170),
  x: (time) => view.left + (time - view.from) / view.pixel,
  time: (x) => view.from + (x - view.left) * view.pixel,
};

function draw() {
  view.right = Math.max(canvas.clientWidth, view.left + 1);
  view.pixel = (view.to - view.from) / (view.right - view.left);
  drawAxis(penFor(element("axis"), view.right, 26), data, view);
  drawRows(penFor(canvas, view.right, height), data, view, element("show-path").checked);
  const ends = [view.from, view.to].map((time) => instant(time, view.pixel));
  element("shown").textContent = ends.join(" to ");
}

function show(from, to) {
  const span = Math.min(Math.max(to - from, LEAST_SPAN), data.end);
  view.from = Math.min(Math.max((from + to - span) / 2, 0), data.end - span);
  view.to = view.from + span;
  tip.hidden = true;
  draw();
}

function zoom(factor, about = (view.from + view.to) / 2) {
  show(about + (view.from - about) * factor, about + (view.to - about) * factor);
}

function pan(share) {
  const shift = share * (view.to - view.from);
  show(view.from + shift, view.to + shift);
}

function point(event) {
  const time = view.time(event.offsetX);
  const row = rows.find((each) => each.top <= event.offsetY && event.offsetY <= each.top + each.height);
  let lines = [];
  if (row && view.from <= time && time <= view.to) {
    const op = opAt(row, time, (row.computes ? 0.5 : 3) * view.pixel);
    lines = op < 0 ? describeIdle(row, time) : describeOp(data, row, op);
    if (lines.length) lines.push(...describeFaults(row.group, time));
  }
  tip.hidden = !lines.length;
  tip.textContent = lines.join("\n");
  const beside = (at, size, room) => Math.max(at + 14 + size > room ? at - 14 - size : at + 14, 0);
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, document.documentElement.clientWidth)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, window.innerHeight)}px`;
}

let anchor = null; // where a drag began
function dragged(event) {
  const ends = [anchor, event.offsetX].map((x) => Math.min(Math.max(x, view.left), view.right));
  return ends.sort((a, b) => a - b);
}

canvas.onpointerdown = (event) => {
  if (event.button) return;
  anchor = event.offsetX;
  canvas.setPointerCapture(event.pointerId);
  point(event); // a finger cannot hover
};
canvas.onpointermove = (event) => {
  if (anchor === null) return point(event);
  const [left, right] = dragged(event);
  Object.assign(selection.style, { left: `${left}px`, width: `${right - left}px` });
  selection.hidden = false;
  tip.hidden = true;
};
canvas.onpointerup = canvas.onpointercancel = (event) => {
  if (anchor === null) return;
  const [left, right] = dragged(event);
  anchor = null;
  selection.hidden = true;
  if (event.type === "pointerup" && right - left > 4) show(view.time(left), view.time(right));
};
canvas.onmouseleave = window.onscroll = () => {
  tip.hidden = true;
};
canvas.addEventListener(
  "wheel",
  (event) => {
    // A plain wheel still scrolls the page. A pinch arrives as a wheel with Ctrl held.
    const sideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (event.ctrlKey || event.metaKey) {
      zoom(Math.exp(Math.min(Math.max(event.deltaY / 100, -0.4), 0.4)), view.time(event.offsetX));
    } else if (sideways) pan((event.deltaX || event.deltaY) / (view.right - view.left));
    else return;
    event.preventDefault();
  },
  { passive: false },
);
canvas.ondblclick = element("reset").onclick = () => show(0, data.end);
element("zoom-in").onclick = () => zoom(0.5);
element("zoom-out").onclick = () => zoom(2);
element("earlier").onclick = () => pan(-0.5);
element("later").onclick = () => pan(0.5);
element("show-path").onchange = window.onresize = draw;
draw();
