// The timeline's elements. Nothing from a run is ever read as HTML.

const FRAME = `
<div class="tl-controls">
  <div class="tl-legend">
    <span class="tl-colours"></span>
    <label class="tl-path"><input type="checkbox" checked><i></i>critical path</label>
  </div>
  <div class="tl-buttons">
    <button type="button" class="tl-earlier" aria-label="Earlier">←</button>
    <button type="button" class="tl-later" aria-label="Later">→</button>
    <button type="button" class="tl-out" aria-label="Zoom out">−</button>
    <button type="button" class="tl-in" aria-label="Zoom in">+</button>
    <button type="button" class="tl-all">Show all</button>
    <span class="tl-shown"></span>
    <span class="tl-hint">Point at an op, or use the arrow keys. Drag to zoom.</span>
  </div>
  <canvas class="tl-axis" aria-hidden="true"></canvas>
</div>
<div class="tl-chart" tabindex="0" role="application" aria-roledescription="timeline"
  aria-label="Each rank's ops over time. Arrow keys move between ops and rows. Plus and minus zoom.">
  <canvas class="tl-rows" aria-hidden="true"></canvas>
  <div class="tl-selection" hidden></div>
  <div class="tl-chosen" hidden></div>
  <div class="tl-cursor" hidden></div>
</div>
<div class="tl-tip" aria-hidden="true" hidden></div>
<div class="tl-spoken" role="status"></div>
<p class="tl-notes"></p>
<details>
  <summary>How to read it and move around</summary>
  <p>A tall row is a rank's computing stream, and the thin rows under it run at the same time.
  Numbers are microbatches, or layers after an L, and later chunks are paler.
  Where ops are too brief to draw, a bar is stacked by share of time.
  Generation is filled to the size of its batch, which drains as responses end.</p>
  <p><b>Keys:</b> ← and → go from op to op, ↑ and ↓ from row to row, and Home and End to a row's ends.
  Shift with ← or → pans. + and − zoom, Enter zooms to the op, 0 shows all, and Esc hides the details.</p>
  <p><b>Mouse:</b> drag to zoom, or scroll with Ctrl held. Double-click to show all.
  <b>Touch:</b> tap an op, drag to pan, and pinch to zoom.</p>
</details>`;

// Adds the frame to `element`, and returns its parts by name: "tl-tip" is `tip`.
function frameIn(element) {
  const root = document.createElement("div");
  root.className = "clustersim-timeline";
  root.innerHTML = FRAME;
  element.append(root);
  const parts = [...root.querySelectorAll("[class]")].map((part) => [part.className.slice(3), part]);
  return { root, ...Object.fromEntries(parts) };
}

function legendEntry([name, meaning]) {
  const [entry, swatch] = ["span", "i"].map((tag) => document.createElement(tag));
  swatch.style.background = `var(${variableOf(name)})`;
  entry.append(swatch, meaning);
  return entry;
}

function place(element, pixels) {
  for (const [side, value] of Object.entries(pixels)) element.style[side] = `${value}px`;
  element.hidden = false;
}

// Shows these lines beside a point on the rows. They stay inside the frame, since notebooks clip it.
function showTip({ root, rows, tip }, lines, x, y, clearance = 14) {
  tip.hidden = !lines.length;
  if (tip.hidden) return;
  tip.textContent = lines.join("\n");
  const [frame, chart] = [root, rows].map((each) => each.getBoundingClientRect());
  const [width, height] = [tip.offsetWidth, tip.offsetHeight];
  const floor = Math.min(frame.bottom, window.innerHeight);
  const fitsBelow = chart.top + (y + clearance + height) * zoomOf(root) <= floor;
  const top = (chart.top - frame.top) / zoomOf(root) + y + (fitsBelow ? clearance : -clearance - height);
  const left = x + 14 + width <= root.clientWidth ? x + 14 : x - 14 - width;
  place(tip, { left: Math.max(left, 0), top: Math.max(top, 0) });
}
