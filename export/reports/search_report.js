"use strict";

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"];
const FACTS = ["metrics", "modeltype", "status", "number", "epochs", "seconds", "started", "steps",
  "score", "confusion", "chosen", "weight", "cv_score", "limit", "hyperparameters"];
const MAX_FILE_BYTES = 64 << 20;
// The confusion matrix: the most classes that fit beside a chart, and that get a count in each cell.
const [FEW_CLASSES, MAX_COUNTED_CLASSES] = [10, 100];

const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const isNumber = (value) => typeof value === "number" && Number.isFinite(value);
const isGain = (metric) => /acc/.test(metric);
const shown = (value) => (isNumber(value) ? String(+value.toPrecision(4)) : String(value ?? ""));
// Plotly reads tags in any text that it draws.
const inert = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

let models = [];
let families = [];
let sorting = null;
let drawnFilters = "";

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function modelOf(result, place) {
  const settings = Object.entries(result).filter(([name]) => !FACTS.includes(name));
  // A list, such as the filters of each layer, is filtered by its length.
  const numbers = new Map(settings.map(([name, value]) =>
    Array.isArray(value) ? [`number of ${name}`, value.length] : [name, value]));
  const curves = Object.entries(result.metrics ?? {}).filter(([, values]) => Array.isArray(values));
  return {
    result, settings, numbers, curves: new Map(curves),
    number: result.number ?? place, family: String(result.modeltype ?? "unknown"),
  };
}

function lastOf(model, curve) {
  const value = model.curves.get(curve)?.at(-1);
  return isNumber(value) ? value : null;
}

function fillSelect(id, options) {
  byId(id).replaceChildren(...options.map(([value, text]) => element("option", text, { value })));
}

function load({ results, headlines = [], notes = [], confusion = null }) {
  models = results.map(modelOf);
  families = unique(models.map((model) => model.family)).sort();
  sorting = null;
  byId("headlines").replaceChildren(...headlines.map((line) => element("span", line)));
  byId("notes").replaceChildren(...notes.map((line) => element("li", line)));
  byId("data-read").hidden = !notes.length;
  byId("outcome").replaceChildren(...outcome().map((line) => element("p", line)));
  byId("families").replaceChildren(...families.map((family) => {
    const label = element("label", ` ${family}`);
    label.style.color = colourOf(family);
    label.prepend(element("input", "", { type: "checkbox", checked: true, value: family }));
    return label;
  }));
  const names = unique(models.flatMap((model) => [...model.curves.keys()]));
  const metrics = names.filter((name) => !name.startsWith("val_"));
  metrics.sort((a, b) => (a === "loss") - (b === "loss"));
  const parameters = unique(models.flatMap((model) =>
    [...model.numbers].filter(([, value]) => isNumber(value)).map(([name]) => name)));
  fillSelect("metric", metrics.map((name) => [name, name]));
  fillSelect("model", [["", "all"], ...models.map((m) => [m.number, `${m.number}: ${m.family}`])]);
  fillSelect("parameter", [["", "any"], ...parameters.map((name) => [name, name])]);
  byId("rates-section").hidden = !parameters.includes("learning_rate");
  drawConfusion(confusion);
  clearFilters();
}

function nameOf(model) {
  return `candidate ${model.number} (${model.result.transform ?? model.family})`;
}

// Return sentences on the winner and the ensemble. mcfly's results have neither scores nor members.
function outcome() {
  const ranked = models.filter(({ result }) => result.status === "complete" && isNumber(result.score))
    .sort((a, b) => a.result.score - b.result.score);
  if (!ranked.length) return [];
  const [winner] = ranked;
  const predicted = winner.result.confusion ? "probabilities" : "values";
  const weightOf = ({ result }) => (isNumber(result.weight) ? result.weight : 0);
  const members = models.filter((model) => model.result.chosen).sort((a, b) => weightOf(b) - weightOf(a))
    .map((model) => nameOf(model) + (weightOf(model) ? ` at ${Math.round(100 * weightOf(model))}%` : ""));
  const isWeighed = models.some(({ result }) => isNumber(result.cv_score));
  return [
    `Winner: ${nameOf(winner)}, with a score of ${shown(winner.result.score)}.`,
    ...(members.length ? [`Ensemble (the final model): ${members.join(", ")}.`] : []),
    `The score is the mean squared error of the predicted ${predicted} on the validation set. `
      + "The lowest score of a complete training wins."
      + (isWeighed ? " The finalists' errors in cross-validation (cv_score) set their weights." : ""),
  ];
}

function clearFilters() {
  for (const box of byId("families").querySelectorAll("input")) box.checked = true;
  for (const id of ["model", "parameter", "low", "high"]) byId(id).value = "";
  draw();
}

function filtered() {
  const ticked = [...byId("families").querySelectorAll("input:checked")].map((box) => box.value);
  const [number, parameter] = [byId("model").value, byId("parameter").value];
  const [low, high] = [byId("low").valueAsNumber, byId("high").valueAsNumber];
  return models.filter((model) => {
    const value = model.numbers.get(parameter);
    return ticked.includes(model.family)
      && (number === "" || String(model.number) === number)
      && (parameter === "" || (isNumber(value) && !(value < low) && !(value > high)));
  });
}

function colourOf(family) {
  return COLOURS[families.indexOf(family) % COLOURS.length];
}

function plot(id, traces, xaxis, yaxis, size = {}) {
  const axis = ({ title, ...rest }) => ({ title: { text: inert(title), standoff: 12 }, automargin: true, ...rest });
  const layout = {
    xaxis: axis(xaxis), yaxis: axis(yaxis), showlegend: false, hovermode: "closest",
    margin: { l: 50, r: 10, t: 24, b: 44 }, ...size,
  };
  return drawFigure(byId(id), traces, layout, { responsive: !size.width });
}

function filterValues() {
  return JSON.stringify([...byId("filters").elements].map((control) => [control.value, control.checked]));
}

// Leaving a field fires "change". Drawing again then would replace the row that is being clicked.
function drawIfChanged() {
  if (filterValues() !== drawnFilters) draw();
}

function draw() {
  drawnFilters = filterValues();
  const [chosen, metric] = [filtered(), byId("metric").value];
  byId("count").textContent = `${chosen.length} of ${models.length}`;
  byId("empty").hidden = chosen.length > 0;
  for (const id of ["low", "high"]) byId(id).disabled = byId("parameter").value === "";
  drawCurves("validation", chosen, `val_${metric}`);
  drawCurves("training", chosen, metric);
  if (!byId("rates-section").hidden) drawRates(chosen, `val_${metric}`);
  drawTable(chosen, metric);
}

function drawCurves(id, chosen, curve) {
  const traces = chosen.map((model) => {
    const y = model.curves.get(curve) ?? [];
    return {
      x: model.result.epochs ?? y.map((_, epoch) => epoch + 1), y, mode: y.length > 1 ? "lines" : "markers",
      name: inert(`${model.number}: ${model.family}`), hoverlabel: { namelength: -1 },
      line: { color: colourOf(model.family), width: model.result.chosen ? 3 : 1.2 },
    };
  });
  plot(id, traces, { title: "epoch" }, { title: curve, type: isGain(curve) ? "linear" : "log" });
}

function drawRates(chosen, curve) {
  const scored = chosen.filter((model) => lastOf(model, curve) !== null && isNumber(model.result.learning_rate));
  const values = scored.map((model) => lastOf(model, curve));
  const trace = {
    x: scored.map((model) => model.result.learning_rate),
    y: scored.map((model) => model.result.regularization_rate),
    text: scored.map((model, n) => inert(`${model.number}: ${model.family}, ${shown(values[n])}`)),
    mode: "markers", hoverinfo: "text",
    marker: {
      size: 13, color: isGain(curve) ? values : values.map(Math.log10), colorscale: "Viridis",
      reversescale: !isGain(curve), line: { width: 1, color: "#555555" },
      colorbar: { title: { text: inert(isGain(curve) ? curve : `log10 ${curve}`), side: "right" }, thickness: 12 },
    },
  };
  const logarithmic = { type: "log" };
  plot("rates", [trace], { title: "learning_rate", ...logarithmic }, { title: "regularization_rate", ...logarithmic });
}

function drawConfusion(confusion) {
  byId("confusion-section").hidden = !confusion;
  if (!confusion) return;
  byId("confusion-title").textContent = confusion.title;
  const labels = confusion.labels.map(inert);
  const z = labels.map(() => labels.map(() => 0));
  for (const [actual, predicted, count] of confusion.counts) z[actual][predicted] = count;
  const isLarge = labels.length > FEW_CLASSES;
  byId("confusion-section").classList.toggle("wide", isLarge);
  const trace = {
    type: "heatmap", x: labels, y: labels, z, showscale: false, xgap: 1, ygap: 1,
    colorscale: [[0, "#f7f9fb"], [1, "#0072b2"]], textfont: { size: 11 },
    hovertemplate: "%{y} taken for %{x}: %{z}<extra></extra>",
  };
  if (labels.length <= MAX_COUNTED_CLASSES) {
    trace.text = z.map((row) => row.map((count) => (count || !isLarge ? String(count) : "")));
    trace.texttemplate = "%{text}";
  }
  const axis = { type: "category", dtick: 1, showgrid: false };
  plot("confusion", [trace], { title: "predicted", ...axis },
    { title: "true", autorange: "reversed", ...axis }, confusionSize(confusion));
}

// Return a size in pixels that has room for every label, and for the longest count in each cell.
function confusionSize({ labels, counts }) {
  const longest = (values) => values.reduce((most, value) => Math.max(most, String(value).length), 0);
  const margin = 80 + 7 * longest(labels);
  const cell = labels.length > MAX_COUNTED_CLASSES ? 15
    : Math.max(26, 6 + 7 * longest(counts.map(([, , count]) => count)));
  return {
    width: Math.max(440, margin + cell * labels.length),
    height: Math.max(320, margin + Math.min(cell, 26) * labels.length),
  };
}

function drawTable(chosen, metric) {
  const rates = ["learning_rate", "regularization_rate"];
  const hasScores = models.some((model) => isNumber(model.result.score));
  const columns = new Map([
    ["model", (model) => model.number],
    ["family", (model) => model.family],
    ...["score", "cv_score"].filter((name) => models.some((model) => isNumber(model.result[name])))
      .map((name) => [name, (model) => model.result[name]]),
    [`val_${metric}`, (model) => lastOf(model, `val_${metric}`)],
    [metric, (model) => lastOf(model, metric)],
    ["val_loss", (model) => lastOf(model, "val_loss")],
    ...rates.map((name) => [name, (model) => model.result[name]]),
    ["seconds", (model) => model.result.seconds],
    ["status", (model) => model.result.status],
    ["shape", (model) => model.settings.filter(([name]) => !rates.includes(name))
      .map(([name, value]) => `${name} ${JSON.stringify(value)}`).join(", ")],
  ]);
  const bestFirst = hasScores ? { name: "score", sign: 1 } : { name: `val_${metric}`, sign: isGain(metric) ? -1 : 1 };
  const order = columns.has(sorting?.name) ? sorting : bestFirst;
  byId("headings").replaceChildren(...[...columns.keys()].map((name) => {
    const heading = element("th");
    if (name === order.name) heading.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
    const button = element("button", "", {
      onclick() {
        sorting = { name, sign: name === order.name ? -order.sign : 1 };
        drawTable(chosen, metric);
      },
    });
    // A long name may wrap after each underscore.
    button.append(...name.split(/(?<=_)/).flatMap((part) => [element("wbr"), part]).slice(1));
    heading.append(button);
    return heading;
  }));
  const key = columns.get(order.name);
  // What is missing comes last, in either direction.
  const sorted = [...chosen].sort((a, b) => (key(a) == null) - (key(b) == null)
    || order.sign * ((key(a) > key(b)) - (key(a) < key(b))));
  byId("rows").replaceChildren(...sorted.map((model) => {
    const row = element("tr", "", { className: model.result.chosen ? "chosen" : "" });
    row.append(...[...columns.values()].map((cell) => element("td", shown(cell(model)))));
    row.onclick = () => {
      byId("model").value = byId("model").value === "" ? model.number : "";
      draw();
    };
    return row;
  }));
}

// Return the results in a file, or null if it holds anything else.
async function readResults(file) {
  if (file.size > MAX_FILE_BYTES) return null;
  try {
    // Python writes these three, which JSON does not have. Strings are matched so that they stay.
    const results = JSON.parse((await file.text()).replace(/("(?:[^"\\]|\\.)*")|-?\bInfinity\b|\bNaN\b/g,
      (_, string) => string ?? "null"));
    const hasCurves = (result) => Object.values(result?.metrics ?? {}).some(Array.isArray);
    return Array.isArray(results) && results.some(hasCurves) && results.every((result) => result?.metrics)
      ? results : null;
  } catch {
    return null;
  }
}

byId("file").onchange = async ({ target }) => {
  const [file] = target.files;
  if (!file) return;
  target.value = ""; // Otherwise picking the same file again fires no event.
  const results = await readResults(file);
  byId("problem").textContent = results ? "" : `${file.name} does not hold the results of a search. `
    + `Choose a search's results.json, or mcfly's results file, of at most ${MAX_FILE_BYTES >> 20} MiB.`;
  if (results) load({ results, headlines: [file.name] });
};
// After Back, a browser may restore the controls without any event of theirs.
window.onpageshow = byId("filters").oninput = byId("filters").onchange = drawIfChanged;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("clear").onclick = clearFilters;
load(JSON.parse(byId("data").textContent));
