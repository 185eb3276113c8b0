// The counts and histograms, which are also the filter.

import { address, narrow, toggle } from "./address.js";
import { byId, counted, fill, h, shown, whole } from "./dom.js";

const TITLES = { valid: "Verdict", success: "Outcome", task_type: "Task", reason: "Rejected for", export_split: "Exported as" };
const VALUES = {
  valid: { true: "valid", false: "rejected", "": "not yet judged" },
  success: { true: "succeeded", false: "failed" },
  downloaded: { true: "downloaded", false: "scouted only" },
};
const FOLDED_TO = 6;
const unfolded = new Set();

export const titleOf = (column) => TITLES[column] ?? column;
export const labelOf = (column, value) => VALUES[column]?.[value] ?? (value || "none");

export function showOverview({ facets, histograms }) {
  const focused = document.activeElement.dataset.key;
  const sections = facets.filter((each) => each.values.length).map(facetOf);
  fill(byId("overview"), sections.length ? sections : h("p.faint", null, "Nothing to count."));
  byId("histograms").classList.toggle("bare", !histograms.some((each) => each.counts.some(Boolean)));
  fill(byId("histograms"), histograms.map(histogramOf));
  if (focused) document.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

function facetOf(facet) {
  const { column, values, distinct } = facet;
  const chosen = address().getAll(`is.${column}`);
  const most = Math.max(1, ...values.map(([, count]) => count));
  const listed = values.filter(([value], place) => unfolded.has(column) || place < FOLDED_TO || chosen.includes(value));
  const row = ([value, count]) =>
    h(
      "button.value",
      {
        "aria-pressed": chosen.includes(value),
        "data-key": `${column}=${value}`,
        title: labelOf(column, value),
        onclick: () => toggle(`is.${column}`, value),
      },
      h("i", { style: { width: `${(100 * count) / most}%` } }),
      h("span", null, labelOf(column, value)),
      h("b", null, whole(count)),
    );
  const fold = () => {
    unfolded.delete(column) || unfolded.add(column);
    section.replaceWith(facetOf(facet));
  };
  const rest = distinct - listed.length;
  const more = unfolded.has(column) ? (rest > 0 ? `Show fewer (search finds ${whole(rest)} more)` : "Show fewer") : `${whole(rest)} more`;
  const section = h(
    "section",
    { "data-column": column },
    h("h2", null, titleOf(column)),
    listed.map(row),
    (rest > 0 || unfolded.has(column)) && h("button.link", { onclick: fold }, more),
  );
  return section;
}

export function rangeLabel(range) {
  const [low, high] = range.split("..");
  return low && high ? `${low} to under ${high}` : low ? `${low} or more` : high ? `under ${high}` : "known";
}

function histogramOf({ column, edges, counts, unknown }) {
  const last = counts.length - 1;
  const most = Math.max(1, ...counts);
  const chosen = address().get(`in.${column}`);
  const [low, high] = (chosen ?? "..").split("..").map((end) => (end === "" ? NaN : Number(end)));
  // The outer bins hold the outliers, so their ranges are open.
  const range = (from, to) => `${from ? edges[from] : ""}..${to < last ? edges[to + 1] : ""}`;
  const choose = (from, to) => narrow({ [`in.${column}`]: range(from, to) === chosen ? null : range(from, to) });
  const bars = counts.map((count, bin) =>
    h(
      "button.bar",
      {
        "data-key": `${column}:${bin}`,
        "aria-pressed": chosen !== null && !(edges[bin + 1] <= low) && !(edges[bin] >= high),
        title: `${rangeLabel(range(bin, bin))}: ${counted(count, "episode")}`,
        onclick: (event) => event.detail || choose(bin, bin), // By the keyboard.
      },
      h("i", { style: { height: count ? `max(2px, ${(100 * count) / most}%)` : "0" } }),
    ),
  );
  const plot = h("div.bars", null, bars);
  const binAt = ({ clientX }) => {
    const box = plot.getBoundingClientRect();
    return Math.max(0, Math.min(last, Math.floor(((clientX - box.left) / box.width) * counts.length)));
  };
  let start = null;
  const span = (event) => [Math.min(start, binAt(event)), Math.max(start, binAt(event))];
  plot.onpointerdown = (event) => {
    if (event.button) return;
    start = binAt(event);
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    if (start === null) return;
    const [from, to] = span(event);
    bars.forEach((bar, bin) => (bar.ariaPressed = from <= bin && bin <= to));
  };
  plot.onpointerup = (event) => start !== null && choose(...span(event));
  plot.onlostpointercapture = () => (start = null);
  return h(
    "section",
    { "data-column": column, title: unknown ? `${whole(unknown)} have no value` : "" },
    h("h2", null, column),
    plot,
    h("div.axis", null, h("span", null, shown(edges[0])), h("span", null, shown(edges.at(-1)))),
  );
}
