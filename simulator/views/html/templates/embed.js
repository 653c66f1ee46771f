// Turns each still timeline in the page into a live one, from the data packed beside it.
for (const holder of document.querySelectorAll(".clustersim-embedded:not([data-live])")) {
  const packed = holder.querySelector("script[type='text/plain']");
  if (!packed) continue; // an untrusted notebook has lost it, and keeps the still picture
  holder.dataset.live = "true";
  const bytes = Uint8Array.from(atob(packed.textContent), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  new Response(stream).json().then((data) => {
    holder.replaceChildren();
    createTimeline(holder).show([{ data }]);
  });
}
