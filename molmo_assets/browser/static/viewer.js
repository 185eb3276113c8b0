// An episode or an exported sample, over the page: the episode page in a frame, with previous and next.

import { address, go, only, scope } from "./address.js";
import { ask, blank, byId, bytes, fill, h, isCancelled, latestOnly, notice, shown, whole, working } from "./dom.js";
import { nameOf } from "./grid.js";
import { tick, tickButtons } from "./ticks.js";

const dialog = byId("viewer");
const latest = latestOnly();
const close = () => go({ episode: null, row: null, group: null, index: null });
let keys = {};

dialog.oncancel = (event) => {
  event.preventDefault();
  close();
};
function onKey(event) {
  const isTyping = event.target.matches("input[type=number]");
  if (dialog.open && !(isTyping || event.ctrlKey || event.metaKey || event.altKey)) keys[event.key]?.();
}
addEventListener("keydown", onKey);

export function closeViewer() {
  latest();
  fill(dialog).close();
}

function open(place, previous, next, ...controls) {
  const body = h("div.viewed", null, working("Reading…"));
  const step = (onclick, label, key) => h("button", { onclick, disabled: !onclick, title: `Key ${key}` }, label);
  keys = { p: previous, n: next };
  fill(
    dialog,
    h(
      "div.bar-of-viewer",
      null,
      step(previous, "← Previous", "P"),
      step(next, "Next →", "N"),
      h("span.place", null, place),
      ...controls,
      h("button", { onclick: close, title: "Esc" }, "Close"),
    ),
    body,
  );
  if (!dialog.open) dialog.showModal();
  return body;
}

function pageIn(path, parameters) {
  const frame = h("iframe", { src: `${path}?${new URLSearchParams(parameters)}`, title: "Pictures, plots and lineage" });
  const holder = h("div.page", null, working("Reading its videos…"), frame);
  frame.onload = () => {
    const page = frame.contentDocument;
    if (!page) return fill(holder, notice("The server does not answer.", "bad"));
    if (page.contentType === "application/json") return fill(holder, notice(JSON.parse(page.querySelector("pre").textContent).error, "bad"));
    holder.firstChild.remove();
    page.addEventListener("keydown", (event) => (event.key === "Escape" ? close() : onKey(event)));
    frame.focus();
  };
  return holder;
}

// `listing` is the page of the grid that lies under it.
export async function showEpisode(listing, listingAt, onFetched) {
  const options = latest();
  const name = [...scope(), ...only("episode", "row", "is.source")];
  const [id, row] = ["episode", "row"].map((each) => address().get(each));
  const cards = listing?.cards ?? [];
  const exact = cards.findIndex((card) => card.episode_id === id && String(card.file_row_number) === row);
  const place = exact >= 0 ? exact : cards.findIndex((card) => card.episode_id === id);
  const neighbour = (offset) => {
    if (place < 0 || listing.first + place + offset < 0 || listing.first + place + offset >= listing.matching) return null;
    return async () => {
      const page = cards[place + offset] ? listing.page : listing.page + offset;
      const card = cards[place + offset] ?? (await listingAt(page)).cards.at(offset > 0 ? 0 : -1);
      go({ ...nameOf(card), page: page > 1 ? page : null }, { replace: true });
    };
  };
  const where = place < 0 ? "" : `${whole(listing.first + place + 1)} of ${whole(listing.matching)}`;
  const body = open(where, neighbour(-1), neighbour(1), tickButtons(id));
  Object.assign(keys, { i: () => tick(id, "+"), o: () => tick(id, "-") });
  try {
    const { row, bytesToFetch } = await ask("episode", name, options);
    fill(body, bytesToFetch === null ? pageIn("/episode", name) : offer(row, bytesToFetch, name, onFetched), numbersOf(row));
  } catch (error) {
    if (!isCancelled(error)) fill(body, notice(error.message, "bad"));
  }
}

function offer(row, size, name, onFetched) {
  const status = h("div");
  const button = h("button.primary", null, `Fetch its package (${bytes(size)})`);
  button.onclick = async () => {
    button.disabled = true;
    fill(status, working(`Fetching ${bytes(size)}…`));
    await ask("fetch", name, { method: "POST" }).then(onFetched, (error) => fill(status, notice(error.message, "bad")));
    button.disabled = false;
  };
  const why = `Its videos are not on disk. They are in ${row.package}, which is fetched alone and changes no recipe.`;
  return h("div.page", null, blank(row.instruction || "No instruction", h("p", null, why), button, status));
}

function numbersOf(row) {
  const known = Object.entries(row).filter(([name, value]) => value !== null && name !== "file_row_number");
  const isPlace = ([name]) => /^(episode_id|config|.*split|part|house|batch|traj|shard_id|source|package|h5|.*_id|content_hash)$/.test(name);
  const list = (entries) => h("dl", null, entries.flatMap(([name, value]) => [h("dt", null, name), h("dd", null, [value].flat().map((each) => h("div", { title: shown(each) }, shown(each))))]));
  return h("aside.numbers", null, h("h2", null, "In the catalog"), list(known.filter((each) => !isPlace(each))), h("h2", null, "Its place"), list(known.filter(isPlace)));
}

export async function showSample() {
  const options = latest();
  const name = only("export", "group", "index");
  const index = Number(address().get("index"));
  try {
    const { count, noun, episode, origin } = await ask("sample", name, options);
    const to = (wanted) => (wanted >= 0 && wanted < count ? () => go({ index: wanted }, { replace: true }) : null);
    const number = h("input", { type: "number", min: 0, max: count - 1, value: index, "aria-label": `Number of the ${noun}` });
    number.onchange = () => to(number.valueAsNumber)?.();
    const source = h("a.button", { href: `/?${new URLSearchParams({ ...origin, q: episode, episode })}` }, "Source episode");
    fill(open([`${noun} `, number, ` of 0 to ${whole(count - 1)}`], to(index - 1), to(index + 1), source), pageIn("/sample", name));
  } catch (error) {
    if (!isCancelled(error)) fill(open("", null, null), notice(error.message, "bad"));
  }
}
