// Episodes that are ticked in or out. They outlast filters and reloads, and each home has its own.

import { byId, fill, h, whole } from "./dom.js";

let key, onSave;
const read = () => JSON.parse(localStorage.getItem(key) ?? "{}");

export const ticked = (sign) => Object.entries(read()).filter(([, each]) => each === sign).map(([id]) => id);

export function startTicks(home, save) {
  [key, onSave] = [`ticks 1 ${home}`, save];
  addEventListener("storage", showTicks); // From another tab.
  showTicks();
}

export function tick(id, sign) {
  const ticks = read();
  write({ ...ticks, [id]: ticks[id] === sign ? undefined : sign });
}

function write(ticks) {
  localStorage.setItem(key, JSON.stringify(ticks));
  showTicks();
}

export function tickButtons(id) {
  const button = (sign, title, mark) =>
    h("button", { title, "aria-label": title, "data-sign": sign, onclick: () => tick(id, sign) }, mark);
  return mark(h("div.tick", { "data-tick": id }, button("+", "Tick in", "✓"), button("-", "Tick out", "✕")), read());
}

function mark(pair, ticks) {
  for (const button of pair.children) button.ariaPressed = ticks[pair.dataset.tick] === button.dataset.sign;
  return pair;
}

function showTicks() {
  const ticks = read();
  for (const pair of document.querySelectorAll(".tick")) mark(pair, ticks);
  byId("ticks").hidden = !Object.keys(ticks).length;
  fill(
    byId("ticks"),
    h("span", null, h("b", null, whole(ticked("+").length)), " in, ", h("b", null, whole(ticked("-").length)), " out"),
    h("button.primary", { onclick: onSave }, "Save as list"),
    h("button", { onclick: () => write({}) }, "Clear"),
  );
}
