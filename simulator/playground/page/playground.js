// The playground itself. `host` connects it to the server or to a notebook's kernel:
//   catalogue                  the lessons and their controls
//   run(request, hear, signal) calls `hear` with each message of the reply, until `signal` aborts
//   state(), keep(text, isNewPage) read and store the state; Back returns from a new page

const PATIENCE_MS = 300; // a quicker run shows no progress, so that the page does not flicker

function createPlayground(root, host) {
  let state, now = null, pinned = null, running = null;
  let isCurrent = false; // whether `now` is the run that the controls describe
  const left = new Map(); // each tab's state as it was left

  const tabs = make("nav");
  const lookFor = make("p.pg-look");
  const job = make("p.pg-quiet");
  const controls = make("div.pg-controls");
  const pin = pushButton("Pin this run", () => setPin(pinned ? null : now));
  const savers = [
    pushButton("Save scenario", () => saveFile(`${state.lesson.name}.yaml`, new Blob([now.scenario]))),
    pushButton("Save picture", savePicture),
  ];
  const status = make("div.pg-status", { role: "status" });
  const cards = make("div.pg-cards");
  const check = make("div.pg-check");
  const warnings = make("ul.pg-warnings");
  const timeline = make("div");
  const picture = make("div.pg-picture", {}, cards, check, timeline, warnings);
  const spoken = make("p.pg-spoken", { "aria-live": "polite" });
  const player = createPlayer((time) => view.setTime(time));
  const element = make("div.playground", {},
    tabs,
    lookFor,
    make("div.pg-columns", {},
      make("div.pg-side", {}, make("div.pg-actions", {}, pin, ...savers), controls, job, player.element),
      make("div.pg-main", {}, status, picture)),
    spoken);
  root.append(element);
  const view = createTimeline(timeline);
  timeline.querySelector("[type=checkbox]").checked = false; // the critical path, until it is asked for

  function open(text) {
    if (state) left.set(state.lesson.name, writeState(state));
    state = readState(text, host.catalogue);
    now = pinned = null;
    cards.style.minHeight = "";
    tabs.querySelector(`[value="${state.lesson.name}"]`).checked = true;
    lookFor.textContent = state.lesson.look_for;
    job.textContent = `${state.lesson.job}.`;
    controls.replaceChildren(...state.lesson.controls.map((control) =>
      controlElement(control, state.values[control.name], (value) => {
        state.values[control.name] = value;
        state.unknown = [];
        host.keep(writeState(state));
        update();
      })));
    player.stop();
    view.show([]); // which forgets the zoom
    tell("");
    draw();
    update();
  }

  async function savePicture() {
    const title = `${state.lesson.title} · ${now.step} a step · ${settingsWords(state.lesson, now.values)}`;
    saveFile(`${state.lesson.name}.png`, await view.toPng(pinned ? state.lesson.title : title));
  }

  function setPin(run) {
    [pinned, state.pin] = [run, run && run.values];
    host.keep(writeState(state));
    refit();
  }

  function refit() {
    cards.style.minHeight = "";
    draw();
  }

  /** Ask for the run that the controls describe, in place of any that is under way. */
  async function update() {
    running?.abort();
    const { signal } = (running = new AbortController());
    let progress = { doing: "starting", done: null }, isLong = false;
    const timer = setTimeout(() => signal.aborted || ((isLong = true), report(progress)), PATIENCE_MS);
    const ask = (values) => new Promise((resolve) =>
      host.run({ lesson: state.lesson.name, values }, (message) => {
        if (signal.aborted) return;
        if (!message.progress) return resolve(message);
        progress = message.progress;
        if (isLong) report(progress);
      }, signal));

    element.setAttribute("aria-busy", "true");
    isCurrent = false;
    offerActions();
    if (state.pin && !pinned) {
      pinned = (await ask(state.pin)).answer ?? null;
      if (!pinned) state.unknown.push(`a pinned run with ${settingsWords(state.lesson, state.pin)}`);
      state.pin = pinned && state.pin;
    }
    const { answer, problems } = await ask({ ...state.values });
    clearTimeout(timer);
    if (answer) {
      [now, isCurrent] = [answer, true];
      tell("");
      draw();
      spoken.textContent = `Step time ${now.step}. Peak memory ${now.peak}, ${now.verdict}.`;
    } else {
      tell("pg-problem", ...problems.flatMap(({ cause, fix }) => [
        make("p", {}, make("b", {}, `${cause}.`)),
        fix && make("p", {}, `To fix it, ${fix}.`),
      ]));
    }
    element.setAttribute("aria-busy", "false");
  }

  function report({ doing, done }) {
    const bar = make("progress", { "aria-label": "Progress", value: done ?? false });
    tell("pg-progress", make("p", {}, `${capitalized(doing)}…`), bar);
  }

  /** Say why the picture is not that of the controls, and mark it as old. Without a kind, it is. */
  function tell(kind, ...content) {
    const changed = kind && now && settingsWords(state.lesson, now.values, state.values);
    const old = kind && now && make("p.pg-old-note", {}, `The picture below is old${changed ? ` (${changed})` : ""}.`);
    status.className = `pg-status ${kind}`;
    status.replaceChildren(...[...content, old].filter(Boolean));
    picture.classList.toggle("pg-old", Boolean(kind));
    player.element.classList.toggle("pg-faded", Boolean(kind));
  }

  /** An old picture can be neither pinned nor saved, since the controls describe another run. */
  function offerActions() {
    for (const button of savers) button.disabled = !isCurrent;
    pin.disabled = !isCurrent && !pinned;
    pin.textContent = pinned ? "Unpin" : "Pin this run";
  }

  function draw() {
    picture.style.visibility = now ? "" : "hidden";
    offerActions();
    if (!now) return player.show(null);
    const labelled = (word, run, other) => ({
      label: [word, settingsWords(state.lesson, run.values, other.values)].filter(Boolean).join(" · "),
      data: run.timeline,
    });
    cards.replaceChildren(...figureCards(now, pinned));
    cards.style.minHeight = `${cards.offsetHeight}px`; // so that the timeline does not bob as a slider moves
    check.replaceChildren(...checkLines(now.check));
    const ignored = state.unknown.map((pair) => `The address has ${pair}, which is not offered and was ignored.`);
    warnings.replaceChildren(...[...ignored, ...now.warnings].map((text) => make("li", {}, text)));
    if (state.lesson.name === "scenario") job.textContent = now.layout;
    const runs = pinned ? [labelled("Pinned", pinned, now), labelled("Now", now, pinned)] : [{ data: now.timeline }];
    view.show(runs, { keepZoom: true, fitFrom: element });
    player.show(now.cluster);
  }

  const lessons = host.catalogue.lessons.map(({ name, title }) => [name, title]);
  tabs.append(choices("lesson", "Lesson", lessons, null, (name) => {
    open(left.get(name) ?? `lesson=${name}`);
    host.keep(writeState(state), true);
  }));
  open(host.state());

  return {
    /** Follow a change that was made elsewhere to the stored state. */
    follow: () => host.state() === writeState(state) || open(host.state()),
    refit,
    destroy() {
      running.abort();
      player.stop();
      view.destroy();
      element.remove();
    },
  };
}
