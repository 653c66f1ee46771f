// Draws the rows between view.from and view.to, at no more detail than can be seen.

const FONT = "system-ui, Helvetica, Arial, sans-serif";
const OP_PIXELS = 3; // the least mean width at which ops are drawn singly
const PASS_PIXELS = 6; // the same for passes
const GROUP_PIXELS = 16; // of a bar that stands for several passes
const CYCLE = 6; // a steady schedule repeats every two or three passes, so each bar holds the same mix
const MOST_PIXELS = 16000; // of a canvas's height, beyond which browsers leave it blank
const AXIS_PIXELS = 26;
const ROW_PIXELS = [
  { tall: 32, thin: 14, gap: 6, title: 28 },
  { tall: 22, thin: 10, gap: 6, title: 28 },
  { tall: 20, thin: 9, gap: 3, title: 24 },
  { tall: 15, thin: 8, gap: 2, title: 21 },
  { tall: 12, thin: 3, gap: 1, title: 18 },
  { tall: 10, thin: 2, gap: 1, title: 17 },
  { tall: 8, thin: 1, gap: 1, title: 17 },
];
const DRAINED = 55; // the percentage of white in the part of a batch that has ended
const NARROW_PIXELS = 500; // below this, rows have short titles

function variableOf(name) {
  return `--timeline-${name.replaceAll(" ", "-")}`;
}

// The colours that the style sheet gives this element now, by name.
function coloursOf(element, data) {
  const style = getComputedStyle(element);
  const names = ["paper", "ink", "muted", "rule", "idle", "fault", ...data.kinds.map((kind) => kind.name)];
  const read = (name) => style.getPropertyValue(variableOf(name)).trim() || "#808080";
  return Object.fromEntries(names.map((name) => [name, read(name)]));
}

// Where the times between `from` and `to` lie on a picture of this width.
function viewOf(data, from, to, width) {
  const title = (row) => (width < NARROW_PIXELS ? row.title.split(" · ").at(-1) : row.title);
  const letters = Math.max(0, ...data.rows.map((row) => title(row).length * (row.computes ? 1 : 0.8)));
  const left = Math.round(Math.min(14 + 7 * letters, 170, width / 3));
  const right = Math.max(width, left + 1);
  const pixel = (to - from) / (right - left);
  const x = (time) => left + (time - from) / pixel;
  return { from, to, left, right, pixel, title, x, time: (at) => from + (at - left) * pixel };
}

// Gives each group and row its place from the top, and returns the height of them all.
// The rows are the tallest that fit in `room`, or else of a middling height, since the page scrolls anyway.
function layOut(data, room) {
  const ranks = data.rows.filter((row) => row.computes).length;
  const fitting = ROW_PIXELS.slice(ranks <= 8 ? 0 : 1).find((sizes) => placeRows(data, sizes) <= room);
  return placeRows(data, fitting ?? ROW_PIXELS[2]);
}

function placeRows(data, { tall, thin, gap, title }) {
  let y = 0;
  for (const group of data.groups) {
    group.top = y += group.title ? title : 2;
    for (const row of group.rows) {
      row.top = y + (row.computes || row.names ? gap : 1);
      row.height = row.computes ? tall : row.names ? Math.max(thin + 4, 13) : thin;
      y = row.top + row.height;
    }
    group.bottom = y += 2;
  }
  return y;
}

// A page may enlarge the timeline with CSS's zoom. Events and rectangles are then in larger pixels.
function zoomOf(element) {
  return element.currentCSSZoom ?? 1;
}

function penFor(canvas, width, height, paper, scale = (window.devicePixelRatio || 1) * zoomOf(canvas)) {
  scale = Math.min(scale, MOST_PIXELS / height);
  Object.assign(canvas, { width: Math.round(width * scale), height: Math.round(height * scale) });
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.textBaseline = "middle";
  fill(pen, paper, 0, width + 1, 0, height + 1);
  return pen;
}

function fill(pen, colour, left, right, top, height) {
  // On whole pixels, so that neighbours meet without a seam.
  const [from, to] = [left, right].map((x) => Math.round(Math.min(Math.max(x, -10), 1e5)));
  pen.fillStyle = colour;
  pen.fillRect(from, top, Math.max(to - from, 1), height);
}

function write(pen, text, x, y, colour, font, align = "center", room = Infinity) {
  Object.assign(pen, { fillStyle: colour, font: `${font} ${FONT}`, textAlign: align });
  const letters = [...text];
  while (letters.length && pen.measureText(text).width > room) {
    letters.pop();
    text = `${letters.join("")}…`;
  }
  pen.fillText(text, x, y);
}

// A number for an op's colour, which sorts by kind and then by the paleness of its chunk.
function lookOf(data, row, i) {
  const { shaded } = data.kinds[row.kind[i]];
  return 100 * row.kind[i] + (shaded ? Math.round(100 * (row.actions[row.action[i]]?.[3] ?? 0)) : 0);
}

const paints = new Map();
function paintOf(data, look) {
  const hex = data.colours[data.kinds[Math.floor(look / 100)].name];
  const key = hex + look;
  if (!paints.has(key)) {
    const full = hex.match(/\w\w/g).map((c) => parseInt(c, 16));
    const [r, g, b] = full.map((c) => Math.round(c + ((255 - c) * (look % 100)) / 100));
    const ink = 0.299 * r + 0.587 * g + 0.114 * b > 135 ? "#222" : "#fff";
    paints.set(key, { colour: `rgb(${r},${g},${b})`, ink });
  }
  return paints.get(key);
}

// The first of these texts that has room.
function caption(pen, view, texts, ink, left, right, top, height) {
  [left, right] = [Math.max(left, view.left), Math.min(right, view.right)];
  if (right - left < 8 || height < 9) return;
  const font = `${Math.min(11, Math.floor(height) - 1)}px`;
  pen.font = `${font} ${FONT}`;
  const text = texts.find((each) => each && pen.measureText(each).width + 2 <= right - left);
  if (text) write(pen, text, (left + right) / 2, top + height / 2 + 0.5, ink, font);
}

function numberOf(row, i) {
  if (row.group.byLayer) return row.layer[i] < 0 ? "" : `L${row.layer[i]}`;
  return `${row.actions[row.action[i]]?.[2] ?? ""}`;
}

// Generation, its tail and a phase are drawn under their names. Decoding is filled as far as its batch is.
function drawSingle(pen, data, view, row, i) {
  const [name, , label, batch] = row.ops[row.op[i]];
  const [left, end] = [view.x(row.start[i]), view.x(row.end[i])];
  const right = end - (end - left >= 6);
  const [full, pale] = [0, DRAINED].map((shade) => paintOf(data, 100 * row.kind[i] + shade));
  fill(pen, (batch ? pale : full).colour, left, right, row.top, row.height);
  const height = batch ? (row.height * batch) / row.group.batch : 0;
  fill(pen, full.colour, left, right, row.top + row.height - height, height);
  const short = data.kinds[row.kind[i]].name === "tail" && "tail";
  caption(pen, view, [label ?? name, short], full.ink, left, right, row.top, row.height);
}

function drawOp(pen, data, view, row, i) {
  if (data.kinds[row.kind[i]].single) return drawSingle(pen, data, view, row, i);
  const [left, right] = [view.x(row.start[i]), view.x(row.end[i])];
  const { colour, ink } = paintOf(data, lookOf(data, row, i));
  fill(pen, colour, left, right - left >= 6 ? right - 1 : right, row.top, row.height);
  if (right - left < 8) return;
  const [[name, moved], number] = [row.ops[row.op[i]], numberOf(row, i)];
  // A profiled layer has no parts, so its name adds nothing to its number.
  const texts = moved || !number ? [name] : [name !== "layer" && `${number} · ${name}`, number];
  caption(pen, view, texts, ink, left, right, row.top, row.height);
}

// One bar for the ops from `first` up to `stop`, stacked by where their time goes.
function drawCell(pen, data, view, row, first, stop, onePass) {
  // A brief wait after pooled passes is part of their bar, or it would be a stripe.
  const end = !onePass && row.gap[stop] <= PASS_PIXELS * view.pixel ? row.start[stop] : row.end[stop - 1];
  const [left, right] = [view.x(row.start[first]), view.x(end)];
  const bands = new Map();
  for (let i = first; i < stop; i++) {
    const look = onePass ? lookOf(data, row, i) : 100 * row.kind[i];
    if (!bands.has(look)) bands.set(look, { time: 0, op: i });
    bands.get(look).time += row.length[i];
  }
  let y = row.top + row.height;
  for (const [look, { time, op }] of [...bands].sort(([a], [b]) => a - b)) {
    const height = (row.height * time) / (end - row.start[first]);
    const { colour, ink } = paintOf(data, look);
    fill(pen, colour, left, onePass && right - left >= 8 ? right - 1 : right, (y -= height), height);
    if (onePass && !row.group.byLayer && !row.ops[row.op[op]][1]) {
      caption(pen, view, [numberOf(row, op)], ink, left, right, y, height);
    }
  }
}

function drawComputing(pen, data, view, row, passesABar) {
  fill(pen, data.colours.idle, view.x(0), view.x(row.group.end), row.top, row.height);
  const [first, stop] = opsBetween(row, view.from, view.to);
  for (let from = first, passes = 0, i = first + 1; i <= stop; i++) {
    if (!passesABar || data.kinds[row.kind[i - 1]].single) {
      drawOp(pen, data, view, row, i - 1);
      from = i;
      continue;
    }
    // Outside passes, a run of one kind is a bar by itself.
    const outside = row.step[i] < 0 || row.step[i - 1] < 0;
    const apart = row.step[i] !== row.step[i - 1] || (outside && row.kind[i] !== row.kind[i - 1]);
    passes += apart;
    if (i === stop || passes === passesABar || (apart && outside) || row.gap[i] > (passesABar > 1 ? PASS_PIXELS : 2) * view.pixel) {
      drawCell(pen, data, view, row, from, i, passesABar === 1);
      [from, passes] = [i, 0];
    }
  }
  if (row.stuck !== null && row.stuck < view.to) {
    const [left, right] = [view.x(row.stuck), view.x(row.group.end)];
    fill(pen, data.colours.fault + (row.dead ? "" : "30"), left, right, row.top, row.height);
    const [text, ink] = row.dead ? ["dead", data.colours.paper] : ["stalled", data.colours.fault];
    caption(pen, view, [text], ink, left, right, row.top, row.height);
  }
}

// Transfers under a pixel wide are pooled into a line, thicker where they fill more of the time.
function drawTransfers(pen, data, view, row) {
  const [first, stop] = opsBetween(row, view.from, view.to);
  const slot = 4 * view.pixel;
  const crowded = stop - first > (view.to - view.from) / slot / 3;
  const pools = new Map();
  for (let i = first; i < stop; i++) {
    if (crowded && row.length[i] < view.pixel) {
      const key = Math.floor(row.start[i] / slot) * data.kinds.length + row.kind[i];
      pools.set(key, (pools.get(key) ?? 0) + row.length[i]);
    } else drawOp(pen, data, view, row, i);
  }
  for (const [key, time] of pools) {
    const from = Math.floor(key / data.kinds.length) * slot;
    const height = row.height * Math.min(Math.max(time / slot, 0.12), 1);
    const colour = data.colours[data.kinds[key % data.kinds.length].name];
    fill(pen, colour, view.x(from), view.x(from + slot), row.top + (row.height - height) / 2, height);
  }
}

// How many passes it takes to make a bar that can be seen; 0 if single ops do.
function detailOf(data, group, view) {
  let [ops, passes, time] = [0, 0, 0];
  for (const row of group.rows.filter((each) => each.computes)) {
    const [first, stop] = opsBetween(row, view.from, view.to);
    for (let i = first; i < stop; i++) {
      if (data.kinds[row.kind[i]].single) continue;
      ops++;
      time += row.length[i];
      passes += i === first || row.step[i] !== row.step[i - 1];
    }
  }
  const pixels = time / view.pixel;
  if (pixels >= OP_PIXELS * ops) return 0;
  return pixels >= PASS_PIXELS * passes ? 1 : CYCLE * Math.ceil((GROUP_PIXELS * passes) / pixels / CYCLE);
}

function drawPath(pen, data, view, group) {
  const [along, across] = [new Path2D(), new Path2D()];
  const x = (time) => Math.min(Math.max(view.x(time), -10), view.right + 10);
  let last = null;
  for (let [from, to, place] of group.path) {
    if (to < view.from || from > view.to) continue;
    // A brief transfer stays on its rank's computing row, or the line would be all detours.
    while (to - from < 4 * view.pixel && !group.rows[place].computes) place--;
    const row = group.rows[place];
    const y = Math.round(row.top + row.height * (row.computes ? 0.85 : 1));
    const joins = last?.to === from;
    if (joins && last.y !== y) {
      across.moveTo(x(from), last.y);
      across.lineTo(x(from), y);
    }
    if (!joins || last.y !== y) along.moveTo(x(from), y);
    along.lineTo(x(to), y);
    last = { to, y };
  }
  for (const [path, lineWidth, strokeStyle] of [
    [along, 4, data.colours.paper],
    [along, 2, data.colours.ink],
    [across, 0.8, data.colours.ink],
  ]) {
    Object.assign(pen, { lineWidth, strokeStyle }).stroke(path);
  }
}

function drawFaults(pen, data, view, group) {
  for (const [from, to] of group.faults) {
    if (to <= view.from || from >= view.to) continue;
    fill(pen, data.colours.fault, view.x(from), view.x(to), group.top, 3);
    for (const time of [from, to].filter((each) => each > 0 && each < group.end)) {
      fill(pen, data.colours.fault, view.x(time), view.x(time), group.top, group.bottom - group.top);
    }
  }
}

function drawRows(pen, data, view, withPath) {
  const { ink, muted, fault } = data.colours;
  for (const group of data.groups) {
    write(pen, group.title, 4, group.top - 8, ink, "bold 13px", "left", view.right - 4);
    for (const row of group.rows.filter(({ height }) => height >= 8)) {
      const font = row.computes ? `${row.faulty ? "bold " : ""}${Math.min(12, row.height + 1)}px` : "10px";
      const colour = row.faulty ? fault : row.computes ? ink : muted;
      write(pen, view.title(row), view.left - 6, row.top + row.height / 2, colour, font, "right", view.left - 6);
    }
    pen.save();
    pen.beginPath();
    pen.rect(view.left, group.top, view.right - view.left, group.bottom - group.top);
    pen.clip();
    const passesABar = detailOf(data, group, view);
    for (const row of group.rows) {
      if (row.computes) drawComputing(pen, data, view, row, passesABar);
      else drawTransfers(pen, data, view, row);
    }
    if (withPath) drawPath(pen, data, view, group);
    drawFaults(pen, data, view, group);
    pen.restore();
  }
}

function drawAxis(pen, data, view) {
  const rough = (view.right < NARROW_PIXELS ? 48 : 80) * view.pixel;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((each) => each * power >= rough) * power, 1);
  fill(pen, data.colours.rule, view.left, view.right, 25, 1);
  for (let n = Math.ceil(view.from / step), free = 0; n * step <= view.to; n++) {
    const x = view.x(n * step);
    fill(pen, data.colours.muted, x, x, 21, 5);
    const text = instant(n * step, step, view.to);
    pen.font = `12px ${FONT}`;
    const half = pen.measureText(text).width / 2;
    const middle = Math.min(x, view.right - half);
    if (middle - half < free) continue;
    write(pen, text, middle, 13, data.colours.ink, "12px");
    free = middle + half + 6;
  }
}
