"use strict";
// GeoSpot's map. Its units are degrees: x is the longitude, and y the latitude's negative.

const WORLD = { x: -180, y: -90, width: 360, height: 180 };
const CLOSEST = 3; // degrees across

function drawMap({ layers, land, lakes, borders }) {
  const node = document.querySelector("#map .plot"), hidden = new Set();
  const outline = (name, lines, end) =>
    shape("path", { class: name, d: lines.map((line) => `M${line.map(([lon, lat]) => `${lon},${-lat}`).join("L")}${end}`).join("") });
  const svg = shape("svg", {}, outline("land", land, "Z"), outline("lakes", lakes, "Z"), outline("borders", borders, ""));
  const at = ([lat, lon]) => `${lon},${-lat}`;

  // A dot is a line of no length, so that it keeps its size at any zoom.
  function dot(name, position, one) {
    const path = shape("path", { class: name, d: `M${at(position)}h0` });
    const distance = one.guess && one.km !== null ? [`${Math.round(one.km)} km off`] : [];
    path.onpointermove = (event) => showTooltip(event, `row ${one.row}: ${one.reply}`, ...distance);
    path.onpointerleave = showTooltip;
    path.onclick = (event) => {
      if (dragged) return;
      const isShown = one.card && showCard(one.card);
      showTooltip(event, ...(isShown ? [] : ["Its episode is not on this page."]));
    };
    return path;
  }
  const truths = new Map(layers.flatMap((layer) => layer.guesses).map((one) => [at(one.truth), one]));
  const groups = new Map([["Truth", shape("g", {}, ...[...truths.values()].map((one) => dot("truth", one.truth, one)))]]);
  for (const { role, title, guesses } of layers) {
    const placed = guesses.filter((one) => one.guess);
    const misses = shape("path", { class: "miss", d: placed.map((one) => `M${at(one.guess)}L${at(one.truth)}`).join("") });
    const dots = placed.map((one) => dot("guess", one.guess, one));
    groups.set(title, shape("g", { class: role, style: `color: var(--${role})` }, misses, ...dots));
  }
  svg.append(...groups.values());

  let view = WORLD, held = null, dragged = false;
  function show({ x, y, width }) {
    const height = width * WORLD.height / WORLD.width;
    const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
    view = { x: clamp(x, -180, 180 - width), y: clamp(y, -90, 90 - height), width, height };
    svg.setAttribute("viewBox", Object.values(view).join(" "));
    svg.style.touchAction = width < WORLD.width ? "none" : "auto"; // a finger scrolls the page, until it is zoomed
  }
  const under = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  function zoom(factor, { x, y } = { x: view.x + view.width / 2, y: view.y + view.height / 2 }) {
    const width = Math.max(CLOSEST, Math.min(WORLD.width, view.width / factor)), share = width / view.width;
    show({ x: x - (x - view.x) * share, y: y - (y - view.y) * share, width });
  }
  svg.ondblclick = (event) => zoom(2, under(event));
  svg.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey && view.width === WORLD.width) return; // the page scrolls past a whole world
    event.preventDefault();
    zoom(2 ** (-event.deltaY / 200), under(event));
  }, { passive: false });
  svg.onpointerdown = (event) => {
    held = { point: under(event), from: [event.clientX, event.clientY] };
    dragged = false;
  };
  svg.onpointermove = (event) => {
    if (!held || !event.buttons) return;
    dragged ||= Math.hypot(event.clientX - held.from[0], event.clientY - held.from[1]) > 4;
    const { x, y } = under(event);
    if (dragged) show({ ...view, x: view.x + held.point.x - x, y: view.y + held.point.y - y });
  };
  svg.onpointerleave = () => { held = null; };

  const button = (text, ariaLabel, onclick) => element("button", { type: "button", ariaLabel, title: ariaLabel, onclick }, text);
  const controls = [button("+", "Zoom in", () => zoom(2)), button("−", "Zoom out", () => zoom(0.5)), button("⌂", "Whole world", () => show(WORLD))];
  show(WORLD);
  node.append(svg, element("div", { className: "zoom" }, ...controls));
  const colours = new Map([...layers.map(({ role, title }) => [title, `var(--${role})`]), ["Truth", "var(--truth)"]]);
  node.after(legend(colours, hidden, () => groups.forEach((group, name) => { group.style.display = hidden.has(name) ? "none" : ""; })));
}

if (data.geospot) drawMap(data.geospot);
