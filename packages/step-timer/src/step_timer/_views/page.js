"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const bins = data.edges.length - 1, steps = data.edges[bins];
const LEFT = 64, RIGHT = 16, TOP = 8, BOTTOM = 24;
const KNOWN = new Map([
  ["fetch", "#e69f00"], ["forward", "#56b4e9"], ["backward", "#0072b2"], ["optimizer", "#009e73"],
  ["evaluation", "#cc79a7"], ["checkpoint", "#d55e00"], ["gc", "#d4c92a"], ["compile", "#7e57c2"],
  ["other", "#a0a8b4"],
]);
const unused = [...KNOWN].filter(([name]) => !data.phases.some((p) => p.name === name));
const spare = [...unused.map(([, colour]) => colour), "#8d6e63", "#546e7a"];
const ms = (us) => (us / 1000).toLocaleString("en", { maximumSignificantDigits: 3 });

for (const phase of data.phases) {
  phase.colour = KNOWN.get(phase.name) ?? spare.shift();
  const entry = document.createElement("span"), swatch = document.createElement("i");
  swatch.style.background = phase.colour;
  entry.append(swatch, phase.name);
  byId("legend").append(entry);
  byId("phase").append(new Option(phase.name, "", false, phase.name === data.first));
}

function roundStep(span, ticks) {
  const power = 10 ** Math.floor(Math.log10(span / ticks));
  return [1, 2, 5, 10].map((n) => n * power).find((step) => step * ticks >= span);
}

// Prepares a canvas with an axis of steps. `describe(bin, depth)` gives the text under the pointer.
function chart(canvas, height, describe) {
  const width = canvas.clientWidth - LEFT - RIGHT, scale = devicePixelRatio;
  canvas.style.height = `${height + TOP + BOTTOM}px`;
  canvas.width = canvas.clientWidth * scale;
  canvas.height = (height + TOP + BOTTOM) * scale;
  const pen = canvas.getContext("2d"), style = getComputedStyle(document.body);
  pen.setTransform(scale, 0, 0, scale, LEFT * scale, TOP * scale);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const x = (step) => Math.round((step / steps) * width);
  const label = (words, left, top, align) => {
    pen.fillStyle = style.getPropertyValue("--faint");
    pen.textAlign = align;
    pen.fillText(words, left, top);
  };
  const every = Math.max(1, roundStep(steps, Math.max(2, width / 110)));
  for (let step = 0; step <= steps; step += every) {
    label(step ? step.toLocaleString("en") : "step 0", x(step), height + 14, x(step) > width - 20 ? "right" : "center");
  }
  canvas.onpointerleave = () => (byId("tip").hidden = true);
  canvas.onpointermove = (event) => {
    const step = ((event.offsetX - LEFT) / width) * steps, depth = (event.offsetY - TOP) / height;
    const bin = data.edges.findIndex((edge) => edge > step) - 1, tip = byId("tip");
    tip.hidden = bin < 0 || depth < 0 || depth >= 1;
    if (tip.hidden) return;
    const first = data.edges[bin] + 1, last = data.edges[bin + 1];
    tip.textContent = [first === last ? `step ${first}` : `steps ${first} to ${last}`, ...describe(bin, depth)].join("\n");
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  };
  const cell = (bin, top, bottom, colour) => {
    pen.fillStyle = colour;
    pen.fillRect(x(data.edges[bin]), top, x(data.edges[bin + 1]) - x(data.edges[bin]), bottom - top);
  };
  const rule = (top) => {
    pen.fillStyle = style.getPropertyValue("--line");
    pen.fillRect(0, top, width, 1);
  };
  return { label, cell, rule };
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
  const phase = data.phases[byId("phase").selectedIndex], rows = data.rows.length;
  const values = phase.ranks.flat().filter((us) => us > 0).sort((a, b) => a - b);
  const most = values[Math.ceil(0.998 * (values.length - 1))] ?? 1;
  const size = Math.max(3, Math.min(30, Math.floor(300 / rows)));
  byId("scale").textContent = `from pale at 0 to dark at ${ms(most)} ms`;
  const { label, cell } = chart(byId("heat"), rows * size, (bin, depth) => {
    const row = Math.floor(depth * rows), us = phase.ranks[row][bin];
    return [`rank ${data.rows[row]}: ${us < 0 ? "no log" : `${ms(us)} ms`}`];
  });
  phase.ranks.forEach((series, row) => {
    series.forEach((us, bin) => {
      const level = Math.min(us / most, 1);
      const colour = `hsl(${45 - 45 * level} 85% ${95 - 62 * level}%)`;
      if (us >= 0) cell(bin, row * size, (row + 1) * size - (size > 8), colour);
    });
    if (row % Math.ceil(16 / size) === 0) {
      label(rows < 128 ? `rank ${data.rows[row]}` : data.rows[row], -8, (row + 0.5) * size, "right");
    }
  });
}

function draw() {
  if (bins > 0 && data.phases.length) {
    drawStack();
    drawHeat();
  }
}
byId("phase").onchange = onresize = matchMedia("(prefers-color-scheme: dark)").onchange = draw;
draw();
