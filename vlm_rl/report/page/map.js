"use strict";
// GeoSpot's map. Its units are degrees: x is the longitude, and y the latitude's negative.

const WORLD = { x: -180, y: -90, width: 360, height: 180 };
const CLOSEST = 3; // degrees across
const DOT_REACH = 8; // pixels
const MISSES_LISTED = 6;

const distanceOf = (one) => one.guess && one.km !== null ? `, ${Math.round(one.km).toLocaleString("en")} km off` : "";

/** Buttons under the map, each with an episode's image, that lead to the episodes. */
function listEpisodes(heading, guesses) {
  function entry(one) {
    const card = one.card && named(nameOf(one.card)), digest = card?.images.find(isKept);
    const facts = `${one.title}, row ${one.row}${distanceOf(one)}${card ? "" : ". Its episode is not on this page."}`;
    const words = div("", element("small", {}, facts), tag(one.reply));
    return element("button", { type: "button", disabled: !card, onclick: () => showCard(one.card) }, digest && image(digest), words);
  }
  document.getElementById("map-episodes").replaceChildren(element("h4", {}, heading), div("entries", ...guesses.map(entry)));
}

function drawMap({ layers, land, lakes, borders }) {
  const node = document.querySelector("#map .plot"), hidden = new Set();
  const outline = (name, lines, end) =>
    shape("path", { class: name, d: lines.map((line) => `M${line.map(([lon, lat]) => `${lon},${-lat}`).join("L")}${end}`).join("") });
  const svg = shape("svg", {}, outline("land", land, "Z"), outline("lakes", lakes, "Z"), outline("borders", borders, ""));
  const at = ([lat, lon]) => `${lon},${-lat}`;

  // A dot is a line of no length, so that it keeps its size at any zoom.
  const dot = (name, position) => shape("path", { class: name, d: `M${at(position)}h0` });
  const truths = new Map(layers.flatMap((layer) => layer.guesses).map((one) => [at(one.truth), one]));
  const groups = new Map([["Truth", shape("g", {}, ...[...truths.values()].map((one) => dot("truth", one.truth)))]]);
  for (const { role, title, guesses } of layers) {
    const placed = guesses.filter((one) => one.guess);
    const misses = shape("path", { class: "miss", d: placed.map((one) => `M${at(one.guess)}L${at(one.truth)}`).join("") });
    const dots = placed.map((one) => dot("guess", one.guess));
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

  /** Every episode with a dot under the pointer, since dots hide each other. */
  function episodesAt(event) {
    const { x, y } = under(event), reach = DOT_REACH / svg.getScreenCTM().a;
    const isNear = (position) => position && Math.hypot(position[1] - x, -position[0] - y) <= reach;
    return everyGuess.filter((one) => !hidden.has(one.title) && (isNear(one.guess) || (!hidden.has("Truth") && isNear(one.truth))));
  }
  const everyGuess = layers.flatMap(({ title, guesses }) => guesses.map((one) => ({ ...one, title })));
  onPoint(svg, (event) => {
    const found = episodesAt(event), lines = found.slice(0, 3).map((one) => `${one.title}, row ${one.row}${distanceOf(one)}: ${one.reply}`);
    showTooltip(event, ...lines, ...(found.length > 3 ? [`and ${found.length - 3} more: click to list them`] : []));
  });
  svg.addEventListener("click", (event) => {
    const found = dragged ? [] : episodesAt(event), cards = new Set(found.map((one) => one.card && nameOf(one.card)));
    if (!found.length) return;
    showTooltip(event);
    if (cards.size === 1 && found[0].card && showCard(found[0].card)) return;
    listEpisodes(`${found.length} ${found.length > 1 ? "episodes" : "episode"} at this dot`, found);
    document.getElementById("map-episodes").scrollIntoView({ block: "nearest" });
  });
  const misses = everyGuess.filter((one) => one.farthest && one.title === layers.at(-1).title).sort((a, b) => b.km - a.km);
  const isFirstOfItsRow = (one) => misses.find((other) => other.row === one.row) === one;
  if (misses.length) listEpisodes("The farthest misses", misses.filter(isFirstOfItsRow).slice(0, MISSES_LISTED));

  const button = (text, ariaLabel, onclick) => element("button", { type: "button", ariaLabel, title: ariaLabel, onclick }, text);
  const controls = [button("+", "Zoom in", () => zoom(2)), button("−", "Zoom out", () => zoom(0.5)), button("⌂", "Whole world", () => show(WORLD))];
  show(WORLD);
  node.append(svg, element("div", { className: "zoom" }, ...controls));
  const colours = new Map([...layers.map(({ role, title }) => [title, `var(--${role})`]), ["Truth", "var(--truth)"]]);
  node.after(legend(colours, hidden, () => groups.forEach((group, name) => { group.style.display = hidden.has(name) ? "none" : ""; })));
}

if (data.geospot) drawMap(data.geospot);
