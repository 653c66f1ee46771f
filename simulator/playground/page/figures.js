// The two cards above the timeline: the step's time, and the fullest GPU's memory.

function figureCards(now, pinned) {
  const runs = pinned ? [pinned, now] : [now];
  const longest = Math.max(...runs.map((run) => run.step_time_s));
  const most = Math.max(...runs.flatMap((run) => [run.peak_memory_bytes, run.usable_memory_bytes ?? 0]));
  const timeColour = (key) => PALETTE.time[key];
  const memoryColour = (key) => PALETTE.memory[key];
  const timeBar = (run) => stackedBar(run.time, run.step_time_s / longest, timeColour);
  const memoryBar = (run) =>
    stackedBar(run.memory, run.peak_memory_bytes / most, memoryColour, run.usable_memory_bytes / most);
  const bars = (bar, text) =>
    make("div.pg-bars", {}, ...runs.flatMap((run, isNow) => [
      pinned && make("span", {}, isNow ? "Now" : `Pinned, ${text(run)}`),
      bar(run),
    ]));

  const time = make("section.pg-card", { "aria-label": "Time" },
    make("div.pg-numbers", {},
      largeFigure("step", "Step time", now.step, pinned && change(now, pinned)),
      now.focus && largeFigure("focus", capitalized(now.focus.name), now.focus.share, pinned && `was ${pinned.focus.share}`),
      now.healthy && largeFigure("healthy", "Without faults", now.healthy)),
    now.range && make("p.pg-range", {}, `The step takes ${now.range}.`),
    bars(timeBar, (run) => run.step),
    shareKey(now.time, pinned?.time, timeColour));
  const memory = make("section.pg-card", { "aria-label": "Memory" },
    make("div.pg-numbers", {},
      largeFigure("peak", "Peak memory of a GPU", now.peak, make(`span.pg-${now.tone}`, {}, now.verdict))),
    bars(memoryBar, (run) => run.peak),
    shareKey(now.memory, pinned?.memory, memoryColour));
  return [time, memory];
}

/** A lesson's formula beside the simulated figure, and its sentence on this setting. */
function checkLines(check) {
  if (!check) return [];
  const simulated = make(`b.pg-${check.agrees ? "good" : "doubtful"}`, {}, `simulated: ${check.simulated}`);
  return [make("p", {}, make("b", {}, `${check.formula};`), " ", simulated), make("p", {}, check.why)];
}

function largeFigure(name, label, text, remark) {
  return make(`p.pg-number.pg-${name}`, {}, make("span", {}, label), make("b", {}, text), remark && make("small", {}, remark));
}

function change(now, pinned) {
  const ratio = now.step_time_s / pinned.step_time_s;
  if (!now.time.length || !pinned.time.length || Math.abs(ratio - 1) < 0.0005) return "";
  return `${ratio < 1 ? "−" : "+"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;
}

/** `length` and `limit` are shares of the bar's room. A box is drawn up to the limit. */
function stackedBar(shares, length, colourOf, limit) {
  const parts = shares.map(({ key, name, amount, share }) =>
    make("i", { title: `${name}: ${amount}`, style: `width: ${100 * share * length}%; background: ${colourOf(key)}` }));
  const mark = limit > 0 && make("u", { style: `width: ${100 * limit}%` });
  return make("div.pg-bar", { "aria-hidden": "true" }, ...parts, mark);
}

/** The amounts are the present run's. A colour that only the pinned run's bar has is named too. */
function shareKey(shares, pinnedShares = [], colourOf) {
  const gone = pinnedShares.filter(({ key }) => !shares.some((share) => share.key === key));
  const entries = [...shares, ...gone.map((share) => ({ ...share, amount: "none" }))].map(({ key, name, amount }) =>
    make("li", {}, make("i", { style: `background: ${colourOf(key)}` }), `${name} `, make("b", {}, amount)));
  return make("ul.pg-key", {}, ...entries);
}
