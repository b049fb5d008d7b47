// What the diagnosis found, and what replays of alarms showed.

const OPEN_RUNS = 3;

function stepLink(step, x) {
  const onclick = () => zoomToEvent({ x });
  const options = { className: "link", title: "Zoom to it", disabled: x === null, onclick };
  return element("button", options, `step ${numberText(step)}`);
}

function findingBox({ symptom, step, x, evidence, causes, advice }) {
  const parts = { Evidence: evidence, Cause: causes.join(", or "), Try: advice };
  const rows = Object.entries(parts).flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]);
  const top = element("div", { className: "top" }, element("strong", {}, symptom), stepLink(step, x));
  return element("article", { className: "finding" }, top, element("dl", {}, ...rows));
}

function replayBox({ name, step, x, story }) {
  const top = element("div", { className: "top" }, element("strong", {}, name), stepLink(step, x));
  return element("article", { className: "finding replay" }, top, ...story.map((line) => element("p", {}, line)));
}

function diagnosisOf({ findings, replays, verdict, gaps, hasFailed }) {
  const boxes = [...replays.map(replayBox), ...findings.map(findingBox)];
  const label = [findings.length ? "" : verdict, gaps.length ? "Not everything could be checked." : ""].join(" ").trim();
  const lines = gaps.map((line) => element("p", {}, line));
  const note = gaps.length
    ? element("details", { className: "note", open: hasFailed }, element("summary", {}, label), ...lines)
    : element("p", { className: "note" }, label);
  return [element("div", { className: "findings" }, ...boxes), note];
}

function addDiagnosis() {
  const all = report.diagnoses;
  const count = all.reduce((sum, { findings }) => sum + findings.length, 0);
  let content = diagnosisOf(all[0]);
  if (report.runs.length > 1) {
    const shown = all.filter((one) => one.findings.length || one.replays.length || one.hasFailed);
    content = shown.map((one) => {
      const first = one.findings[0]?.symptom ?? one.replays[0]?.name ?? "A rule failed";
      const summary = element("summary", {}, runCell(one.run)[0], `: ${first}`);
      return element("details", { open: shown.length <= OPEN_RUNS }, summary, ...diagnosisOf(one));
    });
    const quiet = all.filter((one) => !one.findings.length && !one.replays.length);
    const skipped = report.runs.length - all.length;
    const partly = quiet.filter((one) => one.gaps.length).length;
    const notes = [
      quiet.length ? `No findings in ${counted(quiet.length, "run")}.` : "",
      partly ? `In ${numberText(partly)} of those, not everything could be checked.` : "",
      skipped ? `The last ${counted(skipped, "run")} were not diagnosed.` : "",
    ];
    content.push(element("p", { className: "note" }, notes.join(" ").trim()));
  }
  const link = addSection("diagnosis", "Diagnosis", count ? counted(count, "finding") : "Diagnosis", content);
  link.classList.toggle("alarm", count > 0);
}
