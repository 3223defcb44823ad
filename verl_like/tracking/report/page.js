"use strict";
// Draws the report from the data of content.py. A run's text is untrusted: it reaches the page only as text nodes,
// and Plotly only through `escapeHtml`.

const runs = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const COLORS = ["#2563c9", "#d9730d", "#1a936f", "#b5338a", "#6b4fbb", "#8a6d1f", "#0e8fa8", "#c23b3b"];
const DASHES = ["solid", "dot", "dash", "dashdot"];
// A stream other than the main one logs under NAME/, and each role under its own name.
const CHARTS = {
  "Reward": /^([^/]+\/)?critic\/score\/mean$/,
  "Reward, by function": /^((?!val-)[^/]+\/)?reward\/.+\/mean$/,
  "Loss": /^(train|validation)\/(loss|divergence)$/,
  "Loss, by role": /^(?!train\/|validation\/)[^/]+\/(pg_loss|vf_loss|loss)$/,
  "Validation": /^val-core\/|^validation\/.*accuracy$/,
  "Response length": /^([^/]+\/)?response_length\/mean$/,
  "Entropy": /^[^/]+\/entropy$/,
  "KL": /^([^/]+\/(kl_loss|ppo_kl|reward_kl_penalty)|([^/]+\/)?rollout_corr\/k3_kl)$/,
  "Gradient norm": /\/grad_norm$/,
};
const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
// With more runs than this, a legend would cover the chart. The summary table is then the legend of them all.
const MAX_RUNS_IN_LEGEND = 2;
const colorOf = (index) => COLORS[index] ?? `hsl(${Math.round(index * 137.5) % 360}, 60%, 45%)`;

/** Create an element. A string among its children becomes a text node. */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const formatNumber = (number) => (number == null ? "–" : String(Number(number.toPrecision(4))));
const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;

function table(headers, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell ?? "–")));
  return element("table", "", row("th", headers), ...rows.map((cells) => row("td", cells)));
}

/** Fill a <select> with [value, label] options, and select `chosen` if it is among them. */
function setOptions(select, options, chosen) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

function plot(container, traces, layout) {
  const legend = { orientation: "h", y: -0.18, yanchor: "top", font: { size: 11 } };
  const common = { margin: { l: 44, r: 10, t: 6, b: 28 }, legend, colorway: COLORS, hoverlabel: { namelength: -1 } };
  return Plotly.react(container, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
}

/** Plot the named metrics of every run. With several runs, a color is a run and a dash style a metric. */
function plotCurves(container, names) {
  const traces = runs.flatMap((run, index) =>
    names.filter((name) => name in run.curves).map((name) => {
      const { x, y } = run.curves[name];
      const metricIndex = names.indexOf(name);
      const comparing = runs.length > 1;
      const color = colorOf(comparing ? index : metricIndex);
      const line = { width: 1.6, color, dash: DASHES[comparing ? metricIndex % DASHES.length : 0] };
      const label = !comparing ? name : names.length > 1 ? `${run.name}: ${name}` : run.name;
      const mode = x.length < 30 ? "lines+markers" : "lines";
      return { x, y, line, name: escapeHtml(label), mode, marker: { size: 4 } };
    }),
  );
  const showlegend = traces.length > 1 && runs.length <= MAX_RUNS_IN_LEGEND;
  return plot(container, traces, { showlegend, yaxis: { exponentformat: "e", automargin: true } });
}

/** Show the table of each run's latest metrics, and the symptoms that its diagnosis found. */
function showSummary() {
  document.title = byId("title").textContent = [...new Set(runs.map((run) => run.sweep ?? run.name))].join(" · ");
  const patterns = [CHARTS.Reward, /^(train|validation)\/loss$/, /^val-core\//];
  const shown = patterns.flatMap((pattern) => metrics.filter((name) => pattern.test(name)));
  const columns = [...shown.slice(0, 6), "timing_s/step"];
  const latest = (run) => columns.map((name) => formatNumber(run.curves[name]?.last));
  const label = (run, index) => {
    const swatch = element("span", "swatch");
    swatch.style.background = colorOf(index);
    return runs.length > 1 ? element("span", "", swatch, run.name) : run.name;
  };
  const state = runs.some((run) => run.state) ? ["state"] : [];
  const rows = runs.map((run, index) => [label(run, index), ...state.map(() => run.state), run.steps, ...latest(run)]);
  byId("summary").append(table(["run", ...state, "step", ...columns], rows));
  for (const { name, reason } of runs.filter((run) => run.state === "failed")) {
    const heading = element("h3", "", `Failed (${name})`);
    byId("findings").append(element("div", "card finding", heading, element("p", "text", reason)));
  }
  showOverlaps();
  for (const run of runs)
    for (const { step, title, evidence, remedy } of run.findings) {
      const heading = element("h3", "", `${title} (${runs.length > 1 ? `${run.name}, ` : ""}step ${step})`);
      const text = `${evidence[0].toUpperCase()}${evidence.slice(1)}. Try ${remedy}.`;
      byId("findings").append(element("div", "card finding", heading, text));
    }
}

/** Say how many validation prompts are also trained on, once for all the runs that have the same counts. */
function showOverlaps() {
  const describe = ({ overlap }) =>
    `${overlap.num_trained} of ${overlap.num_prompts} validation prompts are also in the training data`;
  const counted = runs.filter((run) => run.overlap);
  for (const text of new Set(counted.map(describe))) {
    const alike = counted.filter((run) => describe(run) === text);
    const names = alike.length < runs.length ? ` (${alike.map((run) => run.name).join(", ")})` : "";
    if (alike[0].overlap.num_trained) {
      const consequence = "Validation may overstate how the model does on new prompts.";
      byId("findings").append(element("div", "card finding", element("h3", "", text + names), consequence));
    } else byId("summary").append(element("p", "aside", `${text}${names}.`));
  }
}

/** Draw the standard charts and one for any metric. Returns a promise per chart. */
function showCurves() {
  const windowSize = Math.max(1, ...runs.map((run) => run.curves["timing_s/step"]?.window ?? 1));
  byId("thinning").textContent =
    (windowSize > 1 ? `A point is the mean of up to ${windowSize} steps. ` : "") +
    "Drag to zoom, and double-click to go back.";
  const card = (heading) => {
    const container = element("div", "chart");
    byId("charts").append(element("div", "card", element("h3", "", heading), container));
    return container;
  };
  const charts = Object.entries(CHARTS)
    .map(([title, pattern]) => [title, metrics.filter((name) => pattern.test(name)).slice(0, 8)])
    .filter(([, names]) => names.length)
    // Without a legend to tell them apart, each metric gets its own chart.
    .flatMap(([title, names]) => (
      runs.length > MAX_RUNS_IN_LEGEND && names.length > 1 ? names.map((name) => [name, [name]]) : [[title, names]]
    ))
    .map(([title, names]) => [card(title), names]);
  const picker = element("select", "");
  const container = card(picker);
  picker.id = "metric";
  picker.ariaLabel = "Any metric";
  setOptions(picker, metrics.map((name) => [name, name]), "response_length/clip_ratio");
  picker.onchange = () => plotCurves(container, [picker.value]);
  return [...charts, [container, [picker.value]]].map((chart) => plotCurves(...chart));
}

/** Draw the mean time of each phase of a step, as one stacked bar per run. */
function showPhases() {
  const phases = metrics.filter((name) => /^timing_s\/(?!step$|testing$)/.test(name));
  const seconds = (run, name) => (name in run.curves ? mean(run.curves[name].y) : 0);
  const bars = phases.map((name) => [name.slice("timing_s/".length), runs.map((run) => seconds(run, name))]);
  const timed = (index) => bars.reduce((sum, [, x]) => sum + x[index], 0);
  const rest = (run, index) => Math.max(seconds(run, "timing_s/step") - timed(index), 0);
  const y = runs.map((_, index) => index);
  const traces = [...bars, ["other", runs.map(rest)]].map(([name, x]) => (
    { name: escapeHtml(name), x, y, type: "bar", orientation: "h", hovertemplate: "%{x:.3g} s" }
  ));
  return plot(byId("phases"), traces, {
    barmode: "stack",
    height: (innerWidth < 600 ? 220 : 100) + 36 * runs.length,
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ticksuffix: " s" },
    yaxis: { tickvals: y, ticktext: runs.map((run) => escapeHtml(run.name)), automargin: true, autorange: "reversed" },
  });
}

/** Make a <span> for each token of a sample, colored by its entry in `column`: "log_probs", "advantages" or "". */
function shadeTokens(sample, column, maxAdvantage) {
  return sample.tokens.map((text, index) => {
    if (!sample.mask[index]) return element("span", "reply", text);
    const token = element("span", "", text);
    const value = sample[column]?.[index];
    const logProb = formatNumber(sample.log_probs?.[index]);
    token.title = `log-prob ${logProb}, advantage ${formatNumber(sample.advantages?.[index])}`;
    if (value == null) return token;
    const strength = column === "log_probs" ? 1 - Math.exp(value) : Math.abs(value) / maxAdvantage;
    const color = column === "log_probs" ? "240 150 20" : value > 0 ? "26 170 110" : "225 70 70";
    token.style.background = `rgb(${color} / ${0.55 * strength})`;
    return token;
  });
}

/** Show the sample groups of the chosen run and step that pass the filters. */
function showSamples() {
  const groups = runs[byId("run").value].samples[byId("step").value] ?? [];
  const column = byId("shade").value;
  const query = byId("search").value.toLowerCase();
  const matches = (text) => text.toLowerCase().includes(query);
  const advantages = groups.flatMap((group) => group.samples.flatMap((sample) => sample.advantages ?? []));
  const maxAdvantage = advantages.reduce((max, value) => Math.max(max, Math.abs(value)), 1e-9);
  const cards = groups.filter(({ group }) => ["", String(group)].includes(byId("group").value)).flatMap((group) => {
    const matching = group.samples.filter((sample) => matches(group.prompt) || matches(sample.tokens.join("")));
    const samples = matching.map((sample) => {
      const facts = Object.entries(sample.facts).map(([name, value]) => (
        `${name} ${typeof value === "number" ? formatNumber(value) : value}`
      ));
      const text = element("p", "text", ...shadeTokens(sample, column, maxAdvantage));
      return element("div", "sample", element("p", "facts", facts.join(" · ")), text);
    });
    const truth = group.truth == null ? [] : [element("p", "facts", `Ground truth: ${group.truth}`)];
    const heading = element("h3", "", `Group ${group.group}${group.stream ? ` (${group.stream})` : ""}`);
    const head = [heading, element("p", "text prompt", group.prompt), ...truth];
    return samples.length ? [element("div", "card group", ...head, ...samples)] : [];
  });
  byId("groups").replaceChildren(...(cards.length ? cards : [element("p", "aside", "No samples.")]));
  const legend = { log_probs: "Darker was less likely. ", advantages: "Green is reinforced, red is discouraged. " };
  byId("legend").textContent = `${legend[column] ?? ""}Grey tokens are masked: tool outputs and user turns.`;
}

function chooseStep() {
  const groups = runs[byId("run").value].samples[byId("step").value] ?? [];
  setOptions(byId("group"), [["", "all"], ...groups.map(({ group }) => [group, group])]);
  showSamples();
}

function chooseRun() {
  const steps = Object.keys(runs[byId("run").value].samples).reverse();
  setOptions(byId("step"), steps.map((step) => [step, step]), byId("step").value);
  chooseStep();
}

function showRecoveries() {
  const rows = runs.flatMap((run) => run.recoveries.map((each) => [run.name, each.step, each.cause, each.remedy]));
  const headers = ["run", "step", "cause", "what was done"];
  byId("recovery-list").append(rows.length ? table(headers, rows) : element("p", "aside", "None was needed."));
}

function showSettings() {
  const begun = runs.filter((run) => Object.keys(run.config).length);
  const rows = [...new Set(begun.flatMap((run) => Object.keys(run.config)))]
    .filter((key) => key.includes(byId("key").value))
    .map((key) => [key, ...begun.map((run) => run.config[key] ?? "–")])
    .filter(([, ...values]) => !byId("differing").checked || new Set(values).size > 1);
  byId("settings").replaceChildren(table(["key", ...begun.map((run) => run.name)], rows));
}

setOptions(byId("run"), runs.map((run, index) => [index, run.name]));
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
