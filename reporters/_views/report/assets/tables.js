// Tables: of runs, of events, and those that a run recorded.

const PAGE_ROWS = 200;

// A cell is its text or element, and the number that it sorts by, or null. Those without a number come last.
function sortableTable(names, rows) {
  const textOf = ([content]) => content.textContent ?? content;
  const isNumeric = names.map((_, c) => rows.some((row) => row[c][1] !== null));
  const body = element("tbody");
  const more = element("button", { className: "link", onclick: () => fill(body.children.length + 5 * PAGE_ROWS) });
  const cellOf = (cell, c) =>
    element("td", { className: isNumeric[c] ? "number" : textOf(cell).length > 48 ? "long" : "" }, cell[0]);
  function fill(count) {
    body.replaceChildren(...rows.slice(0, count).map((row) => element("tr", {}, ...row.map(cellOf))));
    Object.assign(more, {
      hidden: count >= rows.length,
      textContent: `Show more of the ${counted(rows.length, "row")}`,
    });
  }
  function sort(c) {
    const sign = headings[c].ariaSort === "ascending" ? -1 : 1;
    headings.forEach((heading, i) => (heading.ariaSort = i !== c ? null : sign > 0 ? "ascending" : "descending"));
    rows = [...rows].sort(
      ({ [c]: a }, { [c]: b }) =>
        (a[1] === null) - (b[1] === null) ||
        sign * (a[1] - b[1] || textOf(a).localeCompare(textOf(b), "en", { numeric: true })),
    );
    fill(PAGE_ROWS);
  }
  const headings = names.map((name, c) =>
    element("th", { className: isNumeric[c] ? "number" : "" }, element("button", { onclick: () => sort(c) }, name)),
  );
  fill(PAGE_ROWS);
  return element("div", {}, element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body), more);
}

const sheet = (names, rows) => element("div", { className: "sheet" }, sortableTable(names, rows));
const runCell = (run) => [element("span", {}, swatch(groupColor(report.groupOf[run])), report.runs[run]), null];

function runsTable() {
  const { header, rows, shared } = report.table;
  const parts = [
    sheet(
      header,
      rows.map(([, ...rest], run) => [runCell(run), ...rest]),
    ),
  ];
  const summary =
    report.runs.length > 1 ? `${counted(shared.length, "param")} that the runs share` : counted(shared.length, "param");
  const params = sheet(
    ["param", "value"],
    shared.map((row) => row.map((text) => [text, null])),
  );
  return shared.length ? [...parts, element("details", {}, element("summary", {}, summary), params)] : parts;
}

function eventsTable() {
  const isMany = report.runs.length > 1;
  const rows = report.events.map((event) => {
    const onclick = () => zoomToEvent(event);
    const name = element(
      "button",
      { className: event.isAlarm ? "link alarm" : "link", title: "Zoom to it", disabled: event.x === null, onclick },
      event.name,
    );
    const first = event.firstStep < event.step ? [numberText(event.firstStep), event.firstStep] : ["", null];
    return [
      [name, null],
      [numberText(event.step), event.step],
      first,
      ...(isMany ? [runCell(event.run)] : []),
      [event.details, null],
    ];
  });
  const note =
    rows.length < report.eventCount
      ? `${numberText(rows.length)} of ${counted(report.eventCount, "event")} are shown.`
      : "";
  return [
    sheet(["event", "step", "captured from", ...(isMany ? ["run"] : []), "details"], rows),
    element("p", { className: "note" }, note),
  ];
}
