// The controls, and their state as the text of an address.

/** A slider or a row of buttons, both native so that the keyboard works as everywhere else. */
function controlElement(control, value, onChange) {
  const { name, label, options } = control;
  if (!control.is_slider) return choices(name, label, options.map((o) => [o, o]), value, onChange);
  const shown = make("b", { "aria-hidden": "true" });
  const slider = make("input", { type: "range", name, min: 0, max: options.length - 1 });
  const show = () => {
    shown.textContent = options[slider.value];
    slider.setAttribute("aria-valuetext", options[slider.value]);
  };
  slider.value = options.indexOf(value);
  slider.addEventListener("input", () => (show(), onChange(options[slider.value])));
  show();
  return make("label.pg-slider", {}, make("span", {}, label), shown, slider);
}

/** Radio buttons for [value, text] pairs. In a form of their own, two widgets do not share them. */
function choices(name, label, pairs, value, onChange) {
  const buttons = pairs.map(([each, text]) => {
    const onchange = () => onChange(each);
    const radio = make("input", { type: "radio", name, value: each, checked: each === value, onchange });
    return make("label", {}, radio, make("span", {}, text));
  });
  const group = make("fieldset", {}, make("legend", {}, label), make("div", {}, ...buttons));
  return make("form.pg-choices", { onsubmit: (event) => event.preventDefault() }, group);
}

/** Read "lesson=zero&stage=3&pin.stage=0". What is not offered falls back, and is listed. */
function readState(text, catalogue) {
  const given = new URLSearchParams(text);
  const named = (name) => catalogue.lessons.find((each) => each.name === name);
  const lesson = named(given.get("lesson")) ?? named(catalogue.first);
  const unknown = new Map(given);
  if (given.get("lesson") === lesson.name) unknown.delete("lesson");
  const valuesOf = (prefix) => {
    const values = {};
    for (const { name, options, default: usual } of lesson.controls) {
      const isOffered = options.includes(given.get(prefix + name));
      values[name] = isOffered ? given.get(prefix + name) : usual;
      if (isOffered) unknown.delete(prefix + name);
    }
    return values;
  };
  const isPinned = [...given.keys()].some((key) => key.startsWith("pin."));
  const [values, pin] = [valuesOf(""), isPinned ? valuesOf("pin.") : null];
  return { lesson, values, pin, unknown: [...unknown].map((pair) => pair.join("=")) };
}

function writeState({ lesson, values, pin }) {
  const pinned = Object.entries(pin ?? {}).map(([name, value]) => [`pin.${name}`, value]);
  return String(new URLSearchParams([["lesson", lesson.name], ...Object.entries(values), ...pinned]));
}

/** The settings of a run in words; with `other`, only those in which the two differ. */
function settingsWords(lesson, values, other) {
  return lesson.controls
    .filter(({ name }) => values[name] !== other?.[name])
    .map(({ name, label }) => `${label}: ${values[name]}`)
    .join(" · ");
}
