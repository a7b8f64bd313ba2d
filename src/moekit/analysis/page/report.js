// Draws the routing report from the gzipped JSON that `Report.html` embeds in the page.

// Colour-blind readers can tell Okabe and Ito's colours apart. Past eight series, the shapes still differ.
const COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555", "#E3D32E"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star"];
const MAX_BARS = 100;

const $ = (id) => document.getElementById(id);
const packed = Uint8Array.from(atob($("data").textContent), (c) => c.charCodeAt(0));
const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
const [report, samples] = await new Response(unpacked).json();
const { layers, domains, comparison } = report;
const experts = [...Array(report.experts).keys()];
let selectedExpert = null;

const seriesColor = (index) => COLORS[index % COLORS.length];
const marker = (index) => ({ color: seriesColor(index), symbol: SYMBOLS[index % SYMBOLS.length], size: 6 });
const percent = (value) => (value === null ? "?" : (100 * value).toFixed(1));
// Plotly reads a label as markup.
const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("%", "&#37;");
const showWhitespace = (token) => token.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function describe({ model, revision, adapter, weights }) {
  const parts = [model, revision && `revision ${revision.slice(0, 10)}`, adapter && `with ${adapter}`];
  return [...parts, `${weights} weights`].filter(Boolean).join(", ");
}

function draw(id, traces, x, y, { dashed, ...layout } = {}) {
  const axis = (title, more) => ({
    title: { text: title }, showline: true, linecolor: "#444", ticks: "outside", zeroline: false,
    gridcolor: "#eee", automargin: true, ...more,
  });
  const line = { type: "line", xref: "paper", x0: 0, x1: 1, y0: dashed, y1: dashed, line: { dash: "dash", width: 1.2 } };
  const shapes = [...(layout.shapes ?? []), ...(dashed === undefined ? [] : [line])];
  Plotly.react(id, traces, {
    height: 340, margin: { l: 50, r: 28, t: 10, b: 40 }, font: { family: "system-ui, sans-serif", size: 13 },
    legend: { orientation: "h", y: 1, yanchor: "bottom" }, modebar: { orientation: "v" },
    ...layout, shapes, xaxis: axis(x, { showgrid: false, ...layout.xaxis }), yaxis: axis(y, layout.yaxis),
  }, { displaylogo: false, responsive: true, modeBarButtons: [["toImage"]], toImageButtonOptions: { format: "svg", filename: id } });
}

const errorBars = (array, color) => ({ array, color, thickness: 0.8, width: 0 });
const curve = (name, y, index, intervals) => ({
  name: escapeLabel(name), x: layers, y, mode: "lines+markers", marker: marker(index),
  line: { width: 1.5, color: seriesColor(index) }, error_y: intervals && errorBars(intervals, seriesColor(index)),
});
const PERCENT = { tickformat: "~%", hoverformat: ".1%" };
const integerTicks = (count) => ({ dtick: Math.ceil(count / 32) });

function heatmap(id, z, rows, y, title, more = {}) {
  const trace = { type: "heatmap", z, x: experts, y: rows, colorscale: "Cividis", zmin: 0, colorbar: { title: { text: title, side: "right" }, thickness: 12, ...more.colorbar } };
  draw(id, [trace], "Expert", y, { yaxis: { autorange: "reversed", showgrid: false }, ...more.layout });
}

function drawShares(layer) {
  const choice = $("choice").value;
  const asBars = experts.length * domains.length <= MAX_BARS;
  const traces = domains.map(({ name, shares }, index) => ({
    name: escapeLabel(name), x: experts, y: shares[choice][layer],
    error_y: errorBars(shares[`${choice}_interval`][layer], asBars ? "#222" : seriesColor(index)),
    ...(asBars
      ? { type: "bar", marker: { color: seriesColor(index), pattern: { shape: index < COLORS.length ? "" : "/" } } }
      : { mode: "markers", marker: { ...marker(index), size: experts.length > 64 ? 4 : 6 } }),
  }));
  const stripes = experts.filter((expert) => expert % 2).map((expert) => (
    { type: "rect", layer: "below", x0: expert - 0.5, x1: expert + 0.5, yref: "paper", y0: 0, y1: 1, fillcolor: "#f3f3f3", line: { width: 0 } }));
  draw("shares", traces, "Expert", `Share of ${choice === "any" ? "all" : choice} choices`, {
    dashed: report.uniform_share, shapes: asBars ? [] : stripes, showlegend: true, scattermode: "group", scattergap: 0.35,
    xaxis: { ...integerTicks(experts.length), range: [-0.6, experts.length - 0.4] }, yaxis: { ...PERCENT, rangemode: "tozero" },
  });
}

function drawText(layer) {
  const { texts, ids, gates, other, starts } = samples[$("domain").value];
  const spans = texts.flatMap((text, at) => {
    const span = element("span", text);
    const [first] = ids[at][layer];
    const otherFirst = other[at]?.[layer] ?? first;
    if (text.trim()) span.dataset.expert = first;
    span.style.setProperty("--color", seriesColor(first));
    span.title = ids[at][layer].map((id, rank) => `expert ${id}: ${gates[at][layer][rank]}`).join("\n");
    if (otherFirst !== first) span.title += `\nthe other model's first choice is expert ${otherFirst}`;
    span.classList.toggle("differs", otherFirst !== first);
    span.classList.toggle("faded", selectedExpert !== null && selectedExpert !== first);
    return at && starts.includes(at) ? [element("hr"), span] : [span];
  });
  $("text").replaceChildren(...spans);
  $("text").classList.toggle("numbered", $("numbered").checked);
  [...$("legend").children].forEach((button, expert) => (button.ariaPressed = expert === selectedExpert));
}

function drawLayer() {
  const layer = +$("layer").value;
  $("layer-name").textContent = layers[layer];
  drawShares(layer);
  drawText(layer);
  const others = report.coactivation[layer].map((row, i) => row.map((share, j) => (i === j ? null : share)));
  heatmap("coactivation", others, experts, "Expert", "Share of the row's tokens", { colorbar: PERCENT, layout: { width: 600, height: 520 } });
  $("typical").replaceChildren(...report.typical_tokens[layer].map((tokens, expert) =>
    element("div", element("b", expert), ...tokens.map((token) => element("code", showWhitespace(token))))));
}

function drawRepeats() {
  const titles = { first: "Same first choice", any: "Any expert in common" };
  const shown = [...new Set([0, (layers.length - 1) >> 1, layers.length - 1])];
  const columns = Object.keys(titles).flatMap((kind) => shown.map((layer) => [kind, layer]));
  const row = (tag, ...cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  for (const [kind, title] of Object.entries(titles)) {
    const traces = domains.map(({ name, repeats }, i) => curve(name, repeats[kind], i, repeats[`${kind}_interval`]));
    draw(`repeats-${kind}`, traces, "Layer", title, { dashed: report.random_repeats[kind], height: 400, yaxis: PERCENT });
  }
  $("repeats").append(
    row("th", "Percent", ...columns.map(([kind, layer]) => `${kind}, layer ${layers[layer]}`), "Intervals over"),
    ...domains.map(({ name, repeats, intervals_over }) => row("td", name,
      ...columns.map(([kind, layer]) => `${percent(repeats[kind][layer])} ± ${percent(repeats[`${kind}_interval`][layer])}`),
      intervals_over)),
    row("td", "Random", ...columns.map(([kind]) => percent(report.random_repeats[kind])), ""),
  );
}

function drawOverall() {
  const dead = report.dead_experts.flatMap((ids, layer) => (ids.length ? [`layer ${layers[layer]}: ${ids.join(", ")}`] : []));
  $("dead").textContent = `Dead experts, with under 1% of a uniform share: ${dead.join("; ") || "none"}.`;
  heatmap("load", report.load.map((row) => row.map((share) => share * experts.length)), layers, "Layer", "Times a uniform share");
  draw("entropy", [curve("Entropy", report.entropy, 0)], "Layer", "Entropy of the load, in bits", { dashed: Math.log2(experts.length) });
  const causes = [curve("Token", report.explained_by_token, 0), curve("Domain", report.explained_by_domain, 1)];
  draw("explained", causes, "Layer", "Entropy explained", { yaxis: { ...PERCENT, rangemode: "tozero" } });
  const devices = Object.entries(report.device_imbalance).map(([count, y], i) => curve(`${count} devices`, y, i));
  draw("devices", devices, "Layer", "Busiest over mean", { dashed: 1, showlegend: true });
}

function drawComparison() {
  $("comparison").hidden = false;
  $("other").textContent = `Against ${describe(comparison.with)}. In the text above, a box marks a token whose first choice differs.`;
  for (const [kind, title] of [["first", "Same first choice"], ["any", "Chosen experts in common"]]) {
    const traces = comparison.domains.map(({ name, agreement }, i) => curve(name, agreement[kind], i, agreement[`${kind}_interval`]));
    draw(`agreement-${kind}`, traces, "Layer", title, { yaxis: PERCENT });
  }
  $("differing").append(...comparison.tokens_that_differ.map(({ token, rate }) => element("code", `${showWhitespace(token)} ${percent(rate)}%`)));
}

$("title").textContent = `Routing in ${report.model?.split("/").filter(Boolean).pop() ?? "a model"}`;
$("summary").textContent = `${describe(report)}. ${report.chosen} of ${report.experts} experts. ` +
  `${report.tokens.toLocaleString("en")} tokens, in windows of up to ${report.window} that are each a separate sequence.`;
Object.assign($("layer"), { max: layers.length - 1, value: (layers.length - 1) >> 1, oninput: drawLayer });
$("choice").options[2].disabled = report.chosen < 2;
$("choice").onchange = drawLayer;
$("domain").append(...domains.map(({ name }, index) => new Option(name, index)));
$("numbered").checked = experts.length > COLORS.length;
$("domain").onchange = $("numbered").onchange = () => drawText(+$("layer").value);
$("legend").append(...experts.map((expert) => {
  const button = element("button", expert);
  button.style.setProperty("--color", seriesColor(expert));
  button.onclick = () => {
    selectedExpert = selectedExpert === expert ? null : expert;
    drawText(+$("layer").value);
  };
  return button;
}));
drawLayer();
drawRepeats();
drawOverall();
if (comparison) drawComparison();
document.body.dataset.ready = true;
