// The cards. A picture is asked for when its card comes into view, and a film when the pointer rests on it.

import { address, changed, scope } from "./address.js";
import { byId, fill, h, latestOnly, request, shown } from "./dom.js";
import { tickButtons } from "./ticks.js";

const REST_MS = 120;
const USUAL_FPS = 15;
// A browser opens six connections to a server, and the filter must find one free.
const PICTURES_AT_ONCE = 3;
const newGrid = latestOnly();
const newFilm = latestOnly();
const urls = [];
const waiting = [];
let loading = 0;

const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      watcher.unobserve(target);
      waiting.push(target.loadPicture);
      loadNext();
    }
  },
  { rootMargin: "300px" },
);

async function loadNext() {
  if (loading === PICTURES_AT_ONCE || !waiting.length) return;
  loading++;
  await waiting.shift()();
  loading--;
  loadNext();
}

async function media(path, card, options) {
  const response = await request(path, [...scope(), ...Object.entries(nameOf(card))], options);
  if (response.status === 204) return null;
  urls.push(URL.createObjectURL(await response.blob()));
  return urls.at(-1);
}

export const nameOf = (card) => ({ episode: card.episode_id, row: card.file_row_number });

export function verdictOf({ valid, reason }) {
  if (valid === null) return h("span.badge", null, "not yet judged");
  return valid ? h("span.badge.good", null, "valid") : h("span.badge.bad", null, reason ?? "rejected");
}

export function showCards(cards, filmRate) {
  const options = newGrid();
  watcher.disconnect();
  waiting.length = 0;
  urls.splice(0).forEach(URL.revokeObjectURL);
  fill(byId("grid"), cards.map((card) => cardOf(card, filmRate, options)));
}

function cardOf(card, filmRate, options) {
  const sort = address().get("sort")?.replace(/^-/, "");
  const absent = h("span.absent", null, card.hasFiles ? "" : "Not downloaded");
  const frame = h("div.frame", null, !card.hasFiles && h("b", null, [card.object, card.receptacle].filter(Boolean).join(" → ")), absent);
  const facts = [card.robot, card.steps !== null && `${card.steps} steps`, card.success === false && "task failed"];
  const link = h(
    "a",
    { href: changed(nameOf(card)) },
    frame,
    h("h3", { title: card.instruction ?? "" }, card.instruction || "No instruction"),
    h("p", null, verdictOf(card), h("span", null, facts.filter(Boolean).join(" · "))),
    sort && h("p.sorted", null, h("span", null, sort), h("b", null, shown(card[sort]))),
  );
  const element = h("article.card", { "data-episode": card.episode_id }, link, tickButtons(card.episode_id));

  let film = null;
  let timer;
  element.loadPicture = async () => {
    const src = await media("/picture", card, options).catch(() => null);
    if (src) fill(frame, h("img", { src, alt: "" }));
    else if (card.hasFiles) absent.textContent = "No picture on disk";
  };
  const play = async () => {
    film ??= await media("/film", card, newFilm()).catch(() => null);
    if (!film || !element.matches(":hover, :focus-within") || frame.querySelector("video")) return;
    const video = h("video", { src: film, muted: true, loop: true, autoplay: true, playsInline: true });
    video.playbackRate = Math.min(Math.max((card.fps ?? USUAL_FPS) / filmRate, 1 / 16), 16);
    frame.append(video);
  };
  element.onpointerenter = link.onfocus = () => {
    clearTimeout(timer);
    timer = setTimeout(() => frame.querySelector("img") && play(), REST_MS);
  };
  element.onpointerleave = link.onblur = () => {
    clearTimeout(timer);
    frame.querySelector("video")?.remove();
  };
  if (card.hasFiles) watcher.observe(element);
  return element;
}
