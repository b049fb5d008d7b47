// Builds the page, and draws each card when it comes into view or a control has changed it.

const DRAW = {
  curves: drawCurves,
  against: drawAgainst,
  heatmap: drawHeatmap,
  histograms: drawHistograms,
  media: drawMedia,
};
const byId = (id) => document.getElementById(id);
let isDrawing = false;

// One at a time and from the top, with a pause between, so that the first chart and the controls wait for no other.
async function drawStale() {
  if (isDrawing) return;
  isDrawing = true;
  for (let card; (card = report.cards.find((one) => one.isStale && one.isNear && !one.box.hidden));) {
    card.isStale = false;
    try {
      await DRAW[card.kind](card, await chunk(card.chunk));
    } catch (error) {
      card.say(`This could not be drawn: ${error}`);
      console.error(error);
    }
    card.box.ariaBusy = card.isStale;
    await new Promise((resolve) => setTimeout(resolve));
  }
  isDrawing = false;
}

function redraw(cards = report.cards) {
  for (const card of cards) card.box.ariaBusy = card.isStale = true;
  if (cards.length) hideTip();
  // Later, since Plotly may be in the middle of the event that asked for it.
  setTimeout(drawStale);
}

function refit() {
  for (const card of report.cards) card.yRange = null;
  redraw();
}

function zoomTo(range) {
  view.range = range;
  const rounded = (x) =>
    Number(x.toPrecision(Math.min(15, 4 + Math.max(0, Math.log10(Math.abs(x) / (range[1] - range[0]))))));
  [byId("from").value, byId("to").value] = range ? range.map(rounded) : ["", ""];
  byId("reset").disabled = !range;
  refit();
}

function zoomToEvent({ x, x0 }) {
  const width = x - (x0 ?? x) || (report.span[1] - report.span[0]) / 50 || 1;
  zoomTo([x - 1.25 * width, x + 0.25 * width]);
  scrollTo(0, 0);
}

function pickLayer(heatmap, name) {
  const card = report.cards[report.cards.indexOf(heatmap) - 1];
  Object.assign(card, { picked: card.picked === name ? null : name, yRange: null });
  redraw([card]);
}

function filterBy(text) {
  let pattern = null;
  try {
    pattern = new RegExp(text, "i");
  } catch {
    // What is no regular expression, such as "x[0", may still be a part of a name.
  }
  view.matches = (name) => name.toLowerCase().includes(text.toLowerCase()) || Boolean(pattern?.test(name));
  for (const card of report.cards) card.box.hidden = !card.names.some(view.matches);
  for (const section of byId("main").children)
    section.hidden = Boolean(text) && !section.querySelector(".card:not([hidden])");
  byId("nothing").hidden = !text || report.cards.some((card) => !card.box.hidden);
  refit();
}

function addControls() {
  // The slider counts the nines of the decay.
  const setSmoothing = (decay) => (byId("decay").value = view.smoothing = decay);
  setSmoothing(report.options.smoothing);
  byId("smoothing").value = -Math.log10(1 - view.smoothing);
  byId("smoothing").oninput = ({ target }) => {
    setSmoothing(Number((1 - 10 ** -target.value).toFixed(target.value > 1 ? 3 : 2)));
    redraw();
  };
  for (const [id, key] of [
    ["log-x", "logX"],
    ["log-y", "logY"],
  ]) {
    byId(id).checked = report.options[key];
    if (report.options[key]) view[key] = true;
    byId(id).onchange = ({ target }) => {
      view[key] = target.checked;
      refit();
    };
  }
  byId("log-y").indeterminate = view.logY === null && report.cards.some((card) => card.section === "layers");
  byId("filter").oninput = ({ target }) => filterBy(target.value.trim());
  byId("reset").onclick = () => zoomTo(null);
  byId("from").onchange = byId("to").onchange = () => {
    const range = ["from", "to"].map((id, end) => (byId(id).value === "" ? report.span[end] : Number(byId(id).value)));
    if (range[0] >= range[1]) return;
    view.range = range;
    byId("reset").disabled = false;
    refit();
  };
  report.groups.forEach(({ label }, group) => {
    const onclick = () => {
      if (!view.hidden.delete(group)) view.hidden.add(group);
      button.ariaPressed = !view.hidden.has(group);
      refit();
    };
    const button = element(
      "button",
      { ariaPressed: true, title: "Show or hide", onclick },
      swatch(groupColor(group)),
      label,
    );
    if (report.runs.length > 1) byId("legend").append(button);
  });
}

function addSection(id, heading, label, content) {
  const section = element("section", { id }, element("h2", {}, heading), ...content);
  const link = element("button", { className: "link", onclick: () => section.scrollIntoView() }, label);
  byId("main").append(section);
  byId("nav").append(link);
  return link;
}

function boxOf(card) {
  const note = element("p", { className: "note" });
  card.say = (...notes) => (note.textContent = notes.filter(Boolean).join(" "));
  card.top = element("div", { className: "top" }, element("h3", {}, card.title));
  card.chart = element("div", { className: "chart" });
  fitHeight(card, card.names.length);
  card.keys = element("div", { className: "keys" });
  card.box = element("article", { className: `card ${card.kind}` }, card.top, card.chart, card.keys, note);
  return card.box;
}

function addTables() {
  const alarms = report.events.filter((event) => event.isAlarm).length;
  if (report.events.length) {
    const link = addSection("events", "Alarms and events", alarms ? counted(alarms, "alarm") : "Events", eventsTable());
    link.classList.toggle("alarm", alarms > 0);
  }
  const isMany = report.runs.length > 1;
  addSection("runs", isMany ? "Runs, and the params that differ" : "Run", isMany ? "Runs" : "Params", runsTable());
}

async function start() {
  report = await chunk("contents");
  report.groupOf = [];
  report.groups.forEach(({ members }, group) => members.forEach((run) => (report.groupOf[run] = group)));
  const ends = [
    ...report.cards.flatMap((card) => card.span ?? []),
    ...report.events.map((event) => event.x ?? []),
  ].flat();
  report.span = ends.length ? [Math.min, Math.max].map((pick) => ends.reduce((a, b) => pick(a, b))) : [0, 1];
  document.title = byId("title").textContent = report.title;
  byId("facts").textContent = report.facts.join(" · ");
  const sections = report.sections.filter(([id]) => report.cards.some((card) => card.section === id));
  addDiagnosis();
  // The tables follow the first charts along the steps.
  const before = sections.find(([id]) => id !== "against")?.[0];
  for (const [id, heading] of sections) {
    const boxes = report.cards.filter((card) => card.section === id).map(boxOf);
    addSection(id, heading, id === "media" ? "Media" : heading, [element("div", { className: "cards" }, ...boxes)]);
    if (id === before) addTables();
  }
  if (!before) addTables();
  addControls();
  const cards = new Map(report.cards.map((card) => [card.box, card]));
  const onScroll = (entries) => {
    for (const { target, isIntersecting } of entries) cards.get(target).isNear = isIntersecting;
    drawStale();
  };
  const onResize = (entries) => {
    const isResized = (card) => card.chart.layout?.width !== card.chart.clientWidth;
    const resized = entries.filter(
      ({ target, contentRect }) => target.drawnWidth !== (target.drawnWidth = contentRect.width),
    );
    redraw(
      resized.map(({ target }) => cards.get(target)).filter((card) => card.box.ariaBusy === "false" && isResized(card)),
    );
  };
  redraw();
  for (const observer of [new IntersectionObserver(onScroll, { rootMargin: "200px" }), new ResizeObserver(onResize)]) {
    for (const box of cards.keys()) observer.observe(box);
  }
  addEventListener("scroll", hideTip);
}

start();
