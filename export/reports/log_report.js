"use strict";

const { traces, layout, runs } = JSON.parse(document.getElementById("data").textContent);
const figure = document.getElementById("figure");
const hidden = new Set();

// A legend entry stands for a run or for an output, and so for several curves.
function toggle({ curveNumber }) {
  const [key] = traces[curveNumber].meta;
  if (!hidden.delete(key)) hidden.add(key);
  const visible = traces.map(({ meta }) => (meta.some((each) => hidden.has(each)) ? "legendonly" : true));
  const marks = (figure.layout.shapes ?? []).map(({ name }, n) => [`shapes[${n}].visible`, !hidden.has(name)]);
  Plotly.update(figure, { visible }, Object.fromEntries(marks));
  return false;
}

for (const { name, path, note } of runs) {
  const row = document.getElementById("runs").insertRow();
  for (const text of [name, name === path ? "" : path, note]) row.insertCell().textContent = text;
}
drawFigure(figure, traces, layout, { responsive: true }).then(() => figure.on("plotly_legendclick", toggle));
