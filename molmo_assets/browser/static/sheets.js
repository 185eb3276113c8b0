// From looking to doing: the filter as a recipe, and the ticks as a list.

import { filter } from "./address.js";
import { ask, byId, bytes, copyButton, counted, fill, h, isCancelled, latestOnly, notice, whole, working } from "./dom.js";
import { ticked } from "./ticks.js";

const sheet = byId("sheet");
const latest = latestOnly();
sheet.onclose = latest;
sheet.onmousedown = (event) => event.target === sheet && sheet.close();

function open(title, ...content) {
  const heading = h("div.heading", null, h("h2", { id: "sheet-title" }, title), h("button", { onclick: () => sheet.close() }, "Close"));
  fill(sheet, h("div", null, heading, ...content));
  if (!sheet.open) sheet.showModal();
}

export function showRecipe() {
  const holder = h("div.stack");
  const quota = h("input", { type: "number", min: 1, step: 1, placeholder: "all", id: "quota" });
  quota.onchange = () => quota.reportValidity() && draftInto(holder, [...filter(), ["episodes", quota.valueAsNumber || ""]]);
  open("This filter as a recipe", h("label", null, "Take ", quota, " episodes of each split"), holder);
  draftInto(holder, filter());
}

async function draftInto(holder, parameters) {
  const options = latest();
  const cost = h("div", { id: "cost" }, working("Planning…"));
  fill(holder, cost);
  try {
    const { name, text, notes } = await ask("recipe", parameters, options);
    fill(
      holder,
      h("div.code", null, h("pre", { id: "recipe" }, text), copyButton(() => text, "button.primary")),
      h("p.faint", null, `Save it as ${name}.yaml for `, h("code", null, "molmo-assets run"), `. ${notes.join(" ")}`),
      h("h3", null, "What it costs"),
      cost,
    );
    fill(cost, costOf(await ask("plan", parameters, options)));
  } catch (error) {
    if (!isCancelled(error)) fill(cost, notice(error.message, "bad"));
  }
}

function costOf(plan) {
  const figure = (value, label) => h("div", null, h("b", null, value), h("span", null, label));
  const unscouted = counted(plan.packages_to_scout, "package");
  const scouting = plan.bytes_to_scout.some(Boolean) || plan.bytes_unscouted
    ? `${unscouted} must be scouted first, which reads ${plan.bytes_to_scout.map(bytes).join(" to ")}. ` +
      `Those that match are then fetched too: at most ${bytes(plan.bytes_unscouted)}.`
    : `The run first scouts ${unscouted} on disk, and fetches nothing for that.`;
  const isUnknown = !plan.is_exact && !plan.episodes_known;
  const leftOut = Object.entries(plan.left_out).map(([why, count]) => `${whole(count)} by ${why}`);
  return [
    h(
      "div.figures",
      null,
      isUnknown ? figure("?", "episodes, until it runs") : figure(whole(plan.episodes_known), plan.is_exact ? "episodes" : "episodes so far"),
      figure(bytes(plan.bytes_to_fetch), `${counted(plan.packages_to_fetch, "package")} to fetch`),
      figure(bytes(plan.peak_disk_bytes), "raw files at once"),
      figure(whole(plan.shards), "shards to work on"),
    ),
    leftOut.length > 0 && h("p.faint", null, `Left out: ${leftOut.join(", ")}.`),
    plan.packages_to_scout > 0 && notice(scouting),
    ...plan.warnings.map((warning) => notice(warning)),
  ];
}

export function showListForm(matching) {
  const [added, leftOut] = [ticked("+"), ticked("-")];
  const choice = (value, checked, disabled, text) => h("label", null, h("input", { type: "radio", name: "kind", value, checked, disabled }), text);
  const problem = h("div");
  const form = h(
    "form.stack",
    null,
    choice("ticked", added.length > 0, !added.length, ` The ${counted(added.length, "episode")} that you ticked in`),
    choice("matching", !added.length, false, ` Those and the ${whole(matching)} that match the filter, without the ${whole(leftOut.length)} ticked out`),
    h("label", null, "Name ", h("input", { name: "title", value: "chosen", required: true }), " ", h("button.primary", null, "Save")),
    problem,
  );
  form.onsubmit = async (event) => {
    event.preventDefault();
    const name = form.elements.title.value.trim();
    const body = [...added.map((id) => `+${id}`), ...leftOut.map((id) => `-${id}`)].join("\n");
    try {
      const saved = await ask("list", [...filter(), ["name", name], [form.elements.kind.value, ""]], { method: "POST", body });
      const holder = h("div.stack");
      open("The list is saved", h("p", null, `${counted(saved.episodes, "episode")} in `, h("code", null, saved.path)), holder);
      draftInto(holder, [...filter(), ["list", name]]);
    } catch (error) {
      fill(problem, notice(error.message, "bad"));
    }
  };
  open("Save a list of episodes", form);
}
