// Where the last run's time went, what ran each of its networks, and their times with and without engines.
import { button, element, list, setText } from "./elements.js";
import { ask } from "./server.js";
import { timeBar } from "./time_bar.js";

const STAGES = { loading: "Loading", encoding: "Encoding", sampling: "Sampling", decoding: "Decoding", other: "Other" };
const KINDS = { engine: "Engine", call_outs: "Between its parts", pytorch: "PyTorch" };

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

function networkCard() {
  const [title, obstacle, details, time, benchmark] = [element("h4"), element("p"), element("pre"), timeBar(KINDS), benchmarkBars()];
  const more = element("details", {}, element("summary", {}, "Details"), details);
  function update(network) {
    setText(title, `${network.model}: ${network.headline}`);
    setText(obstacle, network.in_the_way);
    setText(details, network.details);
    time.update(network.seconds);
    benchmark.update(network.measured);
  }
  return { update, card: element("li", { className: "trt-network" }, title, time.view, obstacle, more, benchmark.view) };
}

export function lastRunSection() {
  const [title, messages, time, networks] = [element("h4"), element("p"), timeBar(STAGES), list(networkCard)];
  const measure = button("Measure on this card", () => ask("POST", "measure"), "Measuring…");
  function update(last) {
    setText(title, last?.headline ?? "None since ComfyUI started");
    setText(messages, last?.messages.join(" ") ?? "");
    time.view.hidden = !Object.keys(last?.seconds ?? {}).length;
    if (!time.view.hidden) time.update(last.seconds, (stage) => (last.ran_on[stage] ? ` (${last.ran_on[stage].join(" and ")})` : ""));
    networks.show(last?.networks ?? []);
    measure.hidden = !last?.networks.some((network) => network.can_measure);
  }
  update(null);
  const parts = [element("h3", {}, "Last run"), title, time.view, messages, networks.items, measure];
  return { update, section: element("section", { className: "trt-last-run" }, ...parts) };
}
