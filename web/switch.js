// "Speed up every workflow", in the panel and in ComfyUI's settings. The server alone knows how it stands.
import { app } from "../../scripts/app.js";
import { button, element, setText } from "./elements.js";
import { ask, notify, refreshStatus, watchStatus } from "./server.js";

const NAME = "Speed up every workflow";
const WHAT = "Models, VAEs and encoders then run on engines with no TensorRT node in the workflow, also from the API.";
const turn = (on) => ask("POST", "switch", on ? "on" : "off");

function checkbox(label) {
  const [box, fixed] = [element("input", { type: "checkbox", ariaLabel: NAME, disabled: true }), element("p", { hidden: true })];
  const view = element("div", { className: "trt-switch" }, element("label", {}, box, label), fixed);
  let changes = 0;
  box.onchange = async () => {
    changes++;
    await turn(box.checked).catch((error) => notify("error", error.message));
    changes--;
    refreshStatus();
  };
  function update(state) {
    if (!changes) Object.assign(box, { checked: Boolean(state?.on), disabled: !state || Boolean(state.fixed) });
    setText(fixed, state?.fixed ?? "");
  }
  watchStatus(() => view.isConnected, (status) => update(status?.switch));
  return view;
}

export function switchSection() {
  const question = element("p", {}, `${WHAT} Each is built once, in the background.`);
  const answers = [button("Turn it on", () => turn(true)), button("Not now", () => turn(false))];
  const offer = element("div", { className: "trt-offer", hidden: true }, question, ...answers);
  const update = (state) => (offer.hidden = state.chosen);
  return { update, section: element("section", {}, checkbox(` ${NAME}`), offer) };
}

const inSettings = checkbox("");

app.registerExtension({
  name: "trt_builder.switch",
  settings: [
    {
      id: "TRTBuilder.SpeedUpEveryWorkflow",
      category: ["TRT Builder", "Engines", NAME],
      name: NAME,
      tooltip: WHAT,
      type: () => (setTimeout(refreshStatus), inSettings),
      defaultValue: null,
    },
  ],
});
