// Reads what timeline_data.py made, and finds things in it. Times are in nanoseconds.

// The runs as one list of groups of rows. What was passed in is left as it is.
function merged(runs) {
  const groups = runs.flatMap(({ label, data }) =>
    data.groups.map((given) => {
      const group = { ...given, title: [label, given.title].filter(Boolean).join(" · ") };
      group.rows = given.rows.map((row) => withTimes(row, group));
      return group;
    }),
  );
  return {
    groups,
    rows: groups.flatMap((group) => group.rows),
    end: Math.max(1, ...runs.map((run) => run.data.end)),
    kinds: runs[0]?.data.kinds ?? [],
    name: [...new Set(runs.map((run) => run.data.name))].join(", "),
    notes: [...new Set(runs.flatMap((run) => run.data.notes))],
  };
}

function withTimes(row, group) {
  const count = row.gap.length;
  // Transfers on one row may overlap, so `reach` holds the latest end so far.
  const [start, end, reach] = [0, 1, 2].map(() => new Float64Array(count));
  for (let i = 0; i < count; i++) {
    start[i] = (end[i - 1] ?? 0) + row.gap[i];
    end[i] = start[i] + row.length[i];
    reach[i] = Math.max(reach[i - 1] ?? 0, end[i]);
  }
  return { ...row, group, start, end, reach };
}

// What each colour in use stands for, as [the name of the colour, its meaning].
function legendOf(data) {
  const used = new Set();
  for (const row of data.rows) for (const kind of row.names ? [] : row.kind) used.add(kind);
  // Other compute has the forward's colour, and a second swatch of it would tell nothing.
  const placeOf = (name) => data.kinds.findIndex((kind) => kind.name === name);
  if (used.has(placeOf("forward"))) used.delete(placeOf("compute"));
  const entries = data.kinds.filter((_, n) => used.has(n)).map((kind) => [kind.name, kind.label]);
  if (data.rows.length) entries.push(["idle", "idle"]);
  if (data.groups.some((group) => group.faults.length)) entries.push(["fault", "fault"]);
  return entries;
}

function clamp(value, least, most) {
  return Math.min(Math.max(value, least), most);
}

// The first index from which `holds` is true.
function bisect(count, holds) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (holds(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The range of a row's ops that may touch this span of time.
function opsBetween(row, from, to) {
  const count = row.start.length;
  return [bisect(count, (i) => row.reach[i] > from), bisect(count, (i) => row.start[i] >= to)];
}

// The op at this time, or else the nearest within `slack`; -1 if there is none.
function opAt(row, time, slack) {
  const [first, stop] = opsBetween(row, time - slack, time + slack);
  let [best, least] = [-1, slack];
  for (let i = first; i < stop; i++) {
    const distance = Math.max(row.start[i] - time, time - row.end[i], 0);
    if (distance <= least) [best, least] = [i, distance];
  }
  return best;
}

function unitOf(time) {
  return [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => time >= size) ?? [1, "ns"];
}

function duration(time) {
  const [size, unit] = unitOf(time);
  return `${Number((time / size).toPrecision(4))} ${unit}`;
}

// A time, to a precision that tells it from one `within` later.
function instant(time, within, latest = time) {
  const [size, unit] = unitOf(latest);
  const digits = Math.min(Math.max(Math.ceil(Math.log10(size / within) - 1e-9), 0), 9);
  return time ? `${Number((time / size).toFixed(digits))} ${unit}` : "0";
}

function describeOp(data, row, i) {
  const [name, moved] = row.ops[row.op[i]];
  const action = row.actions[row.action[i]];
  const kind = data.kinds[row.kind[i]].name;
  const [start, end] = [row.start[i], row.end[i]];
  const lines = [name, moved];
  if (action) {
    const [phase, stage, microbatch] = action;
    const layer = row.layer[i] < 0 ? "" : `, layer ${row.layer[i]}`;
    lines.push(`${moved ? phase : kind} of microbatch ${microbatch}, stage ${stage}${layer}`);
  }
  lines.push(`${duration(end - start)} from ${instant(start, (end - start) / 100)}${row.names ? "" : `, on rank ${row.number}`}`);
  const path = row.group.path;
  const leg = path[bisect(path.length, (n) => path[n][1] >= end)];
  if (leg && leg[0] <= start && row.group.rows[leg[2]] === row) lines.push("on the critical path");
  return lines.filter(Boolean);
}

function describeIdle(row, time) {
  if (!row.computes || time > row.group.end) return [];
  if (row.stuck !== null && time >= row.stuck) {
    return [row.dead ? "dead" : "stalled", `since ${duration(row.stuck)}, on rank ${row.number}`];
  }
  const next = bisect(row.start.length, (i) => row.start[i] > time);
  const [from, to] = [row.reach[next - 1] ?? 0, row.start[next] ?? row.group.end];
  return ["idle", `${duration(to - from)} from ${instant(from, (to - from) / 100)}, on rank ${row.number}`];
}

function describeFaults(group, time) {
  const active = group.faults.filter(([from, to]) => from <= time && time < to);
  return active.slice(0, 3).map(([, , label]) => `fault: ${label}`);
}
