// Layers by step, and histograms over time.

const COLUMNS = 150;
const COLOR_BAR = { thickness: 10, outlinewidth: 0, xpad: 4, ypad: 0, exponentformat: "e", nticks: 5 };

// Returns for each column the index of the point that it shows, or -1: one that is not finite, else the one that is
// furthest from zero, else the nearest between the curve's ends.
function cellsOf({ x, y }, low, high) {
  const cells = new Int32Array(COLUMNS).fill(-1);
  const columnOf = (i) => Math.floor(((toAxis(x[i]) - low) / (high - low)) * COLUMNS);
  for (let i = 0; i < x.length; i++) {
    const column = columnOf(i);
    if (!(column >= 0 && column < COLUMNS)) continue;
    const held = cells[column];
    if (held < 0 || (!Number.isNaN(y[held]) && !(Math.abs(y[i]) <= Math.abs(y[held])))) cells[column] = i;
  }
  for (let i = 1; i < x.length; i++) {
    const [left, right] = [columnOf(i - 1), columnOf(i)];
    for (let column = Math.max(0, left + 1); column < Math.min(right, COLUMNS); column++) {
      if (cells[column] < 0) cells[column] = column - left < right - column ? i - 1 : i;
    }
  }
  return Array.from(cells);
}

// Sizes that span decades are coloured by their logarithm, and a zero among them as the least.
function colorScaleOf(values) {
  let [low, high, least] = [Infinity, -Infinity, Infinity];
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
    if (value > 0 && value < least) least = value;
  }
  if (low >= 0 && least < high && (view.logY ?? spansDecades(values))) {
    // A few sizes near zero, such as the gradients of attention's key biases, would leave one colour for the rest.
    const sizes = Float64Array.from(values.filter((value) => value > 0)).sort();
    const floor = sizes[Math.floor(sizes.length / 10)] / 10;
    const isCut = floor > 10 * least;
    if (isCut) least = floor;
    const [zmin, zmax] = [Math.log10(least), Math.log10(high)];
    const tickvals = [0, 1, 2, 3].map((i) => zmin + ((zmax - zmin) * i) / 3);
    const ticktext = tickvals.map((z) => numberText(Number((10 ** z).toPrecision(2)), 2));
    const labels = ticktext.map((text, i) => (tickvals[i] >= 5 ? (10 ** tickvals[i]).toExponential(0) : text));
    if (isCut) labels[0] = `≤${labels[0]}`;
    return {
      convert: (value) => Math.log10(Math.max(value, least)),
      zmin,
      zmax,
      colorbar: { ...COLOR_BAR, tickvals, ticktext: labels },
    };
  }
  return { convert: (value) => value, colorbar: COLOR_BAR, ...(low < high && { zmin: low, zmax: high }) };
}

// While some path is too long, drops a first or last part that they all have, such as the model's name.
function withoutSharedEnds(paths, width) {
  let parts = paths.map((path) => path.split("/"));
  const canDrop = (end) =>
    parts.some((own) => own.join("/").length > width) &&
    parts.every((own) => own.length > 1 && own.at(end) === parts[0].at(end));
  while (canDrop(0)) parts = parts.map((own) => own.slice(1));
  while (canDrop(-1)) parts = parts.map((own) => own.slice(0, -1));
  return parts.map((own) => own.join("/"));
}

// Cuts a path's longest parts until it fits. Each keeps its number, which is often all that tells two layers apart.
function abbreviated(path, width) {
  const parts = path.split("/").map((part) => part.match(/^(.*?)(\d{0,4})$/su));
  let short = path;
  for (let most = width; most >= 2 && [...short].length > width; most--) {
    const cut = (word) => (word.length > most + 1 ? [...word.slice(0, most), "…"] : word).join("");
    short = parts.map(([, word, number]) => cut([...word]) + number).join("/");
  }
  return short;
}

async function drawHeatmap(card, all) {
  const groups = [...new Set(all.map((curve) => curve.group))].sort((a, b) => a - b);
  const group = chosenOf(
    card,
    groups.map((own) => ({ group: own, label: report.groups[own].label })),
  )?.group;
  const rows = all.filter((curve) => curve.group === group && view.matches(curve.name));
  const [low, high] = xRange();
  const x = Array.from({ length: COLUMNS + 1 }, (_, i) => fromAxis(low + ((high - low) * i) / COLUMNS));
  const cells = rows.map((curve) => cellsOf(curve, low, high));
  const values = cells.map((row, r) => row.map((i) => rows[r].y[i]));
  const { convert, ...scale } = colorScaleOf(values.flat());
  const tip = ({ pointNumber: [r, column] }) => {
    const [curve, i] = [rows[r], cells[r][column]];
    return i < 0 ? [curve.name] : [curve.name, placeText(curve.x[i], curve.steps?.[i]), numberText(curve.y[i])];
  };
  const map = { type: "heatmap", mode: undefined, x, y: rows.map((_, r) => r) };
  const z = values.map((row) => row.map((value) => (Number.isFinite(value) ? convert(value) : null)));
  const traces = [trace({ ...map, name: "values", z, colorscale: "Viridis", ...scale }, tip)];
  if (values.some((row) => row.some(Number.isNaN))) {
    const broken = values.map((row) => row.map((value) => (Number.isNaN(value) ? 1 : null)));
    traces.push(
      trace({
        ...map,
        name: "not finite",
        z: broken,
        colorscale: [
          [0, ALARM],
          [1, ALARM],
        ],
        showscale: false,
      }),
    );
  }
  card.say(traces.length > 1 && "Red: not finite.");
  traces.push(...eventTraces(new Set(report.groups[group]?.members), { framed: true }));
  const height = heightFor(rows.length);
  fitHeight(card, rows.length);
  const labelled = [...rows.keys()].filter((r) => r % Math.ceil((13 * rows.length) / height) === 0);
  const width = Math.floor(card.chart.clientWidth / 20);
  const labels = withoutSharedEnds(
    rows.map((curve) => layerName(card, curve.name)),
    width,
  );
  const ticktext = labelled.map((r) => asLabel(abbreviated(labels[r], width), width));
  const yaxis = { range: [rows.length - 0.5, -0.5], tickvals: labelled, ticktext, fixedrange: true, showgrid: false };
  card.rows = rows;
  const click = ({ points: [{ pointNumber }], event }) => {
    // A tap comes twice: as a touch, and then as a mouse's click.
    if (event.type.startsWith("touch")) card.touchedAt = event.timeStamp;
    else if (event.timeStamp - card.touchedAt < 1000) return;
    if (Array.isArray(pointNumber)) pickLayer(card, card.rows[pointNumber[0]].name);
  };
  await plot(card.chart, rows.length ? traces : [], timeLayout(card.chart, yaxis), { ...linkedZoom(card), click });
}

async function drawHistograms(card, runs) {
  const chosen = chosenRun(card, runs);
  if (!chosen) return plot(card.chart, [], timeLayout(card.chart, {}), linkedZoom(card));
  const { bounds, steps, edges, levels, broken, count, run } = chosen;
  const columns = steps.length;
  const z = Array.from(edges.slice(1), (_, r) =>
    Array.from(levels.slice(r * columns, (r + 1) * columns), (level) => (level < 0 ? null : -level / 50)),
  );
  const tip = ({ pointNumber: [r, column] }) => [
    `step ${numberText(steps[column])}`,
    `${numberText(edges[r], 4)} to ${numberText(edges[r + 1], 4)}`,
    z[r][column] === null
      ? "no values"
      : `about ${numberText(Number((100 * 10 ** z[r][column]).toPrecision(2)))}% of the values`,
  ];
  const x = Array.from(bounds, (bound) => (view.logX ? Math.max(bound, fromAxis(xRange()[0]) / 2) : bound));
  const shading = {
    zmin: -4,
    zmax: 0,
    colorscale: [
      [0, "#dce8f8"],
      [0.55, "#6c9fe0"],
      [1, "#08235c"],
    ],
  };
  const colorbar = { ...COLOR_BAR, tickvals: [-4, -3, -2, -1, 0], ticktext: ["0.01%", "0.1%", "1%", "10%", "100%"] };
  const traces = [
    trace({ type: "heatmap", mode: undefined, name: "shares", x, y: Array.from(edges), z, ...shading, colorbar }, tip),
  ];
  if (broken.length) traces.push(crosses(broken, placeText));
  traces.push(...eventTraces(new Set([run]), { framed: true }));
  card.say(
    count > columns &&
      `Each column has the greatest shares among about ${numberText(Math.round(count / columns))} histograms.`,
  );
  await plot(
    card.chart,
    traces,
    timeLayout(card.chart, { range: card.yRange ?? [edges[0], edges.at(-1)] }),
    linkedZoom(card),
  );
}
