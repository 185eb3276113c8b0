// What each split of each export holds.

import { address, changed } from "./address.js";
import { ask, blank, byId, bytes, copyButton, counted, fill, h, isCancelled, latestOnly, notice, shown, whole } from "./dom.js";

const latest = latestOnly();

export async function showExports() {
  const options = latest();
  const wanted = address().get("export");
  const main = h("main");
  try {
    const names = await ask("exports", {}, options);
    const name = names.find((each) => each === wanted) ?? names.find((each) => !wanted || each.startsWith(`${wanted}/`)) ?? wanted;
    if (!name) return fill(byId("exports"), blank("No exports yet", h("p", null, "Give a recipe some exports, and run it.")));
    fill(byId("exports"), listOf(names, name), main);
    fill(main, splitOf(await ask("export", { export: name }, options)));
  } catch (error) {
    if (isCancelled(error)) return;
    fill(main, notice(error.message, "bad"));
    if (!main.isConnected) fill(byId("exports"), main);
  }
}

function listOf(names, chosen) {
  const byRecipe = Map.groupBy(names, (name) => name.split("/")[0]);
  const link = (name) => {
    const [, format, split] = name.split("/");
    return h("a.value", { href: changed({ export: name }), "aria-current": name === chosen }, h("span", null, format), h("b", null, split));
  };
  return h("aside", null, [...byRecipe].map(([recipe, own]) => h("section", null, h("h2", null, recipe), own.map(link))));
}

function splitOf({ name, format, folder, complete, counts, warnings, source, origin, select, transforms, skipped, groups }) {
  const figure = (value, label) => h("div", null, h("b", null, value), h("span", null, label));
  const facts = [
    ["format", format],
    ["folder", folder],
    ["source", source.repo ?? source.folder],
    ["commit", source.commit],
    ["filter", select?.where],
    ["transforms", transforms.join(", ")],
  ];
  const leftOut = ({ episode_id, detail }) =>
    h("li", null, h("a", { href: `/?${new URLSearchParams({ ...origin, q: episode_id, episode: episode_id })}` }, episode_id), ` ${detail}`);
  return [
    h("h1", null, name.replaceAll("/", " / "), h(`span.badge.${complete ? "good" : "bad"}`, null, complete ? "complete" : "incomplete")),
    h(
      "div.figures",
      null,
      ["episodes", "succeeded", "samples", "frames"].map((each) => each in counts && figure(whole(counts[each]), each)),
      figure(bytes(counts.bytes), "on disk"),
    ),
    pairs(facts),
    ...warnings.map((warning) => notice(warning)),
    ...groups.map((group) => groupOf(name, group)),
    counts.skipped > 0 && h("details", null, h("summary", null, `${counted(counts.skipped, "episode")} left out`), h("ul", null, skipped.map(leftOut))),
  ];
}

const pairs = (facts) => h("dl", null, facts.filter(([, value]) => value).flatMap(([name, value]) => [h("dt", null, name), h("dd", null, value)]));

function groupOf(name, { folder, robot, cameras, fps, counts, action_names, tasks, objects, train_with }) {
  const tally = (values) => values.map(([value, count]) => `${value} (${whole(count)})`).join(", ");
  const size = counts && `${counted(counts.episodes, "episode")} · ${counted(counts.frames, "frame")} · ${bytes(counts.bytes)}`;
  return h(
    "section.group",
    { "data-group": folder },
    h(
      "div.heading",
      null,
      h("h3", null, folder === "." ? robot : folder),
      h("span", null, size),
      h("a.button.primary", { href: changed({ export: name, group: folder, index: 0 }) }, "See samples"),
    ),
    pairs([
      ["tasks", tally(tasks)],
      ["objects", tally(objects)],
      ["cameras", shown(cameras)],
      ["fps", shown(fps.map(shown))],
      ["action", shown(action_names)],
    ]),
    train_with && h("div.code", null, h("pre", null, train_with), copyButton(() => train_with)),
  );
}
