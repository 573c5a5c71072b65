"use strict";

// Labels each log axis at 1, 2 and 5 times the powers of ten, or at fewer places if those would
// touch. Plotly's own choice has bare digits, or whole labels that overlap. Call it after each drawing.
function labelLogAxes(figure) {
  const axes = Object.entries(figure.layout).filter(([name]) => /^[xy]axis/.test(name));
  const changes = {};
  for (const [name, { type, range, domain = [0, 1] }] of axes) {
    if (type !== "log" || !range) continue;
    const [size, labelSize] = name.startsWith("x") ? [figure.clientWidth, 70] : [figure.clientHeight, 18];
    const decades = Math.abs(range[1] - range[0]);
    const decadesPerLabel = (labelSize * decades) / (size * (domain[1] - domain[0]));
    const dtick = decadesPerLabel < Math.log10(2) ? "D2" : Math.ceil(decadesPerLabel);
    // Within one decade, Plotly's evenly spaced ticks are right.
    const ticks = decades < 1 ? { tickmode: "auto" } : { tickmode: "linear", dtick };
    for (const [key, value] of Object.entries({ ...ticks, tickformat: "~g" })) {
      if (figure.layout[name][key] !== value) changes[`${name}.${key}`] = value;
    }
  }
  if (Object.keys(changes).length) Plotly.relayout(figure, changes);
}

// Draws a figure, or draws it again, and keeps its log axes labelled when they are zoomed.
async function drawFigure(figure, traces, layout, config) {
  const isNew = !figure.layout;
  const buttons = { displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]] };
  await Plotly.react(figure, traces, layout, { ...buttons, ...config });
  if (isNew) figure.on("plotly_afterplot", () => setTimeout(labelLogAxes, 0, figure));
  labelLogAxes(figure);
}
