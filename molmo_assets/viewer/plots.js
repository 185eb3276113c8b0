"use strict";
// Plots of state and action. Names come from the data, so they are only ever set as text.

const PLOT_HEIGHT = 100;
const LINE_COLOURS = 8;

function element(name, className, ...content) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...content);
  return made;
}

function shape(name, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  return made;
}

function rounded(value, digits) {
  if (value === null || value === undefined) return "–";
  return Math.abs(value) < 1e-4 && value ? value.toExponential(1) : String(Number(value.toPrecision(digits)));
}

function extent(lines) {
  const known = lines.flat().filter((value) => value !== null);
  return known.length ? [known.reduce((a, b) => Math.min(a, b)), known.reduce((a, b) => Math.max(a, b))] : [0, 0];
}

// Each run of values starts with a dot, so that one between two gaps still shows.
function pathThrough(values, low, high) {
  const y = (value) => (PLOT_HEIGHT * (high > low ? (high - value) / (high - low) : 0.5)).toFixed(2);
  const piece = (value, step) => ((values[step - 1] ?? null) === null ? `M${step} ${y(value)}h0` : `L${step} ${y(value)}`);
  return values.map((value, step) => (value === null ? "" : piece(value, step))).join("");
}

class Plot {
  constructor(dimensions, steps, goTo) {
    this.last = Math.max(steps - 1, 1);
    this.svg = shape("svg", { viewBox: `0 0 ${this.last} ${PLOT_HEIGHT}`, preserveAspectRatio: "none" });
    this.cursor = element("i", "cursor");
    this.axis = element("div", "axis");
    this.alone = null;
    this.lines = Object.entries(dimensions).map(([name, values], index) => {
      const value = element("b", "");
      const line = { values: values.slice(0, steps), value, path: shape("path", {}) };
      line.key = element("button", "key", element("span", "", name), value);
      line.key.dataset.dimension = name;
      line.key.title = "Show it alone, or all again";
      line.key.onclick = () => {
        this.alone = this.alone === line ? null : line;
        this.draw();
      };
      for (const part of [line.key, line.path]) part.style.setProperty("--line", `var(--c${index % LINE_COLOURS})`);
      this.svg.append(line.path);
      return line;
    });

    const area = element("div", "area", this.svg, this.cursor);
    area.onpointerdown = area.onpointermove = (event) => {
      if (event.buttons !== 1) return;
      area.setPointerCapture(event.pointerId);
      const box = area.getBoundingClientRect();
      goTo(Math.round(((event.clientX - box.left) / box.width) * this.last));
    };
    this.element = element("div", "plot", this.axis, area, element("div", "keys", ...this.lines.map((line) => line.key)));
    this.draw();
  }

  draw() {
    const shown = this.alone ? [this.alone] : this.lines;
    const [low, high] = extent(shown.map((line) => line.values));
    this.axis.replaceChildren(...[...new Set([high, low])].map((end) => element("span", "", rounded(end, 3))));
    for (const line of this.lines) {
      line.path.setAttribute("d", shown.includes(line) ? pathThrough(line.values, low, high) : "");
      line.key.classList.toggle("off", !shown.includes(line));
    }
  }

  show(step) {
    this.cursor.style.left = `${(100 * step) / this.last}%`;
    for (const line of this.lines) {
      line.value.textContent = rounded(line.values[step], 4);
      line.value.title = line.values[step] ?? "";
    }
  }
}

// The state or the action: a choice of series, and a plot for each move group of the chosen one.
class Panel {
  constructor(id, title, series, steps, goTo) {
    const choice = element("select", "", ...series.map((each) => new Option(each.name)));
    const holder = element("div", "");
    choice.ariaLabel = title;
    choice.onchange = () => {
      this.plots = series[choice.selectedIndex].plots.map((dimensions) => new Plot(dimensions, steps, goTo));
      holder.replaceChildren(...this.plots.map((plot) => plot.element));
      if (this.step !== undefined) this.show(this.step);
    };
    choice.onchange();
    this.remark = element("span", "remark");
    this.element = element("section", "", element("div", "heading", element("h2", "", title), this.remark, choice), holder);
    this.element.id = id;
  }

  show(step) {
    this.step = step;
    for (const plot of this.plots) plot.show(step);
  }
}
