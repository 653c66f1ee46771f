// What is in view as a PNG, with a title, a legend and the notes.

const MARGIN_PIXELS = 16;
const LINE_PIXELS = 18;
const LEAST_PICTURE_PIXELS = 900;

// Sets items of these widths in lines, and returns the x and the line of each.
function flow(widths, room) {
  let [x, line] = [0, 0];
  return widths.map((width) => {
    if (x && x + width > room) [x, line] = [0, line + 1];
    x += width;
    return [x - width, line];
  });
}

function pictureOf(data, shown, title, withPath) {
  const canvas = document.createElement("canvas");
  const view = viewOf(data, shown.from, shown.to, Math.max(shown.right, LEAST_PICTURE_PIXELS));
  const { paper, ink, muted } = data.colours;
  const ruler = Object.assign(canvas.getContext("2d"), { font: `12px ${FONT}` });
  const entries = [...legendOf(data), ...(withPath ? [["ink", "critical path"]] : [])];
  const words = data.notes.flatMap((note) => note.split(" "));
  const entryPlaces = flow(entries.map(([, text]) => ruler.measureText(text).width + 36), view.right);
  const wordPlaces = flow(words.map((word) => ruler.measureText(`${word} `).width), view.right);
  const depth = (places) => LINE_PIXELS * ((places.at(-1)?.[1] ?? -1) + 1);
  const height = 26 + depth(entryPlaces) + AXIS_PIXELS + data.height + depth(wordPlaces);

  const pen = penFor(canvas, view.right + 2 * MARGIN_PIXELS, height + 2 * MARGIN_PIXELS, paper, 2);
  pen.translate(MARGIN_PIXELS, MARGIN_PIXELS);
  write(pen, title, 0, 8, ink, "bold 16px", "left", view.right);
  pen.translate(0, 26);
  entries.forEach(([name, text], n) => {
    const [x, y] = [entryPlaces[n][0], LINE_PIXELS * entryPlaces[n][1] + 7];
    const thickness = name === "ink" ? 2 : 10;
    fill(pen, data.colours[name], x, x + 14, y - thickness / 2, thickness);
    write(pen, text, x + 20, y, ink, "12px", "left");
  });
  pen.translate(0, depth(entryPlaces));
  drawAxis(pen, data, view);
  pen.translate(0, AXIS_PIXELS);
  drawRows(pen, data, view, withPath);
  pen.translate(0, data.height + 14);
  wordPlaces.forEach(([x, line], n) => write(pen, words[n], x, LINE_PIXELS * line, muted, "12px", "left"));
  return new Promise((resolve) => canvas.toBlob(resolve, "image/png"));
}
