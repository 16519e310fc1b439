"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const bins = data.edges.length - 1, steps = data.edges[bins];
const LEFT = 64, RIGHT = 16, TOP = 8, BOTTOM = 40;
const KNOWN = new Map([
  ["fetch", "#e69f00"], ["forward", "#56b4e9"], ["backward", "#0072b2"], ["optimizer", "#009e73"],
  ["evaluation", "#cc79a7"], ["checkpoint", "#d55e00"], ["gc", "#d4c92a"], ["compile", "#7e57c2"],
  ["generation", "#26a6a6"], ["other", "#a0a8b4"],
]);
const ACTIVITIES = new Map([
  ...KNOWN, ["training", "#0072b2"], ["startup", "#c3cad4"], ["shutdown", "#7d8796"], ["hang", "#c0172b"],
  ["idle", "#e3d9c6"], ["earlier_attempts", "#e69f00"], ["unrecorded", "#8d6e63"],
]);
const MEMORIES = new Map([["host", "#0072b2"], ["device", "#009e73"]]);
const unused = [...KNOWN].filter(([name]) => !data.phases.some((p) => p.name === name));
const spare = [...unused.map(([, colour]) => colour), "#8d6e63", "#546e7a"];
const ms = (us) => (us / 1000).toLocaleString("en", { maximumSignificantDigits: 3 });

const maps = [...data.phases, ...data.maps];

function addLegend(id, name, colour) {
  const entry = document.createElement("span"), swatch = document.createElement("i");
  swatch.style.background = colour;
  entry.append(swatch, name);
  byId(id).append(entry);
}

for (const phase of data.phases) {
  phase.colour = KNOWN.get(phase.name) ?? spare.shift();
  addLegend("legend", phase.name, phase.colour);
}
for (const { name } of maps) byId("phase").append(new Option(name, "", false, name === data.first));
for (const { name } of data.memory) addLegend("memory-legend", name, MEMORIES.get(name));
data.run.names.forEach((name, index) => {
  if (data.run.rows.some((row) => row.includes(index))) addLegend("run-legend", name, ACTIVITIES.get(name));
});

const dateAt = (seconds) => new Date(1000 * (data.run.launched + seconds));
const timeOfDay = (seconds) => dateAt(seconds).toLocaleTimeString("en-GB");
byId("launched").textContent = `launched ${dateAt(0).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" })}`;

function elapsed(seconds) {
  const [unit, name] = data.run.seconds > 18000 ? [3600, "h"] : data.run.seconds > 300 ? [60, "min"] : [1, "s"];
  return `${(seconds / unit).toLocaleString("en", { maximumFractionDigits: 1 })} ${name}`;
}

// The seconds from the launch to the end of a step.
function timeOf(step) {
  const bin = Math.max(data.edges.findIndex((edge) => edge >= step), 1);
  const part = (step - data.edges[bin - 1]) / (data.edges[bin] - data.edges[bin - 1]);
  return data.times[bin - 1] + part * (data.times[bin] - data.times[bin - 1]);
}

function roundStep(span, ticks) {
  const power = 10 ** Math.floor(Math.log10(span / ticks));
  return [1, 2, 5, 10].map((n) => n * power).find((step) => step * ticks >= span);
}

// Prepares a canvas. `describe(across, depth)` gives the lines of text under the pointer, or none.
function frame(canvas, height, describe) {
  const width = canvas.clientWidth - LEFT - RIGHT, scale = devicePixelRatio;
  canvas.style.height = `${height + TOP + BOTTOM}px`;
  canvas.width = canvas.clientWidth * scale;
  canvas.height = (height + TOP + BOTTOM) * scale;
  const pen = canvas.getContext("2d"), style = getComputedStyle(document.body);
  pen.setTransform(scale, 0, 0, scale, LEFT * scale, TOP * scale);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const x = (across) => Math.round(across * width);
  const label = (words, left, top, align) => {
    pen.fillStyle = style.getPropertyValue("--faint");
    pen.textAlign = align;
    pen.fillText(words, left, top);
  };
  // An axis from 0 to `span` in round multiples of `unit`, with two lines of text at each tick.
  const axis = (span, unit, least, texts) => {
    const every = Math.max(least, unit * roundStep(span / unit, Math.max(2, width / 110)));
    for (let at = 0; at <= span; at += every) {
      const left = x(at / span);
      texts(at).forEach((words, line) => label(words, left, height + 14 + 16 * line, left > width - 20 ? "right" : "center"));
    }
  };
  canvas.onpointerleave = () => (byId("tip").hidden = true);
  canvas.onpointermove = (event) => {
    const across = (event.offsetX - LEFT) / width, depth = (event.offsetY - TOP) / height, tip = byId("tip");
    tip.hidden = across < 0 || across >= 1 || depth < 0 || depth >= 1;
    if (tip.hidden) return;
    tip.textContent = describe(across, depth).join("\n");
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  };
  const box = (from, to, top, bottom, colour) => {
    pen.fillStyle = colour;
    pen.fillRect(x(from), top, x(to) - x(from), bottom - top);
  };
  const rule = (top) => box(0, 1, top, top + 1, style.getPropertyValue("--line"));
  return { pen, x, label, axis, box, rule };
}

// A canvas with an axis of steps, and of the times at which they ended.
function chart(canvas, height, describe) {
  const tools = frame(canvas, height, (across, depth) => {
    const bin = data.edges.findIndex((edge) => edge > across * steps) - 1;
    const first = data.edges[bin] + 1, last = data.edges[bin + 1];
    const title = first === last ? `step ${first}` : `steps ${first} to ${last}`;
    return [`${title}, at ${timeOfDay(timeOf(last))}`, ...describe(bin, depth)];
  });
  tools.axis(steps, 1, 1, (step) => [step ? step.toLocaleString("en") : "step 0", elapsed(timeOf(step))]);
  const cell = (bin, top, bottom, colour) => tools.box(data.edges[bin] / steps, data.edges[bin + 1] / steps, top, bottom, colour);
  return { ...tools, cell };
}

const rowHeight = () => Math.max(3, Math.min(30, Math.floor(300 / data.rows.length)));

function labelRow(label, row) {
  const size = rowHeight();
  if (row % Math.ceil(16 / size) === 0) {
    label(data.rows.length < 128 ? `rank ${data.rows[row]}` : data.rows[row], -8, (row + 0.5) * size, "right");
  }
}

function drawRun() {
  const { rows, names, seconds } = data.run, size = rowHeight(), count = rows[0].length;
  const { label, axis, box } = frame(byId("run"), rows.length * size, (across, depth) => {
    const row = Math.floor(depth * rows.length), activity = rows[row][Math.floor(across * count)];
    return [timeOfDay(across * seconds), `rank ${data.rows[row]}: ${names[activity] ?? "no log"}`];
  });
  axis(seconds, seconds > 18000 ? 3600 : seconds > 300 ? 60 : 1, 0.1, (at) => [elapsed(at), timeOfDay(at)]);
  rows.forEach((series, row) => {
    series.forEach((activity, at) => {
      if (activity >= 0) box(at / count, (at + 1) / count, row * size, (row + 1) * size - (size > 8), ACTIVITIES.get(names[activity]));
    });
    labelRow(label, row);
  });
}

function drawMemory() {
  const height = 120, most = Math.max(1e6, ...data.memory.flatMap((memory) => memory.bytes));
  const [unit, name] = most > 2e9 ? [1e9, "GB"] : [1e6, "MB"];
  const every = roundStep(most, 3), top = Math.ceil(most / every) * every, y = (bytes) => height * (1 - bytes / top);
  const amount = (bytes) => `${(bytes / unit).toLocaleString("en", { maximumSignificantDigits: 3 })} ${name}`;
  const { pen, x, label, rule } = chart(byId("memory"), height, (bin) =>
    data.memory.map((memory) => {
      const index = memory.steps.findLastIndex((step) => step <= data.edges[bin + 1]);
      return `${memory.name}: ${amount(memory.bytes[Math.max(index, 0)])}`;
    }));
  for (let bytes = 0; bytes <= top; bytes += every) {
    rule(Math.round(y(bytes)));
    label(amount(bytes), -8, y(bytes), "right");
  }
  for (const memory of data.memory) {
    pen.beginPath();
    memory.steps.forEach((step, index) => pen.lineTo(x(Math.min(step / steps, 1)), y(memory.bytes[index])));
    pen.strokeStyle = MEMORIES.get(memory.name);
    pen.lineWidth = 2;
    pen.stroke();
  }
}

function drawStack() {
  const height = 220, share = (phase, bin) => Math.max(phase.mean[bin], 0);
  const totals = Array.from({ length: bins }, (_, bin) => data.phases.reduce((sum, p) => sum + share(p, bin), 0));
  // A few long stalls must not flatten the other steps. Their bars run off the top.
  const sorted = [...totals].sort((a, b) => a - b);
  const most = Math.max(1, Math.min(sorted[bins - 1], 4 * sorted[Math.floor(0.9 * (bins - 1))]));
  const every = roundStep(most, 5), top = Math.ceil(most / every) * every;
  const y = (us) => Math.round(height * (1 - Math.min(us / top, 1)));
  const { label, cell, rule } = chart(byId("stack"), height, (bin) =>
    data.phases.filter((p) => p.mean[bin] > 0).map((p) => `${p.name}: ${ms(p.mean[bin])} ms`));
  for (let us = 0; us <= top; us += every) {
    rule(y(us));
    label(ms(us) + (us === top && sorted[bins - 1] > top ? "+" : ""), -8, y(us), "right");
  }
  // Interruptions go at the bottom, where a cut bar still shows its cause.
  const isRare = (phase) => ["checkpoint", "evaluation", "compile", "gc"].includes(phase.name);
  const upwards = [...data.phases].sort((a, b) => isRare(b) - isRare(a));
  for (let bin = 0; bin < bins; bin++) {
    let below = 0;
    for (const phase of upwards) {
      cell(bin, y(below + share(phase, bin)), y(below), phase.colour);
      below += share(phase, bin);
    }
  }
}

function drawHeat() {
  const phase = maps[byId("phase").selectedIndex], rows = data.rows.length;
  const values = phase.ranks.flat().filter((us) => us > 0).sort((a, b) => a - b);
  const most = values[Math.ceil(0.998 * (values.length - 1))] ?? 1;
  const size = rowHeight();
  byId("scale").textContent = `from pale at 0 to dark at ${ms(most)} ms`;
  const { label, cell } = chart(byId("heat"), rows * size, (bin, depth) => {
    const row = Math.floor(depth * rows), us = phase.ranks[row][bin];
    return [`rank ${data.rows[row]}: ${us < 0 ? "no log" : `${ms(us)} ms`}`];
  });
  phase.ranks.forEach((series, row) => {
    series.forEach((us, bin) => {
      const level = Math.min(us / most, 1);
      const colour = `hsl(205 75% ${96 - 68 * level}%)`;
      if (us >= 0) cell(bin, row * size, (row + 1) * size - (size > 8), colour);
    });
    labelRow(label, row);
  });
}

function draw() {
  const hasSteps = bins > 0 && data.phases.length > 0;
  byId("steps").hidden = !hasSteps;
  byId("memories").hidden = !(hasSteps && data.memory.length);
  if (data.run.seconds > 0) drawRun();
  if (hasSteps) {
    drawStack();
    drawHeat();
    if (data.memory.length) drawMemory();
  }
}
byId("phase").onchange = onresize = matchMedia("(prefers-color-scheme: dark)").onchange = draw;
draw();
