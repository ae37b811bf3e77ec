// Where the last prompt's time went, and what ran each stage.
import { element, setText } from "./elements.js";
import { timeBar } from "./time_bar.js";

const STAGES = { loading: "Loading", encoding: "Encoding", sampling: "Sampling", decoding: "Decoding", other: "Other" };

export function lastRunSection() {
  const [title, time] = [element("h4"), timeBar(STAGES)];
  const section = element("section", { className: "trt-last-run", hidden: true }, element("h3", {}, "Last run"), title, time.view);
  function update(last) {
    section.hidden = !last;
    if (!last) return;
    const total = Object.values(last.seconds).reduce((sum, each) => sum + each);
    setText(title, `${total.toFixed(2)} s from its start to the result`);
    time.update(last.seconds, (stage) => (last.ran_on[stage] ? ` (${last.ran_on[stage].join(" and ")})` : ""));
  }
  return { update, section };
}
