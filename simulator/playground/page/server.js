// Asks the playground's server for an answer.

const LOST = { cause: "The playground's server does not answer", fix: "run clustersim explore again" };

/** The reply has a message on each line. Aborting closes the connection, which stops the run. */
async function askForAnswer(request, hear, signal) {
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
