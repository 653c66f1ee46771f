// Small helpers for building the page. Text always goes in as text, never as markup.

/** Make an element, as in make("p.note", { title: "x" }, "text"). SVG tags start with "svg:". */
function make(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

function pushButton(text, onclick) {
  return make("button", { type: "button", onclick }, text);
}

function saveFile(name, blob) {
  const href = URL.createObjectURL(blob);
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function capitalized(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
