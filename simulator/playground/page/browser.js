// Connects the playground to its server. The state is kept in the address.

const LOST = { cause: "The playground's server does not answer", fix: "run clustersim explore again" };

/** The reply has a message on each line. Aborting closes the connection, which stops the run. */
async function runOnServer(request, hear, signal) {
  try {
    const reply = await fetch("run", { method: "POST", body: JSON.stringify(request), signal });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", part; !(part = await reader.read()).done; ) {
      const lines = part.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const message of lines.map((line) => JSON.parse(line))) {
        hear(message);
        if (!message.progress) return;
      }
    }
  } catch (error) {
    if (signal.aborted) return;
  }
  hear({ problems: [LOST] });
}

const playground = createPlayground(document.querySelector("main"), {
  catalogue: CATALOGUE,
  run: runOnServer,
  state: () => location.hash.slice(1),
  keep: (text) => history.replaceState(null, "", `#${text}`),
});
addEventListener("hashchange", playground.follow);
// The timeline can follow the pointer through a zoom only where the browser reports it.
document.body.classList.toggle("pg-zooms", "currentCSSZoom" in document.body);
