"use strict";

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"];
const FACTS = ["metrics", "modeltype", "status", "number", "epochs", "seconds", "started", "steps",
  "score", "confusion", "chosen", "hyperparameters"];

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

function load({ results, headlines = [], confusion = null }) {
  models = results.map(modelOf);
  families = unique(models.map((model) => model.family)).sort();
  sorting = null;
  byId("headlines").replaceChildren(...headlines.map((line) => element("span", line)));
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
  drawConfusion(confusion);
  clearFilters();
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

function plot(id, traces, xaxis, yaxis) {
  const axis = ({ title, ...rest }) => ({ title: { text: inert(title), standoff: 12 }, automargin: true, ...rest });
  const layout = {
    xaxis: axis(xaxis), yaxis: axis(yaxis), showlegend: false, hovermode: "closest",
    margin: { l: 50, r: 10, t: 24, b: 44 },
  };
  const config = { displaylogo: false, responsive: true, modeBarButtons: [["resetScale2d", "toImage"]] };
  return Plotly.react(id, traces, layout, config);
}

function draw() {
  const [chosen, metric] = [filtered(), byId("metric").value];
  byId("count").textContent = `${chosen.length} of ${models.length}`;
  for (const id of ["low", "high"]) byId(id).disabled = byId("parameter").value === "";
  drawCurves("validation", chosen, `val_${metric}`);
  drawCurves("training", chosen, metric);
  drawRates(chosen, `val_${metric}`);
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
  const scored = chosen.filter((model) => lastOf(model, curve) !== null);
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
  const logarithmic = { type: "log", exponentformat: "power" };
  plot("rates", [trace], { title: "learning_rate", ...logarithmic }, { title: "regularization_rate", ...logarithmic });
}

function drawConfusion(confusion) {
  byId("confusion-section").hidden = !confusion;
  if (!confusion) return;
  byId("confusion-title").textContent = confusion.title;
  const labels = confusion.labels.map(inert);
  const z = labels.map(() => labels.map(() => 0));
  for (const [actual, predicted, count] of confusion.counts) z[actual][predicted] = count;
  const trace = {
    type: "heatmap", x: labels, y: labels, z, showscale: false,
    colorscale: [[0, "#ffffff"], [1, "#0072b2"]], texttemplate: labels.length <= 20 ? "%{z}" : "",
    hovertemplate: "%{y} taken for %{x}: %{z}<extra></extra>",
  };
  plot("confusion", [trace], { title: "predicted", type: "category" },
    { title: "true", type: "category", autorange: "reversed" });
}

function drawTable(chosen, metric) {
  const rates = ["learning_rate", "regularization_rate"];
  const columns = new Map([
    ["model", (model) => model.number],
    ["family", (model) => model.family],
    [`val_${metric}`, (model) => lastOf(model, `val_${metric}`)],
    [metric, (model) => lastOf(model, metric)],
    ["val_loss", (model) => lastOf(model, "val_loss")],
    ...rates.map((name) => [name, (model) => model.result[name]]),
    ["seconds", (model) => model.result.seconds],
    ["status", (model) => model.result.status],
    ["shape", (model) => model.settings.filter(([name]) => !rates.includes(name))
      .map(([name, value]) => `${name} ${JSON.stringify(value)}`).join(", ")],
  ]);
  const order = columns.has(sorting?.name) ? sorting : { name: `val_${metric}`, sign: isGain(metric) ? -1 : 1 };
  byId("headings").replaceChildren(...[...columns.keys()].map((name) => {
    const heading = element("th");
    if (name === order.name) heading.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
    heading.append(element("button", name, {
      onclick() {
        sorting = { name, sign: name === order.name ? -order.sign : 1 };
        drawTable(chosen, metric);
      },
    }));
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

function parseResults(text) {
  // Python writes these three, which JSON does not have. Strings are matched so that they stay.
  const results = JSON.parse(text.replace(/("(?:[^"\\]|\\.)*")|-?\bInfinity\b|\bNaN\b/g,
    (_, string) => string ?? "null"));
  if (!Array.isArray(results) || !results.every((result) => result?.metrics)) {
    throw new Error("it is not a list of models with their metrics");
  }
  return results;
}

byId("file").onchange = async ({ target: { files: [file] } }) => {
  if (!file) return;
  try {
    load({ results: parseResults(await file.text()), headlines: [file.name] });
    byId("problem").textContent = "";
  } catch (error) {
    byId("problem").textContent = `${file.name} cannot be shown: ${error.message}`;
  }
};
byId("filters").oninput = byId("filters").onchange = draw;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("clear").onclick = clearFilters;
load(JSON.parse(byId("data").textContent));
