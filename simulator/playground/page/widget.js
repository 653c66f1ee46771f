// Connects the playground to a notebook's kernel, which also keeps the state.

const NO_KERNEL = { problems: [{ cause: "The kernel has stopped or restarted", fix: "run this cell again" }] };

function renderPlayground({ model, el }) {
  const view = Math.random().toString(36).slice(2); // every view of a widget hears every reply
  let number = 0, listener = () => {};
  const onMessage = (reply) => reply.view === view && reply.number === number && listener(reply.message);
  model.on("msg:custom", onMessage);

  // A request that is under way when the kernel goes would never be answered.
  const onKernelLost = () => listener(NO_KERNEL);
  model.on("comm_live_update comm:close", onKernelLost);

  function send(content) {
    try {
      model.send({ view, number: ++number, ...content });
    } catch {
      onKernelLost(); // the channel to a kernel that has gone is closed
    }
  }

  keepPlainKeys(el);

  const playground = createPlayground(el, {
    catalogue: model.get("_catalogue"),
    run(request, hear) {
      listener = hear;
      hear({ progress: { doing: "waiting for the kernel", done: null } });
      send({ request });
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
    model.off("comm_live_update comm:close", onKernelLost);
    playground.destroy();
    send({});
  };
}

export default { render: renderPlayground };
