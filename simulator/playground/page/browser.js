// Starts the playground in a page of its own, which keeps the state in its address.
// `askForAnswer` comes from server.js or from files.js.

const playground = createPlayground(document.querySelector("main"), {
  catalogue: CATALOGUE,
  run: askForAnswer,
  state: () => location.hash.slice(1),
  keep: (text, isNewPage) => history[isNewPage ? "pushState" : "replaceState"](null, "", `#${text}`),
});
addEventListener("hashchange", playground.follow);
addEventListener("resize", playground.refit);
// The timeline can follow the pointer through a zoom only where the browser reports it.
document.body.classList.toggle("pg-zooms", "currentCSSZoom" in document.body);
