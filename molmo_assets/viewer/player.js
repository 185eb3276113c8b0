// Plays the film. Whatever names a step is set from the bar code of the frame on show, so none can lag behind.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const last = data.steps - 1;
const figures = [...byId("cameras").children];
const video = Object.assign(document.createElement("video"), { muted: true, loop: true, playsInline: true });
const frame = document.createElement("canvas").getContext("2d", { willReadFrequently: true });

let hasFilm = data.film.webm !== "";
let wanted = 0;
let shown = null;
let playing = null;

const panels = [
  ["state", "State", data.states],
  ["action", "Action taken from this frame", data.actions],
]
  .filter(([, , series]) => series.length)
  .map(([id, title, series]) => new Panel(id, title, series, data.steps, goTo));
byId("plots").append(...panels.map((panel) => panel.element));

function show(step) {
  shown = step;
  byId("step").textContent = step;
  byId("time").textContent = ` / ${last}` + (data.fps ? ` · ${(step / data.fps).toFixed(2)} s` : "");
  if (playing) byId("scrubber").value = wanted = step;
  for (const panel of panels) {
    panel.show(step);
    panel.remark.textContent = panel.element.id === "action" && !data.isSample && step > last - 2 ? "the last two frames have none" : "";
  }
  data.tiles.forEach((tile, index) => {
    const isLost = !tile.box || !hasFilm || tile.lost.includes(step);
    const fault = isLost ? "no picture" : tile.damaged.includes(step) ? "damaged" : "";
    Object.assign(figures[index].querySelector("p"), { textContent: fault, className: isLost ? "lost" : "damaged" });
  });
}

function showFrame() {
  const { bits, cell } = data.film;
  frame.drawImage(video, 0, 0);
  const code = frame.getImageData(0, cell / 2, bits * cell, 1).data;
  let step = 0;
  for (let bit = 0; bit < bits; bit++) step |= (code[4 * (bit + 0.5) * cell + 1] > 127) << bit;
  if (code[3] === 0 || step === shown) return;
  data.tiles.forEach(({ box }, index) => {
    if (box) figures[index].querySelector("canvas").getContext("2d").drawImage(frame.canvas, ...box, 0, 0, box[2], box[3]);
  });
  show(step);
}

// One seek at a time, and then on to wherever the scrubber has got to.
function seek() {
  const time = (wanted + 0.5) / data.film.rate;
  if (!hasFilm) show(wanted);
  else if (video.readyState && !video.seeking && Math.abs(video.currentTime - time) > 1e-4) video.currentTime = time;
}

function goTo(step) {
  stop();
  byId("scrubber").value = wanted = Math.min(Math.max(step, 0), last);
  seek();
}

function stop() {
  clearInterval(playing);
  playing = null;
  video.pause();
  byId("play").textContent = "Play";
}

function play() {
  stop();
  const speed = Math.min(Math.max(data.speed * byId("speed").value, 1 / 16), 16);
  const stepMs = 1000 / (speed * data.film.rate);
  byId("play").textContent = "Pause";
  playing = hasFilm ? setInterval(showFrame, stepMs / 2) : setInterval(() => show((shown + 1) % data.steps), stepMs);
  video.playbackRate = speed;
  if (hasFilm) video.play().catch(() => {}); // It rejects when a pause comes first.
}

const toggle = () => (playing ? goTo(wanted) : play());
const moves = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

byId("play").onclick = toggle;
byId("back").onclick = () => goTo(wanted - 1);
byId("forward").onclick = () => goTo(wanted + 1);
byId("scrubber").oninput = (event) => goTo(Number(event.target.value));
byId("speed").value = 1;
byId("speed").onchange = () => playing && play();
for (const figure of figures) figure.onclick = () => figure.classList.toggle("large");
// A clicked button must not keep the focus, or Space would press it again.
document.onmousedown = (event) => event.target.closest("button") && event.preventDefault();
document.onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key in moves) goTo(wanted + moves[event.key] * (event.shiftKey ? 10 : 1));
  else if (event.key === " " && !event.target.matches("button, select, summary")) toggle();
  else return;
  event.preventDefault();
};

video.onloadedmetadata = () => {
  Object.assign(frame.canvas, { width: video.videoWidth, height: video.videoHeight });
  seek();
};
video.onseeked = () => {
  showFrame();
  if (!playing) seek();
};
// A browser may report a seek before it can give the frame.
setInterval(() => hasFilm && !playing && shown !== wanted && !video.seeking && showFrame(), 50);
video.onerror = () => {
  hasFilm = false;
  byId("controls").before(element("p", "notice", "This browser cannot play VP9 video, so there are no pictures."));
  goTo(wanted);
};
if (hasFilm) {
  const bytes = Uint8Array.from(atob(data.film.webm), (character) => character.charCodeAt(0));
  video.src = URL.createObjectURL(new Blob([bytes], { type: "video/webm" }));
}
goTo(data.start);
