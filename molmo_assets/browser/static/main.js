// Shows whatever the address says.

import { address, changed, filter, go, narrow, only, scope, toggle, visit } from "./address.js";
import { ask, blank, byId, counted, fill, h, isCancelled, latestOnly, whole, working } from "./dom.js";
import { showExports } from "./exports.js";
import { showCards } from "./grid.js";
import { labelOf, rangeLabel, showOverview, titleOf } from "./overview.js";
import { showListForm, showRecipe } from "./sheets.js";
import { startTicks } from "./ticks.js";
import { closeViewer, showEpisode, showSample } from "./viewer.js";

const newListing = latestOnly();
const newProposals = latestOnly();
let listing = null;
let listed = { key: null, done: null };
let searched = null;
let exportShown = null;
let episodesAt = "/";

const listingAt = (page, options) => ask("episodes", [...filter(), ...only("sort"), ["page", page ?? ""]], options);

async function render() {
  const now = address();
  const isExports = now.has("export");
  document.body.classList.toggle("on-exports", isExports);
  [byId("episodes").hidden, byId("exports").hidden] = [isExports, !isExports];
  [byId("to-episodes").ariaCurrent, byId("to-exports").ariaCurrent] = [!isExports, isExports];
  if (isExports) {
    byId("to-episodes").href = episodesAt;
    if (exportShown !== (exportShown = now.get("export"))) showExports();
    return now.has("index") ? showSample() : closeViewer();
  }
  exportShown = null;
  episodesAt = byId("to-episodes").href = changed({ episode: null, row: null });
  if (!now.has("episode")) closeViewer();
  if (listed.key !== episodesAt) listed = { key: episodesAt, done: showListing() };
  await listed.done;
  if (now.has("episode") && String(now) === String(address())) showEpisode(listing, listingAt, renew);
}

function renew() {
  listed.key = null;
  render();
}

async function showListing() {
  const now = address();
  byId("episodes").ariaBusy = true;
  if (searched !== (searched = now.get("q"))) byId("query").value = searched ?? "";
  byId("scope").value = now.get("recipe") ?? "";
  try {
    listing = await listingAt(now.get("page"), newListing());
    byId("problem").hidden = true;
  } catch (error) {
    if (isCancelled(error)) return;
    [listing, listed.key] = [null, null];
    Object.assign(byId("problem"), { hidden: false, textContent: error.message });
  }
  const isListed = Boolean(listing?.cards);
  byId("episodes").className = isListed ? "" : listing ? "empty" : "failed";
  byId("make-recipe").disabled = !isListed;
  byId("outdated").hidden = !listing?.isOutdated;
  showChips();
  showProposals(isListed && (listing.isWords ? now.get("q") : now.get("like")));
  showCards(listing?.cards ?? [], listing?.filmRate);
  if (isListed) showMatches();
  else if (listing) fill(byId("grid"), welcome(listing.empty));
  byId("episodes").ariaBusy = false;
}

const welcome = (why) =>
  blank(
    "Nothing to browse yet",
    h("p", null, `${why} Run a recipe, or try the sample, and reload this page.`),
    h("pre", null, "molmo-assets run RECIPE.yaml\nmolmo-assets demo"),
  );

function showMatches() {
  const { matching, total, page, pages, columns } = listing;
  const sort = address().get("sort") ?? "";
  const isDescending = sort.startsWith("-");
  fill(byId("count"), counted(matching, "episode"), matching < total && h("span", null, ` of ${whole(total)}`));
  document.title = `${counted(matching, "episode")} · molmo-assets`;
  showOverview(listing);
  fill(byId("sort"), new Option("downloaded first", ""), columns.toSorted().map((name) => new Option(name)));
  byId("sort").value = sort.replace(/^-/, "");
  Object.assign(byId("direction"), {
    hidden: !sort,
    textContent: isDescending ? "↓" : "↑",
    ariaLabel: isDescending ? "Descending" : "Ascending",
    onclick: () => narrow({ sort: isDescending ? sort.slice(1) : `-${sort}` }),
  });
  const turn = (to, label) =>
    h("button", { disabled: to < 1 || to > pages, onclick: () => (go({ page: to }), scrollTo(0, 0)) }, label);
  fill(byId("pager"), pages > 1 && [turn(page - 1, "← Previous"), h("span", null, `Page ${whole(page)} of ${whole(pages)}`), turn(page + 1, "Next →")]);
  if (!matching) {
    const advice = listing.isWords ? "No instruction has all of those words. Choose a name above, or use fewer." : "Remove a part of the filter to see more.";
    fill(byId("grid"), blank("No episode matches", h("p", null, total ? advice : "Nothing has been scouted or downloaded here yet.")));
  }
}

function showChips() {
  const describe = (name, value) => {
    const column = name.slice(3);
    if (name.startsWith("is.")) return [titleOf(column).toLowerCase(), labelOf(column, value)];
    if (name.startsWith("in.")) return [column, rangeLabel(value)];
    return [name === "q" ? (listing?.isWords ? "words" : "SQL") : name, value];
  };
  const chip = ([name, value]) => {
    const [kind, text] = describe(name, value);
    const onclick = () => toggle(name, value, name === "recipe" ? { shard: null } : {});
    return h("button.chip", { onclick, title: "Remove" }, h("span", null, kind), h("b", null, text), "✕");
  };
  fill(byId("chips"), filter().map(chip), address().size > 1 && filter().length > 0 && h("a.link", { href: "/" }, "Clear all"));
}

// Choosing a name replaces the words, so that the filter depends on no model.
async function showProposals(words) {
  const options = newProposals();
  const holder = byId("proposals");
  holder.hidden = !words;
  if (!words) return;
  if (holder.dataset.words !== words) fill(holder, working("Looking for objects and phrases…"));
  holder.dataset.words = words;
  try {
    const { proposals, note } = await ask("proposals", [...scope(), ["words", words]], options);
    const button = ([kind, name, count]) => {
      const parameter = kind === "object" ? "is.object" : "phrase";
      const onclick = () => toggle(parameter, name, listing.isWords ? { q: null, like: words } : {});
      const isChosen = address().getAll(parameter).includes(name);
      return h("button.proposal", { onclick, "aria-pressed": isChosen, "data-kind": kind }, kind === "object" ? name : `“${name}”`, " ", h("b", null, whole(count)));
    };
    const lead = `${proposals.length ? "Like" : "No object or phrase is like"} “${words}”`;
    fill(holder, h("span", null, lead), proposals.map(button), note && h("p.faint", null, note));
  } catch (error) {
    if (!isCancelled(error)) fill(holder, h("p.faint", null, error.message));
  }
}

byId("search").onsubmit = (event) => {
  event.preventDefault();
  narrow({ q: byId("query").value.trim() || null, like: null });
};
byId("query").oninput = () => !byId("query").value && address().has("q") && byId("search").requestSubmit();
byId("sort").onchange = ({ target }) => narrow({ sort: target.value || null });
byId("scope").onchange = ({ target }) => narrow({ recipe: target.value || null, shard: null });
byId("make-recipe").onclick = showRecipe;
byId("show-overview").onclick = ({ target }) => (target.ariaExpanded = target.ariaExpanded !== "true");
addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  visit(link.pathname + link.search);
});
addEventListener("popstate", render);

const { home, recipes } = await ask("about", {}).catch(() => ({ home: "", recipes: [] }));
byId("brand").title = home;
fill(byId("scope"), new Option("All recipes", ""), recipes.map((name) => new Option(name))).hidden = recipes.length < 2;
startTicks(home, () => showListForm(listing?.matching ?? 0));
render();
