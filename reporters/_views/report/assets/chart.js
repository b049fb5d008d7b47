// What the charts share: the controls' state, colours, axes, the marks of events, and the tooltip.

let report;
// `range` is the zoom of the x axis, in the data's units. `hidden` holds the groups that are switched off.
// `logY` is null until the reader chooses, and then it is up to each chart of layers.
const view = { matches: () => true, smoothing: 0, logX: false, logY: null, range: null, hidden: new Set() };

// No red, which marks trouble.
const COLORS = ["#2563c9", "#ee8a1a", "#2f9e57", "#8e5bc7", "#8c5a44", "#17aec2", "#dd6cb5", "#a3a520", "#6f7887"];
const VIRIDIS = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [220, 220, 30],
];
const ALARM = "#d22f27";
const GRID = "#edf0f4";
const IS_TOUCH = matchMedia("(pointer: coarse)").matches;
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, showAxisRangeEntryBoxes: false };

function colorOf(index, count) {
  if (count <= COLORS.length) return COLORS[index];
  const place = (index / (count - 1)) * (VIRIDIS.length - 1);
  const low = Math.min(Math.floor(place), VIRIDIS.length - 2);
  const mixed = VIRIDIS[low].map((part, i) => Math.round(part + (place - low) * (VIRIDIS[low + 1][i] - part)));
  return "#" + mixed.map((part) => part.toString(16).padStart(2, "0")).join("");
}

const groupColor = (group) => colorOf(group, report.groups.length);
const withAlpha = (color, alpha) => `rgba(${[1, 3, 5].map((i) => parseInt(color.slice(i, i + 2), 16))},${alpha})`;
const toAxis = (x) => (view.logX ? Math.log10(x) : x);
const fromAxis = (x) => (view.logX ? 10 ** x : x);

function placeText(x, step) {
  const text = `${numberText(x)} ${report.axis}`;
  return report.axis === "step"
    ? `step ${numberText(x)}`
    : step === undefined
      ? text
      : `${text}, step ${numberText(step)}`;
}

// Returns the visible range of x, in the axis's units.
function xRange() {
  let [low, high] = view.range ?? report.span;
  if (view.logX && high <= 0) high = 1;
  if (view.logX && low <= 0) low = Math.min(1, high / 100);
  [low, high] = [toAxis(low), toAxis(high)];
  const margin = low === high ? 0.5 : view.range ? 0 : (high - low) / 60;
  return [low - margin, high + margin];
}

function axisOf(options = {}) {
  const axis = {
    gridcolor: GRID,
    zeroline: false,
    exponentformat: "e",
    minexponent: 4,
    nticks: 6,
    type: "linear",
    ...options,
  };
  // Plotly would label the lines between two powers of ten with single digits.
  if (axis.type === "log" && axis.range) {
    const decades = axis.range[1] - axis.range[0];
    if (decades > 2.3) axis.dtick = Math.ceil(decades / 6);
    else Object.assign(axis, { tickformat: "~g" }, decades > 0.8 && { dtick: "D2" });
  }
  return axis;
}

// Returns whether values are sizes of which a linear scale would flatten most.
function spansDecades(values) {
  const sizes = Float64Array.from(values.filter((value) => value > 0)).sort();
  return !values.some((value) => value < 0) && sizes.at(-1) > 50 * sizes[Math.floor(sizes.length / 4)];
}

// Every row of a heat map keeps a pixel, or its spikes could not be seen.
const heightFor = (rows) => Math.max(200, Math.min(14 * rows, 400), rows);

function fitHeight(card, rows) {
  const height =
    card.kind === "heatmap" ? heightFor(rows) : card.section === "layers" ? Math.min(heightFor(rows), 360) : null;
  if (height) card.chart.style.height = `${height + 50}px`;
}

function layoutOf(target, xaxis, yaxis) {
  return {
    width: target.clientWidth,
    height: target.clientHeight,
    margin: { l: 52, r: 8, t: 8, b: 38 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#4a5363" },
    showlegend: false,
    hovermode: "closest",
    hoverdistance: 60,
    // On a touch screen, a drag must scroll the page.
    dragmode: IS_TOUCH ? false : "zoom",
    xaxis: axisOf({
      showline: true,
      linecolor: "#c9d0db",
      ...xaxis,
      title: { text: asLabel(xaxis.title, 50), standoff: 6 },
    }),
    yaxis: axisOf({ automargin: true, ...yaxis }),
    // From 0 to 1, for marks that have no value.
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}

function timeLayout(target, yaxis) {
  const xaxis = {
    title: report.axis,
    type: view.logX ? "log" : "linear",
    range: xRange(),
    exponentformat: "B",
    minexponent: 3,
  };
  return layoutOf(target, xaxis, yaxis);
}

// A trace's `meta.tip` gives the tooltip's lines for a point. Plotly gets neither those nor any other text of a run.
function trace(properties, tip) {
  return { type: "scatter", mode: "lines", hoverinfo: tip ? "none" : "skip", ...properties, tip };
}

function crosses(x, describe) {
  const marker = { symbol: "x-thin", size: 7, line: { color: ALARM, width: 1.6 } };
  const properties = { name: "not finite", x, y: Array.from(x, () => 0.97), yaxis: "y2", mode: "markers", marker };
  return trace(properties, (point) => [describe(point.x), "not finite"]);
}

function eventsOf(runs) {
  return report.events.filter((event) => runs.has(event.run) && event.x !== null);
}

// Captured steps are shaded, or where that would change the meaning of a colour, framed.
function eventTraces(runs, { framed = false } = {}) {
  const traces = [];
  for (const isAlarm of [false, true]) {
    const events = eventsOf(runs).filter((event) => event.isAlarm === isAlarm);
    if (!events.length) continue;
    const color = isAlarm ? ALARM : "#6f7887";
    const along = (items, x, y) => ({ x: items.flatMap(x), y: items.flatMap(() => y), yaxis: "y2" });
    const captures = events.filter((event) => event.x0 !== null && event.x0 < event.x);
    const start = (event) => (view.logX ? Math.max(event.x0, event.x / 1e9) : event.x0);
    const boxes = along(captures, (e) => [start(e), start(e), e.x, e.x, null], [0, 1, 1, 0, null]);
    const style = framed
      ? { line: { color, width: 1, dash: "dot" } }
      : { mode: "none", fill: "toself", fillcolor: withAlpha(color, 0.1) };
    if (captures.length) traces.push(trace({ name: "captured", ...boxes, ...style }));
    traces.push(
      trace({ ...along(events, (e) => [e.x, e.x, null], [0, 1, null]), line: { color, width: 1, dash: "dot" } }),
    );
    const marks = { ...along(events, (e) => [e.x], [1]), mode: "markers", cliponaxis: false };
    const describe = ({ pointNumber }) => {
      const event = events[pointNumber];
      return [eventText(event), report.runs.length > 1 ? report.runs[event.run] : "", event.details];
    };
    traces.push(
      trace(
        { name: isAlarm ? "alarms" : "events", ...marks, marker: { symbol: "triangle-down", size: 9, color } },
        describe,
      ),
    );
  }
  return traces;
}

function eventText(event) {
  const captured = event.firstStep < event.step ? `, captured from ${numberText(event.firstStep)}` : "";
  return `${event.name} at step ${numberText(event.step)}${captured}`;
}

function showTip(lines, pointer) {
  const tip = document.getElementById("tip");
  tip.replaceChildren(...lines.filter(Boolean).map((line) => (line instanceof Node ? line : element("div", {}, line))));
  Object.assign(tip, { hidden: false }).style.cssText = "left: 0; top: 0";
  const beside = (at, size, room) => Math.max(4, at + 14 + size < room ? at + 14 : at - 14 - size);
  tip.style.left = `${beside(pointer.clientX, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(pointer.clientY, tip.offsetHeight, innerHeight)}px`;
}

function hideTip() {
  document.getElementById("tip").hidden = true;
}

// Draws a chart. `handlers` has Plotly's events by name, and is read on the first call only.
async function plot(target, traces, layout, handlers = {}) {
  const isNew = !target.tips;
  target.tips = traces.map((one) => one.tip);
  await Plotly.react(
    target,
    traces.map(({ tip, ...rest }) => rest),
    layout,
    CONFIG,
  );
  if (!isNew) return;
  const hover = ({ points: [point], event }) =>
    event && showTip(target.tips[point.curveNumber]?.(point) ?? [], event.touches?.[0] ?? event);
  const all = { hover, unhover: hideTip, doubleclick: () => zoomTo(null), ...handlers };
  for (const [name, handler] of Object.entries(all)) target.on(`plotly_${name}`, handler);
  // A finger cannot hover.
  if (IS_TOUCH) target.on("plotly_click", hover);
}

// The handlers of a chart whose x axis is that of all the others.
function linkedZoom(card) {
  const rangeIn = (change, axis) =>
    `${axis}.range[0]` in change || `${axis}.range[1]` in change ? [...card.chart.layout[axis].range] : null;
  return {
    relayout(change) {
      const [x, y] = [rangeIn(change, "xaxis"), rangeIn(change, "yaxis")];
      if (x) zoomTo(x.map(fromAxis));
      if (y) card.yRange = y;
      if (y) document.getElementById("reset").disabled = false;
    },
  };
}

// Lets the reader choose among a card's runs or groups, and returns the chosen one, if any is switched on.
function chosenOf(card, choices) {
  if (!card.select) {
    card.select = element("select", { ariaLabel: "Run", onchange: () => redraw([card]) });
    card.top.append(card.select);
  }
  const before = card.select.value;
  const shown = choices.filter(({ group }) => !view.hidden.has(group));
  card.select.replaceChildren(
    ...shown.map(({ label }) => element("option", { value: label, selected: label === before }, label)),
  );
  card.select.hidden = report.runs.length === 1 || !shown.length;
  return shown[card.select.selectedIndex];
}

function chosenRun(card, items) {
  return chosenOf(
    card,
    items.map((item) => ({ item, label: report.runs[item.run], group: report.groupOf[item.run] })),
  )?.item;
}
