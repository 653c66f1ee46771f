// Connects the playground to a notebook's kernel, which also keeps the state.

function renderPlayground({ model, el }) {
  const view = Math.random().toString(36).slice(2); // every view of a widget hears every reply
  let number = 0, listener = () => {};
  const onMessage = (reply) => reply.view === view && reply.number === number && listener(reply.message);
  model.on("msg:custom", onMessage);

  // JupyterLab takes the arrow keys for itself, unless the focused element itself says otherwise.
  el.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = "true"));

  const playground = createPlayground(el, {
    catalogue: model.get("_catalogue"),
    run(request, hear) {
      listener = hear;
      model.send({ view, number: ++number, request });
      hear({ progress: { doing: "waiting for the kernel", done: null } });
    },
    state: () => model.get("_state"),
    keep(text) {
      model.set("_state", text);
      model.save_changes();
    },
  });
  model.on("change:_state", playground.follow);

  return () => {
    model.off("msg:custom", onMessage);
    model.off("change:_state", playground.follow);
    playground.destroy();
    model.send({ view, number: ++number });
  };
}

export default { render: renderPlayground };
