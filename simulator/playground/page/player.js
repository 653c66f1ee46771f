// Plays the step: a drawing of the cluster whose GPUs and cables light up as the time moves.

const PLAY_SECONDS = 8;
const DRAWING = { width: 360, margin: 68, row: 42, box: 22 };
const ROW_NAMES = { gpu: "GPUs", nic: "NICs", nvswitch: "NVLink", leaf: "Network", spine: "Spines", gateway: "Gateways" };

/** `onTime` hears of the time that is shown, in seconds, or null when there is none. */
function createPlayer(onTime) {
  let cluster, lights = [], share = null, frame = null;
  const play = pushButton("Play the step", () => (frame === null ? start() : pause()));
  const scrub = make("input", {
    type: "range", name: "time", min: 0, max: 100, step: "any", value: 0, "aria-label": "Time in the step",
    oninput: () => (pause(), seek(scrub.value / 100)),
  });
  const clock = make("b");
  const drawing = make("svg:svg", { role: "img", "aria-label": "The cluster's GPUs, NICs, switches and cables" });
  const note = make("p.pg-quiet");
  const element = make("section.pg-player", { "aria-label": "Player" },
    make("div", {}, play, scrub, clock), drawing, note);

  function start() {
    const from = share === null || share >= 1 ? 0 : share, began = performance.now();
    const advance = () => {
      seek(Math.min(from + (performance.now() - began) / 1000 / PLAY_SECONDS, 1));
      if (share < 1) frame = requestAnimationFrame(advance);
      else stop();
    };
    play.textContent = "Pause";
    advance();
  }

  function pause() {
    cancelAnimationFrame(frame);
    frame = null;
    play.textContent = "Play the step";
  }

  function stop() {
    pause();
    seek(null);
  }

  function seek(to) {
    share = to;
    scrub.value = 100 * (share ?? 0);
    if (!cluster) return;
    const time = share === null ? null : share * cluster.end_s;
    const [scale, unit] = cluster.end_s < 2 ? [1000, "ms"] : [1, "s"];
    const digits = cluster.end_s * scale < 20 ? 2 : cluster.end_s * scale < 200 ? 1 : 0;
    clock.textContent = `${((time ?? 0) * scale).toFixed(digits)} ${unit}`;
    scrub.setAttribute("aria-valuetext", clock.textContent);
    const at = (slots) => (share === null ? null : slots[Math.min(Math.floor(share * slots.length), slots.length - 1)]);
    lights.forEach((light) => light(at));
    onTime(time);
  }

  function show(data) {
    cluster = data;
    element.hidden = !data;
    if (!data) return stop();
    lights = drawCluster(drawing, data);
    const isUsed = data.cables.some((cable) => cable.busy.some(Boolean));
    const cables = isUsed ? "A cable is thicker the busier it is." : "No bytes cross the cables in this run.";
    const faults = [...data.boxes, ...data.cables].some((each) => each.faulty) ? "Red marks a fault." : "";
    note.textContent = `${data.note} A GPU takes the colour of its work. ${cables} ${faults}`;
    seek(share);
  }

  return { element, show, stop };
}

/** Fill the drawing. Returns a function for each light, which takes a picker of the current slot. */
function drawCluster(svg, { rows, boxes, cables, kinds }) {
  const { width, margin, row: pitch, box: height } = DRAWING;
  const y = (row) => (rows.length - 1 - row) * pitch + height / 2 + 3;
  const placed = new Map(boxes.map((box) => {
    const room = (width - margin) / boxes.filter((other) => other.row === box.row).length;
    return [box.name, { ...box, x: margin + box.x * (width - margin), y: y(box.row), room }];
  }));
  const lights = [];
  const wires = cables.flatMap(({ ends, busy, faulty }) => {
    const [a, b] = ends.map((name) => placed.get(name));
    // Where a switch is wide, each cable meets it at a point of its own.
    const meet = (end, other) => end.x + (other.x - end.x) * Math.min(0.5, 1 - other.room / Math.max(end.room, other.room));
    const side = (Math.sign(b.y - a.y) * height) / 2;
    const d = side
      ? `M${meet(a, b)},${a.y + side} L${meet(b, a)},${b.y - side}`
      : `M${a.x},${a.y + height / 2} Q${(a.x + b.x) / 2},${a.y + height + Math.abs(b.x - a.x) / 2} ${b.x},${b.y + height / 2}`;
    const lit = make("svg:path.pg-lit", { d });
    lights.push((at) => (lit.style.strokeWidth = at(busy) ? 1.5 + (at(busy) / 100) * Math.min(5, a.room / 8, b.room / 8) : 0));
    return [make(`svg:path.pg-cable${faulty ? ".pg-faulty" : ""}`, { d }), lit];
  });
  const parts = [...placed.values()].map((box) => {
    const wide = box.doing ? Math.min(box.room - 2, 48) : box.room > 100 ? box.room * 0.55 : Math.min(box.room - 4, 30);
    const shape = make(`svg:rect${box.faulty ? ".pg-faulty" : ""}`, { x: box.x - wide / 2, y: box.y - height / 2, width: wide, height, rx: 4 });
    const text = box.doing && make("svg:text", { x: box.x, y: box.y, "font-size": wide < 20 ? 11 : 14 }, String(box.rank));
    if (box.doing) {
      lights.push((at) => {
        const kind = kinds[at(box.doing)];
        shape.style.fill = kind ? PALETTE.time[kind] : "";
        text.style.fill = !kind ? "" : ["backward", "recompute"].includes(kind) ? "#000" : "#fff";
      });
    }
    return make("svg:g", {}, make("svg:title", {}, box.name), shape, text);
  });
  const titles = rows.map((name, row) => make("svg:text.pg-row", { x: 0, y: y(row) }, ROW_NAMES[name] ?? name.slice(0, 8)));
  const hasArcs = cables.some(({ ends }) => placed.get(ends[0]).row === placed.get(ends[1]).row);
  svg.setAttribute("viewBox", `0 0 ${width} ${y(0) + height / 2 + (hasArcs ? 80 : 3)}`);
  svg.replaceChildren(...wires, ...parts, ...titles);
  return lights;
}
