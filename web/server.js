// The pack's routes, and its notices.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export const JOB_ENDED = "trt_builder.job_ended";

export async function ask(method, ...path) {
  const response = await api.fetchApi(`/trt_builder/${path.map(encodeURIComponent).join("/")}`, { method });
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.error ?? `ComfyUI answered with status ${response.status}.`);
  return body;
}

export function notify(severity, detail) {
  app.extensionManager.toast.add({ severity, summary: "TRT Builder", detail, life: severity === "error" ? 30000 : 8000 });
}

const POLL_MS = 1000;
const watchers = [];

// While `isWanted()`, `show` gets the server's status again and again, or null if that does not answer.
export function watchStatus(isWanted, show) {
  if (watchers.push({ isWanted, show }) === 1) poll();
}

export async function refreshStatus() {
  const waiting = document.hidden ? [] : watchers.filter(({ isWanted }) => isWanted());
  const status = waiting.length ? await ask("GET", "status").catch(() => null) : null;
  await Promise.all(waiting.map(({ show }) => show(status)));
}

function poll() {
  refreshStatus().finally(() => setTimeout(poll, POLL_MS));
}
