// Building the page and asking the server. Strings only ever become text nodes, so data cannot become markup.

export const byId = (id) => document.getElementById(id);

// `tag` is as in CSS: "div.card". A property with a dash is an attribute.
export function h(tag, properties, ...content) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  for (const [key, value] of Object.entries(properties ?? {})) {
    if (key.includes("-")) made.setAttribute(key, value);
    else if (key === "style") Object.assign(made.style, value);
    else made[key] = value;
  }
  return fill(made, ...content);
}

export function fill(parent, ...content) {
  parent.replaceChildren(...content.flat().filter(Boolean));
  return parent;
}

export async function request(path, parameters, options) {
  const response = await fetch(`${path}?${new URLSearchParams(parameters)}`, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Start `molmo-assets browse` again.");
  });
  if (response.ok) return response;
  const said = await response.json().catch(() => ({ error: `The server refused the request (${response.status}).` }));
  throw new Error(said.error);
}

export const ask = async (name, parameters, options) => (await request(`/api/${name}`, parameters, options)).json();

// Gives a function whose every call cancels the requests of the call before.
export function latestOnly() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return { signal: controller.signal };
  };
}

export const isCancelled = (error) => error.name === "AbortError";
export const notice = (text, tone = "warn") => h(`p.notice.${tone}`, { role: tone === "bad" ? "alert" : "note" }, text);
export const blank = (title, ...content) => h("div.blank", null, h("h2", null, title), ...content);
export const working = (text) => h("p.working", { role: "status" }, text);

export const whole = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return power ? `${(count / 1000 ** power).toFixed(1)} ${"kMGT"[power - 1]}B` : counted(count, "byte");
}

export function shown(value) {
  if (value === null || value === undefined) return "–";
  if (Array.isArray(value)) return value.join(", ");
  return typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(4))) : String(value);
}

export function copyButton(text, tag = "button") {
  const button = h(tag, { type: "button" }, "Copy");
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(() => "Copied", () => "Select it to copy");
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  return button;
}
