// The address is the page's whole state, so Back and bookmarks work.

const FILTER = /^(is\.|in\.|phrase$|q$|recipe$|shard$)/;

export const address = () => new URLSearchParams(location.search);
export const only = (...names) => [...address()].filter(([name]) => names.includes(name));
export const filter = () => [...address()].filter(([name]) => FILTER.test(name));
export const scope = () => only("recipe", "shard");

// In `changes`, null removes a name and a list gives it several values.
export function changed(changes) {
  const next = address();
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value ?? []].flat()) next.append(name, each);
  }
  return next.size ? `/?${next}` : "/";
}

export function visit(url, { replace = false } = {}) {
  if (url !== location.pathname + location.search) history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}

export const go = (changes, options) => visit(changed(changes), options);
export const narrow = (changes) => go({ ...changes, page: null });

export function toggle(name, value, more = {}) {
  const values = address().getAll(name);
  narrow({ ...more, [name]: values.includes(value) ? values.filter((each) => each !== value) : [...values, value] });
}
