"use strict";
// What the other scripts share.

const data = JSON.parse(document.getElementById("data").textContent);

/** Strings among the children become text nodes, so nothing that a run holds is ever parsed as markup. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === ""));
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const swatch = (colour) => element("i", { className: "swatch", style: `background: ${colour}` });

/** Buttons that put names into `hidden`, and take them out again. */
function legend(colours, hidden, redraw) {
  const buttons = [...colours].map(([name, colour]) => {
    const button = element("button", { type: "button", ariaPressed: true }, swatch(colour), element("bdi", {}, name));
    button.onclick = () => {
      if (!hidden.delete(name)) hidden.add(name);
      button.ariaPressed = !hidden.has(name);
      redraw();
    };
    return button;
  });
  return element("div", { className: "legend" }, ...buttons);
}

const tooltip = document.body.appendChild(element("div", { id: "tooltip", hidden: true }));

/** With no lines, it hides. */
function showTooltip(event, ...lines) {
  tooltip.hidden = !lines.length;
  tooltip.replaceChildren(...lines.map((line) => element("div", {}, ...[line].flat())));
  const within = (at, size, room) => `${Math.max(0, at + 14 + size > room ? at - 14 - size : at + 14)}px`;
  tooltip.style.left = within(event.clientX, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = within(event.clientY, tooltip.offsetHeight, innerHeight);
}

/** Calls `show` under a mouse, and at a tap. A finger leaves as it lifts, so its tooltip stays until the next touch. */
function onPoint(node, show, hide = () => {}) {
  const ofMouse = (listener) => (event) => event.pointerType !== "touch" && listener(event);
  node.addEventListener("pointermove", ofMouse(show));
  node.addEventListener("click", show);
  node.addEventListener("pointerleave", ofMouse((event) => { showTooltip(event); hide(); }));
}

addEventListener("pointerdown", (event) => showTooltip(event));

function noteSilence({ written, seconds }) {
  const notice = document.getElementById("progress"), silence = Date.now() / 1000 - written;
  if (!notice) return;
  if (silence < seconds) return setTimeout(noteSilence, 1000 * (seconds - silence) + 100, { written, seconds });
  notice.append(
    ` That was over ${Math.floor(silence / 60)} minutes ago. If reloading brings no news, it was probably killed,`,
    " or is in a long evaluation: python -m vlm_rl.report FOLDER tells which.",
  );
}

if (data.overdue) noteSilence(data.overdue);
