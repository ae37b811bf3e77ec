// Where the last image's time went, and the times of its model with and without engines.
import { button, element, setText } from "./elements.js";
import { ask, notify } from "./server.js";
import { timeBar } from "./time_bar.js";

const KINDS = { engine: "Engine", call_outs: "Other nodes' code", pytorch: "PyTorch" };

function benchmarkBars() {
  const bars = ["pytorch", "engine"].map((kind) => ({ kind, bar: element("div", { className: `trt-${kind}-time` }) }));
  const text = element("p");
  const view = element("div", { className: "trt-benchmark" }, ...bars.map(({ bar }) => bar), text);
  function update(measured) {
    view.hidden = !measured;
    if (!measured) return;
    for (const { kind, bar } of bars) {
      bar.style.width = `${(100 * measured[`${kind}_ms`]) / Math.max(measured.pytorch_ms, measured.engine_ms)}%`;
      setText(bar, KINDS[kind]);
    }
    setText(text, measured.text);
  }
  return { update, view };
}

export function lastImageSection() {
  const [title, details, time, benchmark] = [element("h4"), element("pre"), timeBar(KINDS), benchmarkBars()];
  const more = element("details", {}, element("summary", {}, "Details"), details);
  const image = element("div", { className: "trt-last-image" }, title, time.view, more, benchmark.view);
  const none = element("p", {}, "None since ComfyUI started.");
  const measure = button("Measure on this card", () => ask("POST", "measure"), "Measuring…");
  const report = element("textarea", { className: "trt-report", readOnly: true, hidden: true, rows: 8 });
  async function copyReport() {
    Object.assign(report, { value: (await ask("POST", "report")).text, hidden: false });
    // Browsers grant the clipboard only to secure pages, and only soon after a click.
    const copied = await navigator.clipboard?.writeText(report.value).then(() => true, () => false);
    if (!copied) report.select();
    notify("info", copied ? "The report is copied." : "The report is selected in the panel. Copy it from there.");
  }
  function update(last) {
    [image.hidden, measure.hidden, none.hidden] = [!last, !last, Boolean(last)];
    if (!last) return;
    setText(title, `${last.model}: ${last.headline}`);
    setText(details, last.details);
    time.update(last.seconds);
    benchmark.update(last.measured);
  }
  update(null);
  const copy = button("Copy report", copyReport, "Checking the set-up…");
  return { update, section: element("section", {}, element("h3", {}, "Last image"), none, image, measure, copy, report) };
}
