// Asks a static site for an answer. Only a script can be loaded by a page that was opened from a file.

const LOST = {
  cause: "This setting's file did not load",
  fix: "check the connection and reload the page, which needs its answers folder beside it",
};

async function askForAnswer({ lesson, values }, hear) {
  const { controls } = CATALOGUE.lessons.find(({ name }) => name === lesson);
  const places = controls.map(({ name, options }) => options.indexOf(values[name]));
  const script = make("script", { src: `answers/${[lesson, ...places].join("-")}.js` });
  hear({ progress: { doing: "loading", done: null } });
  await new Promise((resolve) => {
    script.onload = script.onerror = resolve;
    document.head.append(script);
  });
  script.remove();
  const reply = await unpacked(script.reply).catch(() => null);
  // A browser may still hold the page of an earlier site, whose controls had other values.
  const isRight = reply && controls.every(({ name }) => reply.values[name] === values[name]);
  hear(isRight ? reply : { problems: [LOST] });
}

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}
