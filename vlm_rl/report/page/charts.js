"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const PALETTE = ["#2563c9", "#d9822b", "#1d9a62", "#c2362f", "#8b5cb8", "#1ba3b5", "#c9569b", "#8a6d3b", "#7b8694", "#9aa520"];
const style = getComputedStyle(document.body);
const named = (name) => style.getPropertyValue(`--${name}`);
const numbered = (place) => PALETTE[place % PALETTE.length];

/** Strings among the children become text nodes, so nothing that a run holds is ever parsed as markup. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === ""));
  return node;
}

/** Plotly reads tags and entities in its labels. */
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const plots = [];
const hiddenNames = new WeakMap(); // for each legend's place on the page

/** A plot is drawn when it first comes into view, so that a page of many opens quickly. */
function plot(figure, traces, layout, legendPlace = figure) {
  const node = figure.querySelector(".plot");
  const common = {
    font: { family: style.fontFamily, size: 11, color: named("faint") },
    margin: { l: 44, r: 8, t: 16, b: 34 }, // fixed, since automatic ones draw each plot again
    showlegend: false,
    hoverlabel: { namelength: 60 },
    ...(matchMedia("(pointer: coarse)").matches && { dragmode: false }), // a finger scrolls the page
  };
  const config = { displayModeBar: false, responsive: true, scrollZoom: false };
  const draw = () => {
    const hidden = hiddenNames.get(legendPlace);
    const shown = traces.map((trace) => ({ ...trace, visible: !hidden?.has(trace.legendgroup) }));
    node.querySelector(".sketch")?.remove();
    Plotly.react(node, shown, { ...common, ...layout }, config);
  };
  plots.push({ node, draw, legendPlace });
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    setTimeout(draw); // a task each, so that the page answers between plots
  });
  addEventListener("load", () => observer.observe(node)); // Plotly is the page's last script
}

/** Buttons that hide and show the traces of a `legendgroup`. Unlike Plotly's own legend, they wrap on a phone. */
function legend(place, colours, hidden = new Set()) {
  hiddenNames.set(place, hidden);
  const buttons = [...colours].map(([name, colour]) => {
    const swatch = element("i", { className: "swatch", style: `background: ${colour}` });
    const button = element("button", { type: "button", ariaPressed: !hidden.has(name) }, swatch, element("bdi", {}, name));
    button.onclick = () => {
      if (!hidden.delete(name)) hidden.add(name);
      button.ariaPressed = !hidden.has(name);
      for (const one of plots) if (one.legendPlace === place && one.node.data) one.draw();
    };
    return button;
  });
  return element("div", { className: "legend" }, ...buttons);
}

const axis = (more) => ({ gridcolor: "#eef0f4", zeroline: false, exponentformat: "e", ...more });

function stageMarks(stages) {
  const line = { color: "#aab2be", width: 1, dash: "dot" };
  return {
    shapes: stages.map(({ step }) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line, layer: "below" })),
    annotations: stages.map(({ step, index }) => (
      { x: step, yref: "paper", y: 1, yanchor: "bottom", text: String(index), showarrow: false, borderpad: 0 }
    )),
  };
}

/** The bare lines and their ranges, shown for the seconds that Plotly takes to start on a slow machine. */
function sketch(figure, traces) {
  const ends = (key) => [Math.min, Math.max].map((pick) => pick(...traces.flatMap((trace) => trace[key]).filter(Number.isFinite)));
  const [[left, right], [low, high]] = [ends("x"), ends("y")];
  if (!(low <= high)) return;
  const canvas = element("canvas", { width: 600, height: 300, style: "display: block; width: 100%; height: 85%" });
  const pen = canvas.getContext("2d");
  pen.lineWidth = 3;
  for (const { x, y, line } of traces) {
    pen.beginPath();
    pen.strokeStyle = line.color;
    y.forEach((value, at) => value === null || pen.lineTo(600 * (x[at] - left) / (right - left || 1), 295 - 290 * (value - low) / (high - low || 1)));
    pen.stroke();
  }
  const range = element("small", {}, `${+low.toPrecision(3)} to ${+high.toPrecision(3)}, steps ${Math.round(left)} to ${Math.round(right)}`);
  figure.querySelector(".plot").append(element("div", { className: "sketch", style: "height: 100%" }, canvas, range));
}

function drawCurves(curves) {
  const shared = document.getElementById("shared-legend");
  const coloursOf = (lines) => new Map(lines.map((line, place) => [line.name, numbered(line.colour ?? place)]));
  shared?.append(legend(shared, coloursOf(curves.main.flatMap((chart) => chart.lines))));
  for (const figure of document.querySelectorAll("figure[data-group]")) {
    const { lines } = curves[figure.dataset.group][figure.dataset.place];
    const colours = coloursOf(lines);
    const traces = lines.map(({ name, x, y, sparse, colour }) => ({
      x, y,
      name: literal(name),
      legendgroup: name,
      mode: sparse || x.length < 3 ? "lines+markers" : "lines",
      line: { color: colours.get(name), width: 1.7, dash: sparse ? "dot" : colour >= PALETTE.length ? "dash" : "solid" },
    }));
    const lastStep = Math.max(...lines.map((line) => line.x.at(-1)));
    const xaxis = axis({ title: { text: "step", standoff: 2 }, showgrid: false, ...(lastStep < 8 && { dtick: 1 }) });
    const layout = { xaxis, yaxis: axis(), hovermode: shared ? "closest" : "x unified", ...stageMarks(curves.stages) };
    if (figure.dataset.group === "main") sketch(figure, traces);
    plot(figure, traces, layout, shared ?? figure);
    if (!shared && figure.dataset.group === "main") figure.append(legend(figure, colours));
  }
}

function drawMap({ layers, land }) {
  const figure = document.getElementById("map");
  const geo = (points, more) => (
    { type: "scattergeo", lat: points.map((at) => at?.[0] ?? null), lon: points.map((at) => at?.[1] ?? null), ...more }
  );
  const paths = (lines, more) => geo(lines.flatMap((line) => [...line, null]), { mode: "lines", hoverinfo: "skip", ...more });
  const describe = ({ row, reply, guess, km }) =>
    `row ${row}: ${literal(reply)}` + (guess && km !== null ? `<br>${Math.round(km)} km off` : "");
  const dots = (guesses, which, more) =>
    geo(guesses.map((one) => one[which]), { mode: "markers", text: guesses.map(describe), hoverinfo: "text", ...more });

  const rings = land.map((ring) => ring.map(([lon, lat]) => [lat, lon]));
  const traces = [paths(rings, { fill: "toself", fillcolor: "#f1f3f6", line: { color: "#bcc4cf", width: 0.6 } })];
  for (const { role, title, guesses } of layers) {
    const placed = guesses.filter((one) => one.guess), color = named(role), own = { legendgroup: title };
    traces.push(
      paths(placed.map((one) => [one.guess, one.truth]), { ...own, line: { color, width: 1.2 }, opacity: 0.55 }),
      dots(placed, "guess", { ...own, marker: { color, size: 6 } }),
    );
  }
  const marker = { symbol: "circle-open", size: 9, color: named("ink") };
  const truths = new Map(layers.flatMap((layer) => layer.guesses).map((one) => [one.row, one]));
  traces.push(dots([...truths.values()], "truth", { legendgroup: "Truth", marker }));

  const colours = new Map([...layers.map(({ role, title }) => [title, named(role)]), ["Truth", `radial-gradient(white 45%, ${named("ink")} 50%)`]]);
  figure.querySelector(".plot").after(legend(figure, colours));
  // With its own base map hidden, Plotly has nothing to fetch.
  const view = { visible: false, projection: { type: "natural earth" }, lataxis: { range: [-58, 85] } };
  plot(figure, traces, { geo: view, margin: { l: 0, r: 0, t: 0, b: 0 } });
}

function drawWithin(lines) {
  const figure = document.getElementById("within");
  const traces = lines.map(({ role, name, km, share }) => ({
    type: "bar", x: km.map(String), y: share,
    name: literal(name), legendgroup: name, marker: { color: named(role) },
  }));
  const xaxis = axis({ type: "category", title: { text: "guesses within this many km" } });
  plot(figure, traces, { xaxis, yaxis: axis({ tickformat: ".0%", rangemode: "nonnegative" }), hovermode: "x unified" });
  figure.append(legend(figure, new Map(lines.map(({ role, name }) => [name, named(role)]))));
}

for (const swatch of document.querySelectorAll("[data-colour]")) swatch.style.background = numbered(swatch.dataset.colour);
drawCurves(data.curves);
if (data.geospot) drawMap(data.geospot);
if (data.geospot?.within.length) drawWithin(data.geospot.within);
