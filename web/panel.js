// The sidebar's panel: the last run, the engines with their jobs, and the set-up.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { button, element, list, setText } from "./elements.js";
import { fetchEngines } from "./engine_list.js";
import { lastRunSection } from "./last_run.js";
import { JOB_ENDED, ask, notify, refreshStatus, watchStatus } from "./server.js";
import { switchSection } from "./switch.js";

const SEVERITY = { done: "success", failed: "error", cancelled: "info" };
const isPending = (job) => ["queued", "running"].includes(job.state);

function jobCard({ id }) {
  const [title, state, log] = [element("h4"), element("p"), element("pre")];
  const bar = element("progress", { max: 1 });
  const cancel = button("Cancel", () => ask("POST", "jobs", id, "cancel"));
  const retry = button("Retry", () => ask("POST", "jobs", id, "retry"));
  const details = element("details", { ontoggle: showLog }, element("summary", {}, "Log"), log);
  async function showLog() {
    if (details.open) setText(log, (await ask("GET", "jobs", id, "log").catch((e) => ({ log: e.message }))).log);
  }
  function update(job) {
    const waiting = job.task === "tune" ? "Waiting until ComfyUI is idle" : "Waiting for its turn";
    const running = `${job.stage} (${Math.round(job.progress * 100)}%)`;
    setText(title, job.title ?? `${job.task === "tune" ? "Tune" : "Build"} ${job.engine}`);
    setText(state, { queued: waiting, running, cancelled: "Cancelled" }[job.state] ?? job.text);
    state.className = job.state === "failed" ? "trt-problem" : "";
    bar.value = job.progress;
    bar.hidden = job.state !== "running";
    cancel.hidden = !isPending(job);
    retry.hidden = !["failed", "cancelled"].includes(job.state);
    showLog();
  }
  return { update, card: element("li", { className: "trt-job" }, title, state, bar, details, cancel, retry) };
}

function engineCard({ id }) {
  const [what, facts, note, fit, jobs] = [element("p"), element("p"), element("p"), element("p"), list(jobCard)];
  const rebuild = button("Rebuild", () => ask("POST", "engines", id, "rebuild"));
  const tune = button("Tune now", () => ask("POST", "engines", id, "tune"));
  const remove = button("Delete", async () => {
    const question = { title: "Delete this engine?", message: id, type: "delete" };
    if (await app.extensionManager.dialog.confirm(question)) await ask("POST", "engines", id, "delete");
  });
  function update(engine) {
    if (engine.architecture) {
      setText(what, `${engine.architecture}: ${engine.ranges}`);
      setText(facts, `${(engine.bytes / 1e6).toFixed(1)} MB, ${engine.speed}`);
    }
    setText(note, engine.note ?? "");
    setText(fit, engine.problem ? `Cannot be used here. ${engine.problem}` : "Suits this machine.");
    fit.className = engine.problem ? "trt-problem" : "trt-fine";
    jobs.show(engine.jobs.map((job) => ({ ...job, title: job.task === "tune" ? "Tuning" : "Rebuilding" })));
    rebuild.hidden = !engine.can_rebuild || engine.jobs.some((job) => job.task === "build");
    tune.hidden = rebuild.hidden || !engine.can_tune || Boolean(engine.problem);
  }
  const card = element("li", { className: "trt-engine" }, element("h4", {}, id), what, facts, note, fit, jobs.items);
  card.append(tune, rebuild, remove);
  return { update, card };
}

function setUpSection() {
  const [verdict, findings] = [element("h4", { hidden: true }), element("ul")];
  async function check() {
    const answer = await ask("POST", "check");
    setText(verdict, answer.verdict);
    verdict.className = `trt-verdict ${answer.findings.every(({ ok }) => ok) ? "trt-fine" : "trt-problem"}`;
    findings.replaceChildren();
    for (const { subject, ok, text } of answer.findings.sort((a, b) => a.ok - b.ok)) {
      const title = element("h4", { className: ok ? "trt-fine" : "trt-problem" }, `${subject}: ${ok ? "ok" : "failed"}`);
      findings.append(element("li", { className: "trt-finding" }, title, element("p", {}, text)));
    }
  }
  const start = button("Check the set-up", check, "Checking, with a small build…");
  const report = element("textarea", { className: "trt-report", readOnly: true, hidden: true, rows: 8 });
  async function copyReport() {
    Object.assign(report, { value: (await ask("POST", "report")).text, hidden: false });
    // Browsers grant the clipboard only to secure pages, and only soon after a click.
    const copied = await navigator.clipboard?.writeText(report.value).then(() => true, () => false);
    if (!copied) report.select();
    notify("info", copied ? "The report is copied." : "The report is selected in the panel. Copy it from there.");
  }
  const copy = button("Copy report", copyReport, "Checking the set-up…");
  return element("section", {}, element("h3", {}, "Set-up"), verdict, findings, start, copy, report);
}

const [coming, engines, ended] = [list(jobCard), list(engineCard), list(jobCard)];
const noEngines = element("p", {}, "None yet. Run a workflow, with the switch above on or with a TensorRT loader in it.");
const clear = button("Clear", () => ask("POST", "jobs", "clear"));
const history = element("section", { hidden: true }, element("h3", {}, "Finished jobs"), ended.items, clear);
const trouble = element("p", { className: "trt-problem", hidden: true });
const stored = element("section", {}, element("h3", {}, "Engines"), noEngines, coming.items, engines.items);
const [theSwitch, lastRun] = [switchSection(), lastRunSection()];
const sections = [theSwitch.section, lastRun.section, stored, setUpSection(), history];
const panel = element("div", { className: "trt-panel" }, trouble, ...sections);

async function show(status) {
  const rows = status && (await fetchEngines().catch(() => null));
  setText(trouble, rows ? "" : "ComfyUI does not answer, so this may be out of date.");
  if (!rows) return;
  const pending = status.jobs.filter(isPending);
  theSwitch.update(status.switch);
  lastRun.update(status.last_run);
  coming.show(pending.filter((job) => !rows.some(({ id }) => id === job.engine)));
  engines.show(rows.map((row) => ({ ...row, jobs: pending.filter((job) => job.engine === row.id) })));
  ended.show(status.jobs.filter((job) => !isPending(job)));
  noEngines.hidden = rows.length + pending.length > 0;
  history.hidden = pending.length === status.jobs.length;
}

app.registerExtension({
  name: "trt_builder.panel",

  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("panel.css", import.meta.url) }));
    api.addEventListener(JOB_ENDED, ({ detail }) => notify(SEVERITY[detail.state], detail.text));
    panel.addEventListener("trt-acted", refreshStatus);
    watchStatus(() => panel.isConnected, show);
    app.extensionManager.registerSidebarTab({
      id: "trt-builder",
      icon: "pi pi-bolt",
      title: "TensorRT",
      tooltip: "TRT Builder's jobs and engines",
      type: "custom",
      render(container) {
        container.replaceChildren(panel);
        refreshStatus();
      },
    });
  },
});
