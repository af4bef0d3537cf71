"use strict";
// Users' text enters the page only through append() and setAttribute(), so it is never read as markup.
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const COLOURS = ["#2f74d0", "#e0701a", "#1f9d68", "#c2418f", "#8059d4", "#a88a00", "#1a9fb5", "#d1403f"];
const PHASES = {
  data: ["data", "#b8690f"], compute: ["compute", "#3d6a99"], save: ["saving", "#8566ab"],
  eval: ["evaluation", "#38806b"], other: ["other", "#77808b"],
};
const SIGNS = new Map([["pause", "▼"], ["crash", "✖"], ["skipped step", "○"], ["rollback", "◀"], ["stage", "◆"]]);
const WIDTH = 400, HEIGHT = 200, LEFT = 54, RIGHT = 388, TOP = 18, BOTTOM = 180;
const logarithmic = new Set();
let zoom = null;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = (colour) => html("span", { class: "swatch", style: `background:${colour}` });
const named = (run) => html("span", {}, swatch(run.colour), run.name);
const union = (lists) => [...new Set(lists.flat())];
const sum = (values) => values.reduce((a, b) => a + b, 0);
const extent = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
const sign = (kind) => SIGNS.get(kind) ?? "■";
const whole = (value) => value.toLocaleString("en");

function number(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 600) return `${number(seconds, 3)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function table(head, rows) {
  const line = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell ?? "–")));
  return html("table", {}, ...(head ? [line("th", head)] : []), ...rows.map((row) => line("td", row)));
}

function checkbox(checked, change, ...label) {
  const onchange = (event) => change(event.target.checked);
  return html("label", {}, Object.assign(html("input", { type: "checkbox" }), { checked, onchange }), ...label);
}

function ticks(low, high, least = 0) {
  const rough = (high - low) / 6, unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough));
  const first = Math.ceil(low / gap);
  return [0, 1, 2, 3, 4, 5, 6].map((i) => (first + i) * gap).filter((tick) => tick <= high);
}

function plot(name) {
  const shown = runs.filter((run) => run.shown && run.curves.has(name));
  const log = logarithmic.has(name), scale = log ? Math.log10 : (value) => value;
  const [first, last] = zoom ?? [0, Math.max(1, ...runs.filter((run) => run.shown).map((run) => run.step))];
  const points = ({ x, y }) => x.map((step, i) => [step, scale(y[i])]).filter(([, v]) => Number.isFinite(v));
  const inView = ([step]) => step >= first && step <= last;
  let [low, high] = extent(shown.flatMap((run) => points(run.curves.get(name)).filter(inView).map(([, v]) => v)));
  if (low > high) [low, high] = [0, 1];
  const margin = (high - low) * 0.05 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low - margin, high + margin];
  const toX = (step) => LEFT + ((step - first) / (last - first)) * (RIGHT - LEFT);
  const toY = (value) => BOTTOM - ((value - low) / (high - low)) * (BOTTOM - TOP);

  const root = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${name} by step` });
  const heights = !log ? ticks(low, high)
    : high - low > 2 ? ticks(low, high, 1) : ticks(10 ** low, 10 ** high).map(Math.log10);
  for (const tick of heights) {
    const y = toY(tick), label = number(log ? 10 ** tick : tick, 6);
    root.append(svg("line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y, y2: y }));
    root.append(svg("text", { x: LEFT - 5, y: y + 4, "text-anchor": "end" }, label));
  }
  for (const tick of ticks(first, last, 1)) {
    const label = tick.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 7 });
    root.append(svg("text", { x: toX(tick), y: BOTTOM + 15, "text-anchor": "middle" }, label));
  }
  const box = { x: LEFT - 3, y: TOP, width: RIGHT - LEFT + 6, height: BOTTOM - TOP };
  const clipped = root.appendChild(svg("svg", { ...box, viewBox: Object.values(box).join(" ") }));
  for (const run of shown) {
    const curve = run.curves.get(name), stroke = run.colour;
    const place = (data) => points(data).map(([step, value]) => [toX(step).toFixed(1), toY(value).toFixed(1)]);
    const line = (data, width, opacity) =>
      clipped.append(svg("polyline", { points: place(data).join(" "), stroke, "stroke-width": width, opacity }));
    line(curve, curve.trend ? 1 : 1.4, curve.trend ? 0.22 : 1);
    if (curve.trend) line(curve.trend, 1.4, 1);
    if (curve.x.length <= 30) clipped.append(...place(curve).map(([cx, cy]) => svg("circle", { cx, cy, r: 2.2, fill: stroke })));
    const marks = new Map(run.marks.filter(inView).map((mark) => [`${Math.round(toX(mark[0]) / 4)} ${mark[1]}`, mark]));
    for (const [step, kind] of marks.values()) {
      const x = toX(step);
      root.append(svg("line", { x1: x, x2: x, y1: TOP, y2: BOTTOM, stroke, opacity: 0.45, "stroke-dasharray": "2 3" }));
      root.append(svg("text", { class: "mark", x, y: TOP - 3, "text-anchor": "middle", style: `fill:${stroke}` }, sign(kind)));
    }
  }
  interact(root, name, shown, first, last);
  return root;
}

function readout(name, shown, step, reach) {
  return shown.flatMap((run) => {
    const { x, y } = run.curves.get(name);
    const i = x.reduce((best, at, j) => (Math.abs(at - step) < Math.abs(x[best] - step) ? j : best), 0);
    const marks = run.marks.filter(([at]) => Math.abs(at - step) <= reach).slice(0, 3);
    return [
      html("div", {}, named(run), `: ${number(y[i], 6)} at step ${whole(x[i])}`),
      ...marks.map(([at, kind, details]) => html("div", {}, `${sign(kind)} ${kind} at ${whole(at)} ${details}`)),
    ];
  });
}

function interact(root, name, shown, first, last) {
  const tip = byId("tip");
  const band = root.appendChild(svg("rect", { y: TOP, height: BOTTOM - TOP, fill: "gray", opacity: 0.3 }));
  const stepAt = (x) => first + ((x - LEFT) / (RIGHT - LEFT)) * (last - first);
  let anchor = null;
  const pointer = (event) => {
    const box = root.getBoundingClientRect();
    return Math.min(RIGHT, Math.max(LEFT, ((event.clientX - box.left) / box.width) * WIDTH));
  };
  root.onpointerdown = (event) => { anchor = pointer(event); };
  root.onpointermove = (event) => {
    const x = pointer(event), from = anchor ?? x;
    fill(band, { x: Math.min(from, x), width: Math.max(1, Math.abs(x - from)) }, []);
    tip.replaceChildren(...readout(name, shown, stepAt(x), (last - first) / 80));
    tip.hidden = !shown.length;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  };
  root.onpointerleave = () => {
    [anchor, tip.hidden] = [null, true];
    band.setAttribute("width", 0);
  };
  root.onpointerup = (event) => {
    const [from, to] = extent([anchor ?? pointer(event), pointer(event)]);
    root.onpointerleave();
    if (to - from > 5) drawCharts([Math.floor(stepAt(from)), Math.ceil(stepAt(to))]);
  };
  root.ondblclick = () => drawCharts(null);
}

function drawCharts(range) {
  zoom = range;
  byId("charts").replaceChildren(...metrics.map((name) => {
    const toggle = (on) => {
      logarithmic[on ? "add" : "delete"](name);
      figure.lastChild.replaceWith(plot(name));
    };
    const caption = html("figcaption", {}, name, checkbox(logarithmic.has(name), toggle, "log"));
    const figure = html("figure", {}, caption, plot(name));
    return figure;
  }));
}

function drawSummary() {
  const scores = metrics.filter((name) => name.startsWith("val/") || name === "train/loss").slice(0, 6);
  const settings = runs.length > 1 ? differing("settings").slice(0, 3) : [];
  const row = (run) => [
    checkbox(true, (on) => { run.shown = on; drawCharts(zoom); }, named(run)),
    ...settings.map((name) => run.settings.get(name)),
    run.status + (run.final ? ` (${run.final.weights} weights)` : ""),
    whole(run.step),
    ...scores.map((name) => run.final?.values[name] ?? run.curves.get(name)?.y.at(-1)).map((v) => v == null ? v : number(v)),
    [...run.counts].map(([kind, count]) => `${sign(kind)} ${whole(count)}`).join("\u2003") || null,
  ];
  byId("summary").append(table(["run", ...settings, "status", "step", ...scores, "events"], runs.map(row)));
  const kinds = keys("counts").map((kind) => `${sign(kind)} ${kind}`);
  byId("key").append(...[...kinds, "Drag to zoom, double-click to reset."].map((text) => html("span", {}, text)));
}

function drawTime() {
  const total = (run) => sum(Object.values(run.seconds)), longest = Math.max(...runs.map(total));
  const bar = (run) => html("div", { class: "bar" }, ...Object.entries(run.seconds).map(([phase, seconds]) => {
    const [label, colour] = PHASES[phase], share = `${Math.round((100 * seconds) / total(run))}%`;
    const style = `width:${(100 * seconds) / longest}%;background:${colour}`;
    return html("div", { style, title: `${label}: ${duration(seconds)}, ${share}` }, seconds > longest / 25 ? share : "");
  }));
  byId("phases").append(...Object.values(PHASES).map(([label, colour]) => html("span", {}, swatch(colour), label)));
  const row = (run) => [named(run), ...(total(run) ? [duration(total(run)), bar(run)] : [null, null])];
  byId("time").append(table(null, runs.map(row)));
}

function drawTables() {
  const section = (title, content, open) =>
    byId("tables").append(Object.assign(html("details", {}, html("summary", {}, title), content), { open }));
  const beside = (part, names) =>
    table(["", ...runs.map(named)], names.map((name) => [name, ...runs.map((run) => run[part].get(name))]));
  const changed = differing("settings"), common = keys("settings").filter((name) => !changed.includes(name));
  if (changed.length) section("Settings that differ", beside("settings", changed), true);
  const rows = common.map((name) => [name, runs[0].settings.get(name)]);
  section(runs.length > 1 ? "Settings in common" : "Settings", table(null, rows), false);
  section("Versions, hardware and plan", beside("facts", keys("facts")), false);
  const events = runs.flatMap((run) => run.marks.map(([step, ...rest]) => [named(run), whole(step), ...rest]));
  const all = sum(runs.flatMap((run) => [...run.counts.values()]));
  const title = `Events (${all > events.length ? `${whole(events.length)} of ` : ""}${whole(all)})`;
  if (all) section(title, table(["run", "step", "event", ""], events), false);
}

runs.forEach((run, i) => {
  Object.assign(run, { shown: true, colour: COLOURS[i] ?? `hsl(${(i * 137) % 360} 55% 50%)` });
  for (const part of ["curves", "settings", "facts", "counts"]) run[part] = new Map(Object.entries(run[part]));
});
const keys = (part) => union(runs.map((run) => [...run[part].keys()]));
const differing = (part) => keys(part).filter((name) => new Set(runs.map((run) => run[part].get(name))).size > 1);
const rank = (name) => (name.endsWith("/loss") ? 0 : name.startsWith("val/") ? 1 : name.includes("/") ? 2 : 3);
const metrics = keys("curves").sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
document.title = `${runs.map((run) => run.name).join(", ")} – Treadle report`;
drawSummary();
drawCharts(null);
drawTime();
drawTables();
