"use strict";
// Text from a run reaches the page only as text nodes, and Plotly only through `plain`.

const runs = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const COLOURS = ["#2563c9", "#d9730d", "#1a936f", "#b5338a", "#6b4fbb", "#8a6d1f", "#0e8fa8", "#c23b3b"];
const DASHES = ["solid", "dot", "dash", "dashdot"];
const CHARTS = {
  "Reward": /^critic\/score\/mean$/,
  "Loss": /^(train|validation)\/(loss|divergence)$/,
  "Validation": /^val-core\/|^validation\/.*accuracy$/,
  "Response length": /^response_length\/mean$/,
  "Entropy": /^actor\/entropy$/,
  "KL": /^(actor\/(kl_loss|ppo_kl|reward_kl_penalty)|rollout_corr\/k3_kl)$/,
  "Gradient norm": /\/grad_norm$/,
};
const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const short = (number) => (number == null ? "–" : String(Number(number.toPrecision(4))));
const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;

function table(heads, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", String(cell))));
  return element("table", "", row("th", heads), ...rows.map((cells) => row("td", cells)));
}

function offer(select, options, chosen) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

function plot(place, traces, layout) {
  const legend = { orientation: "h", y: -0.18, yanchor: "top", font: { size: 11 } };
  const common = { margin: { l: 44, r: 10, t: 6, b: 28 }, legend, colorway: COLOURS };
  return Plotly.react(place, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
}

function plotCurves(place, names) {
  const traces = runs.flatMap((run, at) =>
    names.filter((name) => name in run.curves).map((name) => {
      const { x, y } = run.curves[name], kind = names.indexOf(name), several = runs.length > 1;
      const line = { width: 1.6, color: COLOURS[(several ? at : kind) % 8], dash: DASHES[several ? kind % 4 : 0] };
      const label = !several ? name : names.length > 1 ? `${run.name}: ${name}` : run.name;
      return { x, y, line, name: plain(label), mode: x.length < 30 ? "lines+markers" : "lines", marker: { size: 4 } };
    }),
  );
  return plot(place, traces, { showlegend: traces.length > 1, yaxis: { exponentformat: "e", automargin: true } });
}

function showSummary() {
  document.title = byId("title").textContent = runs.map((run) => run.name).join(" · ");
  const shown = metrics.filter((name) => /^(critic\/score\/mean|(train|validation)\/loss|val-core\/.*)$/.test(name));
  const columns = [...shown.slice(0, 6), "timing_s/step"];
  const rows = runs.map((run) => [run.name, run.steps, ...columns.map((name) => short(run.curves[name]?.last))]);
  byId("summary").append(table(["run", "step", ...columns], rows));
  for (const run of runs)
    for (const { step, title, evidence, remedy } of run.findings) {
      const heading = element("h3", "", `${title} (${runs.length > 1 ? `${run.name}, ` : ""}step ${step})`);
      const text = `${evidence[0].toUpperCase()}${evidence.slice(1)}. Try ${remedy}.`;
      byId("findings").append(element("div", "card finding", heading, text));
    }
}

function showCurves() {
  const stretch = Math.max(1, ...runs.map((run) => run.curves["timing_s/step"]?.stretch ?? 1));
  byId("thinning").textContent =
    `${stretch > 1 ? `A point is the mean of up to ${stretch} steps. ` : ""}Drag to zoom, and double-click to go back.`;
  const card = (heading) => {
    const place = element("div", "chart");
    byId("charts").append(element("div", "card", element("h3", "", heading), place));
    return place;
  };
  const charts = Object.entries(CHARTS)
    .map(([title, pattern]) => [title, metrics.filter((name) => pattern.test(name)).slice(0, 8)])
    .filter(([, names]) => names.length)
    .map(([title, names]) => [card(title), names]);
  const any = element("select", ""), place = card(any);
  any.id = "metric";
  any.ariaLabel = "Any metric";
  offer(any, metrics.map((name) => [name, name]), "response_length/clip_ratio");
  any.onchange = () => plotCurves(place, [any.value]);
  return [...charts, [place, [any.value]]].map((chart) => plotCurves(...chart));
}

function showPhases() {
  const phases = metrics.filter((name) => /^timing_s\/(?!step$|testing$)/.test(name));
  const seconds = (run, name) => (name in run.curves ? mean(run.curves[name].y) : 0);
  const bars = phases.map((name) => [name.slice("timing_s/".length), runs.map((run) => seconds(run, name))]);
  const rest = (run, at) => Math.max(seconds(run, "timing_s/step") - bars.reduce((sum, [, x]) => sum + x[at], 0), 0);
  const y = runs.map((_, at) => at);
  const traces = [...bars, ["other", runs.map(rest)]].map(([name, x]) => (
    { name: plain(name), x, y, type: "bar", orientation: "h", hovertemplate: "%{x:.3g} s" }
  ));
  return plot(byId("phases"), traces, {
    barmode: "stack",
    height: (innerWidth < 600 ? 220 : 100) + 36 * runs.length,
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ticksuffix: " s" },
    yaxis: { tickvals: y, ticktext: runs.map((run) => plain(run.name)), automargin: true, autorange: "reversed" },
  });
}

function shaded(sample, by, largest) {
  return sample.tokens.map((text, at) => {
    if (!sample.mask[at]) return element("span", "reply", text);
    const token = element("span", "", text), value = sample[by]?.[at];
    token.title = `log-prob ${short(sample.log_probs?.[at])}, advantage ${short(sample.advantages?.[at])}`;
    if (value == null) return token;
    const strength = by === "log_probs" ? 1 - Math.exp(value) : Math.abs(value) / largest;
    const colour = by === "log_probs" ? "240 150 20" : value > 0 ? "26 170 110" : "225 70 70";
    token.style.background = `rgb(${colour} / ${0.55 * strength})`;
    return token;
  });
}

function showSamples() {
  const groups = runs[byId("run").value].samples[byId("step").value] ?? [], by = byId("shade").value;
  const wanted = byId("search").value.toLowerCase(), has = (text) => text.toLowerCase().includes(wanted);
  const advantages = groups.flatMap((group) => group.samples.flatMap((sample) => sample.advantages ?? []));
  const largest = advantages.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-9);
  const cards = groups.filter(({ group }) => ["", String(group)].includes(byId("group").value)).flatMap((group) => {
    const samples = group.samples.filter((sample) => has(group.prompt) || has(sample.tokens.join(""))).map((sample) => {
      const facts = Object.entries(sample.facts).map(([name, value]) => (
        `${name} ${typeof value === "number" ? short(value) : value}`
      ));
      const text = element("p", "text", ...shaded(sample, by, largest));
      return element("div", "sample", element("p", "facts", facts.join(" · ")), text);
    });
    const truth = group.truth == null ? [] : [element("p", "facts", `Ground truth: ${group.truth}`)];
    const head = [element("h3", "", `Group ${group.group}`), element("p", "text prompt", group.prompt), ...truth];
    return samples.length ? [element("div", "card group", ...head, ...samples)] : [];
  });
  byId("groups").replaceChildren(...(cards.length ? cards : [element("p", "aside", "No samples.")]));
  const legend = { log_probs: "Darker was less likely. ", advantages: "Green is reinforced, red is discouraged. " };
  byId("legend").textContent = `${legend[by] ?? ""}Grey is not the model's: tools' and users' turns.`;
}

function chooseStep() {
  const groups = runs[byId("run").value].samples[byId("step").value] ?? [];
  offer(byId("group"), [["", "all"], ...groups.map(({ group }) => [group, group])]);
  showSamples();
}

function chooseRun() {
  const steps = Object.keys(runs[byId("run").value].samples).reverse();
  offer(byId("step"), steps.map((step) => [step, step]), byId("step").value);
  chooseStep();
}

function showRecoveries() {
  const rows = runs.flatMap((run) => run.recoveries.map((each) => [run.name, each.step, each.cause, each.remedy]));
  const heads = ["run", "step", "cause", "what was done"];
  byId("recovery-list").append(rows.length ? table(heads, rows) : element("p", "aside", "None was needed."));
}

function showSettings() {
  const rows = [...new Set(runs.flatMap((run) => Object.keys(run.config)))]
    .filter((key) => key.includes(byId("key").value))
    .map((key) => [key, ...runs.map((run) => run.config[key] ?? "–")])
    .filter(([, ...values]) => !byId("differing").checked || new Set(values).size > 1);
  byId("settings").replaceChildren(table(["key", ...runs.map((run) => run.name)], rows));
}

offer(byId("run"), runs.map((run, at) => [at, run.name]));
byId("differing").checked = runs.length > 1;
byId("run").parentElement.hidden = byId("differing").parentElement.hidden = runs.length === 1;
byId("run").onchange = chooseRun;
byId("step").onchange = chooseStep;
byId("group").onchange = byId("shade").onchange = byId("search").oninput = showSamples;
byId("key").oninput = byId("differing").onchange = showSettings;
showSummary();
Promise.all([...showCurves(), showPhases()]).then(() => {
  chooseRun();
  showRecoveries();
  showSettings();
  document.body.dataset.ready = performance.now();
});
