// Charts of curves, and of runs' values against a param.

const MOST_CURVES = 60;
// No dots, which mean that some of a group's runs are missing.
const DASHES = ["solid", "dash", "longdash", "dashdot"];
const DASH_NAMES = ["Solid", "Dashed", "Long dashes", "Dash and dot"];

function dashKey(groups) {
  if (groups.length > DASHES.length) return "Hover over a line to see whose it is.";
  return groups.map((group, i) => `${DASH_NAMES[i]}: ${report.groups[group].label}.`).join(" ");
}

// The debiased moving average. A point that stands for `counts` of them weighs as those would.
function smoothed({ x, y, counts }, decay) {
  let sum = 0;
  let mass = 0;
  const average = (value, i) => {
    if (Number.isNaN(value)) return NaN;
    const kept = decay ** (counts ? counts[i] : 1);
    sum = kept * sum + (1 - kept) * value;
    mass = kept * mass + (1 - kept);
    return sum / mass;
  };
  return { x, y: y.map(average) };
}

function nearest(xs, x) {
  let best = 0;
  for (let i = 1; i < xs.length; i++) if (Math.abs(xs[i] - x) < Math.abs(xs[best] - x)) best = i;
  return best;
}

function layerName(card, name) {
  return name.startsWith(`${card.title}/`) ? name.slice(card.title.length + 1) : name;
}

function valueText(line, x) {
  const { curve, smooth, members } = line;
  const i = nearest(curve.x, x);
  const parts = [numberText(curve.y[i])];
  if (smooth) parts.push(`smoothed ${numberText(smooth.y[nearest(smooth.x, x)], 4)}`);
  if (curve.runs?.[i] > 1) parts.push(`${numberText(curve.low[i], 4)} to ${numberText(curve.high[i], 4)}`);
  if (curve.runs) parts.push(`${curve.runs[i]} of ${counted(members, "run")}`);
  if (curve.x[i] !== x) parts.push(`at ${numberText(curve.x[i])}`);
  return parts.join(" · ");
}

function curveTip(line, lines, x) {
  const reaches = ({ curve }) => curve.x.some((own) => own <= x) && curve.x.some((own) => own >= x);
  const row = (one) =>
    element(
      "div",
      { className: one === line ? "nearest" : "" },
      swatch(one.color),
      `${one.label}: ${valueText(one, x)}`,
    );
  const i = nearest(line.curve.x, x);
  return [placeText(x, line.curve.steps?.[i]), ...(lines.length > 10 ? [line] : lines.filter(reaches)).map(row)];
}

// Returns the band as polygons, one for each stretch without a gap.
function bandOutline({ x, low, high }, floor) {
  const outline = { x: [], y: [] };
  const isDrawn = (i) => i < x.length && high[i] > floor && (!view.logX || x[i] > 0);
  for (let start = 0, end = 0; start < x.length; start = ++end) {
    while (isDrawn(end)) end++;
    for (let i = start; i < end; i++) (outline.x.push(x[i]), outline.y.push(high[i]));
    for (let i = end - 1; i >= start; i--) (outline.x.push(x[i]), outline.y.push(Math.max(low[i], floor)));
    if (end > start) (outline.x.push(null), outline.y.push(null));
  }
  return outline;
}

function lineTraces(line, lines, floor) {
  const { curve, smooth, color, dash, members } = line;
  const tip = (point) => curveTip(line, lines, curve.x[nearest(curve.x, point.x)]);
  const style = (width, more) => ({ color, width, dash, ...more });
  const traces = [];
  if (curve.runs)
    traces.push(
      trace({
        name: "band",
        ...bandOutline(curve, floor),
        mode: "none",
        fill: "toself",
        fillcolor: withAlpha(color, 0.17),
      }),
    );
  if (smooth && !curve.runs)
    traces.push(trace({ name: "raw", x: curve.x, y: curve.y, line: style(1), opacity: 0.25 }, tip));
  const { x, y } = smooth ?? curve;
  const width = lines.length > 12 ? 1 : 1.6;
  const name = smooth ? "smoothed" : "curve";
  if (curve.runs?.some((count) => count > 0 && count < members)) {
    let at = 0;
    const isWhole = Array.from(x, (own) => {
      while (curve.x[at] < own) at++;
      return curve.runs[at] === members;
    });
    const isJoined = (i) => !isWhole[i] || isWhole[i - 1] === false || isWhole[i + 1] === false;
    traces.push(trace({ name, x, y: y.map((value, i) => (isWhole[i] ? value : NaN)), line: style(width) }, tip));
    traces.push(
      trace(
        {
          name: "some runs",
          x,
          y: y.map((value, i) => (isJoined(i) ? value : NaN)),
          line: style(width, { dash: "dot" }),
        },
        tip,
      ),
    );
  } else {
    traces.push(trace({ name, x, y, line: style(width) }, tip));
  }
  // A point with no neighbour makes no line. Those that an alarm captured are shown one by one, where there is room.
  const [low, high] = xRange();
  const isRoomy = (event) => toAxis(event.x) - toAxis(event.x0) > (high - low) / 8;
  const captures =
    curve.runs || lines.length > 12 ? [] : eventsOf(new Set(report.groups[curve.group].members)).filter(isRoomy);
  const isDot = (i) =>
    (!Number.isFinite(curve.y[i - 1]) && !Number.isFinite(curve.y[i + 1])) ||
    captures.some((e) => e.x0 <= curve.x[i] && curve.x[i] <= e.x);
  const dots = [...curve.x.keys()].filter((i) => !Number.isNaN(curve.y[i]) && isDot(i));
  const points = { x: dots.map((i) => curve.x[i]), y: dots.map((i) => curve.y[i]) };
  if (dots.length) traces.push(trace({ name: "points", ...points, mode: "markers", marker: { color, size: 5 } }, tip));
  return traces;
}

// Returns the y axis that fits what is visible, and whether it leaves out some of that.
function yAxisOf(card, curves) {
  const [from, to] = xRange().map(fromAxis);
  let [low, high, least, hasZeros] = [Infinity, -Infinity, Infinity, false];
  for (const curve of curves) {
    const { x } = curve;
    const crossing = !x.some((own) => from <= own && own <= to);
    for (let i = 0; i < x.length; i++) {
      if (crossing ? !((x[i + 1] ?? x[i]) >= from && (x[i - 1] ?? x[i]) <= to) : x[i] < from || x[i] > to) continue;
      hasZeros ||= curve.y[i] <= 0;
      for (const value of curve.runs ? [curve.y[i], curve.low[i], curve.high[i]] : [curve.y[i]]) {
        if (value < low) low = value;
        if (value > high) high = value;
        if (value > 0 && value < least) least = value;
      }
    }
  }
  const isClipped = card.limits && !view.range && !view.hidden.size;
  if (isClipped && Math.max(low, card.limits[0]) < Math.min(high, card.limits[1])) {
    [low, high] = [Math.max(low, card.limits[0]), Math.min(high, card.limits[1])];
  }
  const sample = () => [high, ...curves.flatMap((curve) => spread([...curve.y], 20))];
  const isLog = least <= high && (view.logY ?? (card.section === "layers" && !hasZeros && spansDecades(sample())));
  if (isLog) [low, high] = [Math.log10(Math.max(low, least)), Math.log10(high)];
  if (low > high) [low, high] = [0, 1];
  const margin = (high - low) / 16 || Math.abs(high) / 10 || 0.5;
  const axis = { type: isLog ? "log" : "linear", range: card.yRange ?? [low - margin, high + margin] };
  return { axis, dropsValues: isLog && hasZeros, isClipped };
}

// Of too many layers, returns those whose peak stands out most, and some from the first to the last.
function sampleOf(curves, names, most) {
  if (names.length <= most) return names;
  for (const curve of curves) {
    if (curve.peak !== undefined) continue;
    const sizes = curve.y.filter(Number.isFinite).map(Math.abs).sort();
    curve.peak = sizes.at(-1) / sizes[sizes.length >> 1] || 0;
  }
  const byPeak = new Set([...curves].sort((a, b) => b.peak - a.peak || 0).map((curve) => curve.name));
  const chosen = new Set(spread(names, Math.ceil(most / 2)));
  for (const name of byPeak) if (chosen.size < most) chosen.add(name);
  return names.filter((name) => chosen.has(name));
}

async function drawCurves(card, all) {
  const matching = all.filter((curve) => view.matches(curve.name) && !view.hidden.has(curve.group));
  const names = [...new Set(matching.map((curve) => curve.name))];
  const groups = [...new Set(matching.map((curve) => curve.group))];
  const sampled = sampleOf(matching, names, Math.max(4, Math.floor(MOST_CURVES / groups.length)));
  const shown = names.includes(card.picked) ? [card.picked] : sampled;
  const byName = card.names.length > 1 && (shown.length > 1 || groups.length === 1);
  const nameColor = (name) => colorOf(card.names.indexOf(name), card.names.length);
  const lines = matching
    .filter((curve) => shown.includes(curve.name))
    .map((curve) => ({
      curve,
      smooth: view.smoothing && curve.x.length > 1 ? smoothed(curve.means ?? curve, view.smoothing) : null,
      color: byName ? nameColor(curve.name) : groupColor(curve.group),
      dash: DASHES[byName ? groups.indexOf(curve.group) % DASHES.length : 0],
      members: report.groups[curve.group].members.length,
      label:
        [
          card.names.length > 1 && layerName(card, curve.name),
          report.runs.length > 1 && report.groups[curve.group].label,
        ]
          .filter(Boolean)
          .join(", ") || curve.name,
    }));
  const curves = lines.map((line) => line.curve);
  const { axis, dropsValues, isClipped } = yAxisOf(card, curves);
  const floor = axis.type === "log" ? 10 ** (axis.range[0] - 1) : -Infinity;
  const traces = lines.flatMap((line) => lineTraces(line, lines, floor));
  const broken = new Set(
    curves.flatMap((curve) => [
      ...curve.x.filter((x, i) => (curve.broken ? curve.broken[i] : Number.isNaN(curve.y[i]))),
    ]),
  );
  if (broken.size)
    traces.push(
      crosses(
        spread(
          [...broken].sort((a, b) => a - b),
          200,
        ),
        placeText,
      ),
    );
  traces.push(...eventTraces(new Set(groups.flatMap((group) => report.groups[group].members))));
  const keys = byName ? spread(shown, 8) : [];
  card.keys.replaceChildren(...keys.map((name) => element("span", {}, swatch(nameColor(name)), layerName(card, name))));
  if (byName && keys.length < shown.length)
    card.keys.append(element("span", {}, `and ${shown.length - keys.length} in between`));
  card.say(
    shown.length < names.length &&
      (shown === sampled
        ? `${shown.length} of ${numberText(names.length)} are drawn, with the spikiest. Filter, or click a row of the heat map.`
        : `Only ${layerName(card, card.picked)}. Click its row again for all.`),
    byName && groups.length > 1 && dashKey(groups),
    traces.some((one) => one.name === "some runs") && "Dotted: not all of a group's runs.",
    isClipped && "Diverged runs leave the chart.",
    (dropsValues || (view.logX && curves.some((curve) => curve.x[0] <= 0))) && "A log axis leaves out zero and less.",
    view.range && curves.some((curve) => curve.means) && "Thinned to its extremes and spikes.",
  );
  fitHeight(card, names.length);
  await plot(card.chart, traces, timeLayout(card.chart, axis), linkedZoom(card));
}

async function drawAgainst(card, { lines, ticks, param, isNumeric, isJoined, logX, logY }) {
  const texts = new Map(ticks);
  const describe = (x) => `${param} = ${texts.get(x)}`;
  const traces = [];
  const values = [];
  for (const { label, index, settings } of lines) {
    const color = colorOf(index, lines.at(-1).index + 1);
    const runs = settings.flatMap(({ x, scores }) => scores.map(([run, y]) => ({ x, y, run })));
    const bars = {
      x: settings.flatMap(({ x }) => [x, x, null]),
      y: settings.flatMap(({ bounds }) => [...bounds, null]),
    };
    const columns = (items, key) => ({ x: items.map((one) => one.x), y: items.map((one) => one[key]) });
    const ofRun = ({ pointNumber: i }) => [report.runs[runs[i].run], describe(runs[i].x), numberText(runs[i].y)];
    const ofMean = ({ pointNumber: i }) => {
      const { x, mean, scores } = settings[i];
      const finite = scores.filter(([, y]) => y !== null).length;
      return [label, describe(x), `mean ${numberText(mean)} · ${finite} of ${counted(scores.length, "run")}`];
    };
    const mode = isJoined ? "lines+markers" : "markers";
    traces.push(
      trace({ ...bars, line: { color, width: 1 } }),
      trace({ name: "runs", ...columns(runs, "y"), mode: "markers", marker: { color, size: 5, opacity: 0.5 } }, ofRun),
      trace(
        { name: "means", ...columns(settings, "mean"), mode, line: { color, width: 1.6 }, marker: { color, size: 7 } },
        ofMean,
      ),
      crosses([...new Set(runs.filter(({ y }) => y === null).map(({ x }) => x))], describe),
    );
    values.push(...runs.map(({ y }) => y).filter((y) => y !== null));
  }
  const places = ticks.map(([x]) => x);
  const xaxis = {
    title: param,
    type: isNumeric && (logX || view.logX) && places[0] > 0 ? "log" : "linear",
    automargin: true,
  };
  if (!isNumeric || ticks.length <= 8)
    Object.assign(xaxis, { tickvals: places, ticktext: ticks.map(([, text]) => asLabel(text, 16)) });
  const yaxis = { type: (view.logY ?? logY) && values.every((y) => y > 0) ? "log" : "linear", tickformat: "~g" };
  const named = lines.filter(({ label }) => label);
  card.keys.replaceChildren(
    ...named.map(({ label, index }) => element("span", {}, swatch(colorOf(index, lines.at(-1).index + 1)), label)),
  );
  await plot(card.chart, traces, layoutOf(card.chart, xaxis, yaxis));
}
