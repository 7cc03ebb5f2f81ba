"use strict";
// Curves and bars, as plain SVG: a charting library takes seconds to start.

const PALETTE = ["#3b78de", "#d9822b", "#1d9a62", "#d6473f", "#9a6bc9", "#1ba3b5", "#c9569b", "#9c7d47", "#7b8694", "#9aa520"];
const MARGIN = { left: 46, right: 10, top: 16, bottom: 32 };
const numbered = (place) => PALETTE[place % PALETTE.length];

function short(value) {
  const size = Math.abs(value), rounded = Number(value.toPrecision(6));
  return size && (size < 1e-3 || size >= 1e6) ? Number(value.toPrecision(3)).toExponential() : String(rounded);
}

function ticks(low, high, count, smallest = 0) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(smallest, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, place) => (first + place) * step);
}

function extent(values, padding) {
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const reach = high - low > 1e-9 * Math.abs(high) ? (high - low) * padding : Math.abs(high) / 10 || 1;
  return [low - reach, high + reach];
}

/** An empty chart with its grid, and the functions from values to pixels. */
function frame(node, [left, right], [low, high], xTitle, yLabel = short) {
  const width = node.clientWidth, height = node.clientHeight;
  const inner = width - MARGIN.left - MARGIN.right, floor = height - MARGIN.bottom;
  const x = (value) => MARGIN.left + inner * (value - left) / (right - left);
  const y = (value) => floor - (floor - MARGIN.top) * (value - low) / (high - low);
  const svg = shape("svg", { width, height, role: "img", "aria-label": node.previousElementSibling.textContent });
  const label = (text, at, level, anchor = "middle", more = {}) =>
    svg.append(shape("text", { x: at, y: level, "text-anchor": anchor, ...more }, text));
  for (const value of ticks(low, high, 5)) {
    svg.append(shape("path", { class: "grid", d: `M${MARGIN.left},${y(value)}h${inner}` }));
    label(yLabel(value), MARGIN.left - 5, y(value) + 4, "end");
  }
  label(xTitle, MARGIN.left + inner / 2, height - 2);
  node.replaceChildren(svg);
  const valueAt = (event) => left + (right - left) * (event.clientX - svg.getBoundingClientRect().left - MARGIN.left) / inner;
  return { svg, x, y, label, floor, inner, valueAt };
}

/** Now, and whenever its width changes, as when a folded section opens. */
function keepDrawn(node, draw) {
  let width = 0;
  const update = () => width !== (width = node.clientWidth) && width && draw();
  new ResizeObserver(update).observe(node);
  if (!node.closest("details:not([open])")) update();
}

function lineChart(node, lines, hidden, { stages = [], boundaries = [], byTime = false }) {
  let zoom = null;
  function draw() {
    const range = zoom ?? extent([...lines.flatMap((line) => line.x), ...boundaries.map((one) => one.step)], 0.02);
    const isInRange = ({ step }) => step >= range[0] && step <= range[1];
    const shown = lines.filter((line) => !hidden.has(line.name));
    const inView = shown.flatMap((line) => line.y.filter((_, at) => line.x[at] >= range[0] && line.x[at] <= range[1]));
    const xTitle = byTime ? "minutes of training" : "step";
    const { svg, x, y, label, floor, inner, valueAt } = frame(node, range, extent(inView.length ? inView : [0], 0.06), xTitle);
    for (const step of ticks(...range, inner / 60, byTime ? 0 : 1)) label(short(step), x(step), floor + 14);
    for (const { step, index } of stages.filter(isInRange)) {
      svg.append(shape("path", { class: "stage", "data-step": step, d: `M${x(step)},${MARGIN.top}V${floor}` }));
      label(String(index), x(step), MARGIN.top - 4);
    }
    for (const { step, colour } of boundaries.filter((one) => isInRange(one) && !hidden.has(one.name))) {
      const style = colour === undefined ? "" : `stroke: ${numbered(colour)}`;
      svg.append(shape("path", { class: "boundary", style, "data-step": step, d: `M${x(step)},${MARGIN.top}V${floor}` }));
      if (style || stages.length) continue; // there is no room for words
      if (x(step) - MARGIN.left > 60) label("warm start", x(step) - 4, MARGIN.top - 4, "end");
      if (MARGIN.left + inner - x(step) > 20) label("RL", x(step) + 4, MARGIN.top - 4, "start");
    }
    // An inner svg clips what a zoom leaves outside.
    const area = shape("svg", { x: MARGIN.left, width: inner, height: floor, viewBox: `${MARGIN.left} 0 ${inner} ${floor}` });
    svg.append(area);
    for (const line of shown) {
      const points = line.x.map((step, at) => [x(step).toFixed(1), y(line.y[at]).toFixed(1)]);
      const dots = line.sparse || points.length < 3 ? points.map(([cx, cy]) => shape("circle", { cx, cy, r: 3 })) : [];
      const path = shape("path", { d: `M${points.join("L")}`, "stroke-dasharray": line.dashes });
      area.append(Object.assign(shape("g", { class: "trace", style: `color: ${line.ink}` }, path, ...dots), { line }));
    }

    let start = null;
    const band = area.appendChild(shape("rect", { class: "band", y: MARGIN.top, height: floor }));
    svg.onpointerdown = (event) => {
      if (event.pointerType === "touch") return; // a finger scrolls the page
      start = valueAt(event);
      svg.setPointerCapture(event.pointerId);
    };
    onPoint(svg, (event) => {
      const step = valueAt(event);
      band.setAttribute("x", x(Math.min(start ?? step, step)));
      band.setAttribute("width", Math.abs(x(step) - x(start ?? step)) || 1);
      const nearest = (line) => line.x.reduce((best, own, at) => Math.abs(own - step) < Math.abs(line.x[best] - step) ? at : best, 0);
      const when = (value) => byTime ? `after ${value} min` : `at step ${value}`;
      const describe = (line, at = nearest(line)) => [swatch(line.ink), `${short(line.y[at])} ${when(line.x[at])}: `, element("bdi", {}, line.name)];
      showTooltip(event, ...shown.slice(0, 20).map((line) => describe(line)));
    }, () => band.setAttribute("width", 0));
    svg.onpointerup = (event) => {
      const [from, to] = [start ?? valueAt(event), valueAt(event)];
      start = null;
      if (Math.abs(x(to) - x(from)) < 8) return;
      zoom = [Math.min(from, to), Math.max(from, to)];
      showTooltip(event);
      draw();
    };
  }
  node.ondblclick = () => {
    zoom = null;
    draw();
  };
  keepDrawn(node, draw);
  return draw;
}

function drawCurves(curves) {
  const shared = document.getElementById("shared-legend"), hiddenEverywhere = new Set(), redraws = [];
  const styled = (lines) => lines.map((line, place) => (
    { ...line, ink: numbered(line.colour ?? place), dashes: line.sparse ? "2 4" : line.colour >= PALETTE.length ? "7 4" : "none" }
  ));
  const coloursOf = (lines) => new Map(lines.map((line) => [line.name, line.ink]));
  for (const figure of document.querySelectorAll("figure[data-group]")) {
    const chart = curves[figure.dataset.group][figure.dataset.place], lines = styled(chart.lines);
    const hidden = shared ? hiddenEverywhere : new Set();
    redraws.push(lineChart(figure.querySelector(".plot"), lines, hidden, chart.by_time ? { byTime: true } : curves));
    if (!shared && figure.dataset.group === "main") figure.append(legend(coloursOf(lines), hidden, redraws.at(-1)));
  }
  const everyLine = curves.main.flatMap((chart) => styled(chart.lines));
  shared?.append(legend(coloursOf(everyLine), hiddenEverywhere, () => redraws.forEach((redraw) => redraw())));
}

function drawWithin(lines) {
  const node = document.querySelector("#within .plot"), hidden = new Set(), { km } = lines[0];
  const percent = (share) => `${Math.round(100 * share)}%`;
  function draw() {
    const shown = lines.filter((line) => !hidden.has(line.name));
    const { svg, x, y, label, floor } = frame(node, [0, km.length], [0, 1], "guesses within this many km", percent);
    km.forEach((distance, at) => label(String(distance), x(at + 0.5), floor + 14));
    const width = 0.8 * (x(1) - x(0)) / shown.length;
    shown.forEach(({ role, name, share }, place) => {
      const bars = share.map((own, at) => {
        const bar = shape("rect", { x: x(at + 0.1) + place * width, y: y(own), width, height: floor - y(own) });
        onPoint(bar, (event) => showTooltip(event, `${name}: ${percent(own)}`));
        return bar;
      });
      svg.append(Object.assign(shape("g", { class: "trace", style: `color: var(--${role})` }, ...bars), { line: { name, y: share } }));
    });
  }
  keepDrawn(node, draw);
  node.after(legend(new Map(lines.map(({ role, name }) => [name, `var(--${role})`])), hidden, draw));
}

for (const one of document.querySelectorAll("[data-colour]")) one.style.background = numbered(one.dataset.colour);
drawCurves(data.curves);
if (data.geospot?.within.length) drawWithin(data.geospot.within);
