// The keyboard. It moves `timeline.chosen`, which is a row and the index of an op on it.

function followKeys(timeline) {
  const { chart, spoken, shown } = timeline.parts;
  const busyRows = () => timeline.data.rows.filter((row) => row.start.length);
  const middleOf = ({ row, op }) => (row.start[op] + row.end[op]) / 2;
  const inView = ({ row, op }) => row.end[op] >= timeline.view.from && row.start[op] <= timeline.view.to;
  let column = null; // the time that a run of ups and downs keeps to

  // Chooses an op, and pans as little as brings it into view.
  function go(row, op, time = null) {
    const { from, to } = timeline.view;
    const [start, end] = [row.start[op], Math.min(row.end[op], row.start[op] + to - from)];
    const shift = start < from ? start - from : Math.max(end - to, 0);
    if (shift) timeline.showSpan(from + shift, to + shift);
    timeline.choose({ row, op });
    column = time;
  }

  // The first key chooses the first op in view, and so does one after a pan away from the chosen op.
  function move(onward) {
    const { chosen, view } = timeline;
    if (chosen && inView(chosen)) return onward(chosen);
    const row = chosen?.row ?? busyRows()[0];
    if (row) go(row, Math.min(opsBetween(row, view.from, view.to)[0], row.start.length - 1));
  }

  function along(step) {
    move(({ row, op }) => go(row, clamp(op + step, 0, row.start.length - 1)));
  }

  function across(step) {
    move((chosen) => {
      const rows = busyRows();
      const row = rows[rows.indexOf(chosen.row) + step];
      const time = column ?? middleOf(chosen);
      if (row) go(row, opAt(row, time, Infinity), time);
    });
  }

  function toEnd(last) {
    const row = timeline.chosen?.row ?? busyRows()[0];
    if (row) go(row, last ? row.start.length - 1 : 0);
  }

  function zoom(factor) {
    const { chosen } = timeline;
    timeline.zoom(factor, chosen && inView(chosen) ? middleOf(chosen) : undefined);
  }

  function zoomToOp() {
    move(({ row, op }) => timeline.showSpan(row.start[op] - row.length[op], row.end[op] + row.length[op]));
  }

  const actions = {
    ArrowLeft: (shift) => (shift ? timeline.pan(-0.25) : along(-1)),
    ArrowRight: (shift) => (shift ? timeline.pan(0.25) : along(1)),
    ArrowUp: () => across(-1),
    ArrowDown: () => across(1),
    Home: () => toEnd(false),
    End: () => toEnd(true),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: timeline.showAll,
    Enter: zoomToOp,
    Escape: () => timeline.choose(null),
  };

  chart.onkeydown = (event) => {
    const isHosts = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
    if (isHosts || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    const { chosen, view } = timeline;
    actions[event.key](event.shiftKey);
    if (chosen === timeline.chosen && view !== timeline.view) spoken.textContent = `Showing ${shown.textContent}`;
  };
  chart.onblur = () => timeline.choose(null);
}
