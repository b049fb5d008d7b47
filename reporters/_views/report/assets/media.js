// Images, audio, tables and text, under a slider.

// Between the pictures of a batch, in its PNG.
const GAP = 2;
const urlOf = (frame) => `data:${frame.type};base64,${base64Of(frame.chunk)}`;

async function showImage(target, frame) {
  const image = element("img", { src: urlOf(frame), alt: "" });
  await image.decode();
  const figure = (picture, caption) => element("figure", {}, picture, element("figcaption", {}, caption ?? ""));
  if (frame.shape.length < 4) {
    const scale = Math.floor(256 / Math.max(image.naturalWidth, image.naturalHeight));
    if (scale > 1) Object.assign(image, { className: "small", width: scale * image.naturalWidth });
    return target.replaceChildren(figure(image, frame.caption));
  }
  const [count, height, width] = frame.shape;
  const columns = Math.ceil(Math.sqrt(count));
  const captions = Array.isArray(frame.caption) ? frame.caption : [];
  const batch = element("div", { className: "batch" });
  const side = Math.min(Math.max(width, captions.length ? 80 : 56), 160);
  batch.style.gridTemplateColumns = `repeat(auto-fill, minmax(${side}px, 1fr))`;
  for (let i = 0; i < count; i++) {
    const canvas = element("canvas", { width, height, className: width < side ? "small" : "" });
    canvas.getContext("2d").drawImage(image, -(i % columns) * (width + GAP), -Math.floor(i / columns) * (height + GAP));
    batch.append(figure(canvas, captions[i]));
  }
  target.replaceChildren(figure(batch, captions.length ? "" : frame.caption));
}

function tableChart(target, { names, columns, chart }) {
  const numbers = (cells) => cells.map((cell) => (cell === "" ? NaN : Number(cell)));
  if (chart === "line") {
    const tip = ({ pointNumber }) => names.slice(0, 8).map((name, c) => `${name}: ${columns[c][pointNumber]}`);
    const mode = columns[0].length <= 30 ? "lines+markers" : "lines";
    const line = trace(
      { x: numbers(columns[0]), y: numbers(columns[1]), mode, line: { color: COLORS[0], width: 1.6 } },
      tip,
    );
    const layout = layoutOf(
      target,
      { title: names[0], fixedrange: true },
      { title: { text: asLabel(names[1], 40) }, fixedrange: true },
    );
    return plot(target, [line], layout);
  }
  const [labels, ...cells] = columns;
  const z = labels.map((_, r) => numbers(cells.map((column) => column[r])));
  const ticks = (texts) => {
    const tickvals = spread([...texts.keys()], 20);
    return {
      tickvals,
      ticktext: tickvals.map((i) => asLabel(texts[i], 12)),
      showgrid: false,
      fixedrange: true,
      automargin: true,
    };
  };
  const tip = ({ pointNumber: [r, c] }) => [`${names[0]}: ${labels[r]}`, `${names[c + 1]}: ${cells[c][r]}`];
  const isRoomy = cells.length * 24 < target.clientWidth - 100 && labels.length <= 20;
  const map = {
    type: "heatmap",
    mode: undefined,
    z,
    colorscale: [
      [0, "#f4f8fd"],
      [1, "#123f8c"],
    ],
    showscale: !isRoomy,
    colorbar: COLOR_BAR,
  };
  const yaxis = { ...ticks(labels), range: [labels.length - 0.5, -0.5], title: { text: asLabel(names[0], 40) } };
  const layout = layoutOf(target, { ...ticks(names.slice(1)), title: "", showline: false }, yaxis);
  const texttemplate = z.flat().every(Number.isInteger) ? "%{z:d}" : "%{z:.2~r}";
  return plot(target, [trace({ ...map, ...(isRoomy && { texttemplate }) }, tip)], layout);
}

async function showTable(target, frame) {
  const table = await chunk(frame.chunk);
  const rows = (table.columns[0] ?? []).map((_, r) =>
    table.columns.map((cells, c) => [
      cells[r],
      table.numeric[c] && cells[r] && Number.isFinite(Number(cells[r])) ? Number(cells[r]) : null,
    ]),
  );
  const cells = sortableTable(table.names, rows);
  if (!table.chart) return target.replaceChildren(cells);
  const chart = element("div", { className: "chart" });
  target.replaceChildren(chart, element("details", {}, element("summary", {}, "Table"), cells));
  await tableChart(chart, table);
}

const SHOW = {
  image: showImage,
  table: showTable,
  audio: (target, frame) => target.replaceChildren(element("audio", { controls: true, src: urlOf(frame) })),
  text: async (target, frame) => target.replaceChildren(element("pre", {}, await chunk(frame.chunk))),
  note: (target, frame) => target.replaceChildren(element("p", { className: "note" }, frame.text)),
};

async function drawMedia(card, runs) {
  if (!card.slider) {
    const oninput = () => {
      card.step = card.frames[card.slider.value].step;
      redraw([card]);
    };
    card.slider = element("input", { type: "range", min: 0, ariaLabel: "Step", oninput });
    card.position = element("output");
    card.chart.before(element("div", { className: "slider" }, card.position, card.slider));
    card.chart.className = "frame";
  }
  const { frames = [], count } = chosenRun(card, runs) ?? {};
  card.frames = frames;
  // Another run is shown at the same step, or the latest before it.
  const index = Math.max(
    0,
    frames.findLastIndex(({ step }) => step <= (card.step ?? Infinity)),
  );
  const frame = frames[index];
  Object.assign(card.slider, { max: frames.length - 1, hidden: frames.length < 2 }).value = index;
  card.position.value = frame ? `step ${numberText(frame.step)}` : "";
  card.say(count > frames.length && `${numberText(frames.length)} of ${counted(count, "step")} are in this report.`);
  // A sound goes on playing while other controls are used.
  if (frame === card.frame && card.width === card.chart.offsetWidth) return;
  Object.assign(card, { frame, width: card.chart.offsetWidth });
  card.chart.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
  await (frame ? SHOW[frame.kind](card.chart, frame) : card.chart.replaceChildren());
}
