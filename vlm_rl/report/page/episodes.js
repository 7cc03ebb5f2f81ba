"use strict";
// The episode browser. The filters live in the address, so that Back and reloading bring them and their results.

const CARDS_AT_ONCE = 10;
const FRAME_MILLISECONDS = 600;
const STOPS = { length: "cut off: reply too long", context: "cut off: context full", turns: "cut off: too many turns" };

const div = (className, ...children) => element("div", { className }, ...children);
const tag = (text, className = "") => element("bdi", { className }, text);
const text = (content, className = "") => div(`text ${className}`, content);
const labelled = (label, ...contents) => div("labelled", element("small", {}, label), div("", ...contents));
const figure = (value) => value?.toFixed(3) ?? "–";
const signed = (value) => `${value > 0 ? "+" : ""}${figure(value)}`;
const standing = (advantage) => advantage > 0 ? "ahead" : advantage < 0 ? "behind" : "";

// A held-out reply may be scripted too, but then it is a stored reply of the model that is being graded.
const isDemonstration = (card, episode) => card.step !== null && episode.scripted;
const ownEpisodes = (card) => card.columns.find((one) => one.main).episodes.filter((one) => !isDemonstration(card, one));

const image = (digest) =>
  element("img", { src: `data:image/jpeg;base64,${data.browser.images[digest]}`, alt: "What the model was shown" });

const isKept = (digest) => Object.hasOwn(data.browser.images, digest);
const isFrame = (digest) => digest?.startsWith("frame-");

/** An image, or a clip's frames in turn. */
function enlarge(digests) {
  const dialog = document.getElementById("enlarged");
  let place = 0;
  function next() {
    const count = digests.length > 1 && div("count", `${place + 1} of ${digests.length}`);
    dialog.replaceChildren(...[image(digests[place]), count].filter(Boolean));
    place = (place + 1) % digests.length;
  }
  const timer = digests.length > 1 && setInterval(next, FRAME_MILLISECONDS);
  next();
  // The image is an entry in the history, so that Back closes it. Every other way to close it goes back too, once.
  history.pushState(null, "");
  addEventListener("popstate", () => {
    clearInterval(timer);
    dialog.close();
  }, { once: true });
  let isLeaving = false;
  dialog.onclick = dialog.oncancel = (event) => {
    event.preventDefault();
    if (!isLeaving) history.back();
    isLeaving = true;
  };
  dialog.showModal();
}

function pictures(digests) {
  const visuals = []; // an image alone, or a run of frames
  digests.forEach((digest, at) => isFrame(digest) && isFrame(digests[at - 1]) ? visuals.at(-1).push(digest) : visuals.push([digest]));
  function picture(own) {
    const isClip = isFrame(own[0]);
    if (!own.every(isKept)) return div("missing", isClip ? "video not kept" : "image not kept");
    const properties = { type: "button", className: isClip ? "clip" : "", title: isClip ? "Play" : "Enlarge" };
    return element("button", { ...properties, onclick: () => enlarge(own) }, ...own.map(image));
  }
  return div("images", ...visuals.map(picture));
}

function turnView(turn, place, count, speaker) {
  const advantage = speaker === "Model" ? turn.advantage : null;
  return div(`turn ${standing(advantage)}`,
    count > 1 && div("tags",
      tag(`Turn ${place + 1}`),
      turn.context_images > 0 && tag(`${turn.context_images} image${turn.context_images > 1 ? "s" : ""} in context`),
      tag(`reward ${figure(turn.reward)}`),
      advantage !== null && tag(`advantage ${signed(advantage)}`, "advantage")),
    (turn.images.length > 0 || turn.shown !== "") &&
      labelled("Env", turn.images.length > 0 && pictures(turn.images), turn.shown !== "" && text(turn.shown, "shown")),
    labelled(speaker, text(turn.reply, "reply")));
}

/** True boxes and the reply's boxes or points, which are given in shares of the image's sides. */
function drawingView(drawing, digest) {
  function mark(kind, [label, ...position]) {
    const [left, top, right, bottom] = position.map((share) => 100 * share);
    const place = position.length === 2
      ? { cx: `${left}%`, cy: `${top}%`, r: 3 }
      : { x: `${left}%`, y: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` };
    return shape(position.length === 2 ? "circle" : "rect", { class: kind, ...place }, shape("title", {}, `${kind}: ${label}`));
  }
  const marks = () => ["truth", "found"].flatMap((kind) => (drawing[kind] ?? []).map((one) => mark(kind, one)));
  const picture = () => div("drawing", image(digest), shape("svg", {}, ...marks()));
  function show() {
    enlarge([digest]);
    document.getElementById("enlarged").replaceChildren(picture());
  }
  const button = element("button", { type: "button", title: "Enlarge", onclick: show }, picture());
  return div("boxes", button, element("small", {}, "Dashed: the truth. Solid: the reply."));
}

function episodeView({ turns, reward, advantage, parts, stop_reason, scripted, info, error, drawing }, digest, isDemonstration) {
  const isMeanShown = !isDemonstration && advantage !== null && (turns.length === 1 || turns.every((turn) => turn.advantage === null));
  return div("episode",
    drawing && isKept(digest) && drawingView(drawing, digest),
    ...turns.map((turn, place) => turnView(turn, place, turns.length, scripted ? "Given" : "Model")),
    error && labelled("Error", text(error, "error")),
    div("tags",
      tag(reward === null ? "failed" : `reward ${figure(reward)}`, "reward"),
      isMeanShown && tag(`${turns.length > 1 ? "mean " : ""}advantage ${signed(advantage)}`, "advantage"),
      ...Object.entries(parts).map(([name, value]) => tag(`${name} ${figure(value)}`)),
      STOPS[stop_reason] && tag(STOPS[stop_reason]),
      scripted && tag(isDemonstration ? "a demonstration, not the model's reply" : "given, not sampled")),
    info !== "" && element("details", {}, element("summary", {}, "info"), text(info)));
}

function columnView({ title, images, episodes, count }, card) {
  return div("column",
    title !== "" && element("h4", {}, title),
    div("replies", ...episodes.map((one) => episodeView(one, images[0] ?? card.images[0], isDemonstration(card, one)))),
    images.length > 0 && pictures(images),
    episodes.length < count && element("small", {}, `${episodes.length} of ${count} replies`));
}

function cardView(card) {
  return element("article", { className: "card" },
    pictures(card.images),
    div("",
      div("tags",
        tag(card.step === null ? "Held out" : `Step ${card.step}`, "step"),
        tag(`row ${card.row}`),
        tag(card.env),
        card.category && tag(card.category, "category"),
        card.change && tag(`change ${signed(card.change)}`, "change")),
      labelled("Prompt", text(card.prompt)),
      card.truth !== null && labelled("Truth", text(card.truth)),
      div("columns", ...card.columns.map((one) => columnView(one, card)))));
}

const kindOf = (card) => card.step === null ? "held out" : ownEpisodes(card).length ? "training" : "demonstrations";

/** The card with only the replies in the reward's range, or null if it does not pass the filters. */
function filtered(card, { step, category, lowest, highest, text: words }) {
  const steps = card.step === null ? ["", "held out"] : ["", kindOf(card), String(card.step)];
  if (!steps.includes(step.value) || (category.value && category.value !== card.category)) return null;

  const textsOf = ({ turns, error, info, stop_reason }) => [...turns.flatMap((turn) => [turn.shown, turn.reply]), error, info, STOPS[stop_reason]];
  const texts = [card.prompt, card.truth, card.env, ...card.columns.flatMap((column) => column.episodes).flatMap(textsOf)];
  if (!texts.some((one) => one?.toLowerCase().includes(words.value.toLowerCase()))) return null;

  const inRange = (episode) => {
    // As the page rounds it. A failed episode is in no range, and neither is a demonstration.
    const shown = isDemonstration(card, episode) ? NaN : Number(figure(episode.reward));
    return (lowest.value === "" || shown >= lowest.valueAsNumber) && (highest.value === "" || shown <= highest.valueAsNumber);
  };
  const columns = card.columns.map((one) => one.main ? { ...one, episodes: one.episodes.filter(inRange) } : one);
  return columns.every((column) => column.episodes.length) ? { ...card, columns } : null;
}

/** The mean of the main column. A failed episode is worse than any other. */
function rewardOf(card) {
  const rewards = ownEpisodes(card).map((one) => one.reward).filter((one) => one !== null);
  return rewards.length ? rewards.reduce((a, b) => a + b) / rewards.length : -Number.MAX_VALUE;
}

const ORDERS = {
  "": () => 0,
  worst: rewardOf,
  best: (card) => -rewardOf(card),
  change: (card) => -Math.abs(card.change ?? 0) + (card.step === null ? 0 : 1),
};
const nameOf = ([step, number]) => `${step ?? "held-out"}-${number}`;
const named = (name) => data.browser.cards.find((card) => nameOf([card.step, card.number]) === name);

/** Shows one card alone, until a filter changes. False if the page does not hold it. */
function showCard(card) {
  if (!named(nameOf(card))) return false;
  history.pushState(null, "", `#card=${nameOf(card)}`);
  dispatchEvent(new PopStateEvent("popstate"));
  document.getElementById("episodes").scrollIntoView();
  return true;
}

function browse(cards) {
  const [form, list, count, more] = ["filters", "cards", "matches", "show-more"].map((id) => document.getElementById(id));
  const distinct = (key) => [...new Set(cards.map((card) => card[key]))].filter((value) => value !== null);
  const steps = distinct("step");
  const present = new Set(cards.map(kindOf));
  const kinds = ["Held out", "Training", "Demonstrations"]
    .map((name) => new Option(name, name.toLowerCase())).filter(({ value }) => present.size > 1 && present.has(value));
  form.elements.step.append(new Option("All", ""), ...kinds, ...steps.map((step) => new Option(`Step ${step}`, step)));
  form.elements.category.append(new Option("All", ""), ...distinct("category").sort().map((name) => new Option(name, name)));

  let matches, shownHash;
  more.onclick = () => {
    list.append(...matches.slice(list.children.length, list.children.length + CARDS_AT_ONCE).map(cardView));
    more.hidden = list.children.length === matches.length;
  };
  function update(chosen) {
    const rank = ORDERS[form.elements.order.value];
    matches = chosen ? [chosen] : cards.map((card) => filtered(card, form.elements)).filter(Boolean);
    const isLast = (card) => rank !== ORDERS[""] && kindOf(card) === "demonstrations"; // they are not the model's
    matches.sort((a, b) => isLast(a) - isLast(b) || rank(a) - rank(b) || (a.step !== null) - (b.step !== null));
    count.textContent = chosen ? "The episode chosen on the map. " : `${matches.length} of ${cards.length} groups match.`;
    if (chosen) count.append(element("button", { type: "button", onclick: form.oninput }, "Show all"));
    shownHash = location.hash;
    list.replaceChildren();
    more.onclick();
  }
  form.oninput = () => {
    const filled = [...new FormData(form)].filter(([, value]) => value !== "");
    history.replaceState(null, "", `#${new URLSearchParams(filled)}`);
    update();
  };
  function restore() {
    const state = new URLSearchParams(location.hash.slice(1));
    for (const field of form.elements) {
      field.value = state.get(field.name) ?? "";
      if (field.selectedIndex === -1) field.selectedIndex = 0;
    }
    update(named(state.get("card")));
  }
  form.onsubmit = (event) => event.preventDefault();
  addEventListener("pageshow", restore);
  addEventListener("popstate", () => location.hash !== shownHash && restore()); // closing an image keeps the reader's place
  restore();
}

if (data.browser?.cards.length) browse(data.browser.cards);
