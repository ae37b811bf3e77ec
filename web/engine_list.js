// Keeps the loader's list of engines current.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { JOB_ENDED, ask } from "./server.js";

// Every loader's widget holds this one array.
const names = ["auto"];
let ranges = new Map();

export async function fetchEngines() {
  const { engines } = await ask("GET", "engines");
  names.splice(1, Infinity, ...engines.filter((engine) => engine.in_loader).map((engine) => engine.id).sort());
  ranges = new Map(engines.map((engine) => [engine.id, engine.ranges]));
  return engines;
}

app.registerExtension({
  name: "trt_builder.engine_list",

  beforeRegisterNodeDef(type, definition) {
    if (definition.name === "TensorRTUNetLoader") names.splice(0, Infinity, ...definition.input.optional.engine[0]);
  },

  nodeCreated(node) {
    if (node.comfyClass !== "TensorRTUNetLoader") return;
    const { options } = node.widgets.find((widget) => widget.name === "engine");
    // ComfyUI's own refresh assigns a new list.
    Object.defineProperty(options, "values", { get: () => names, set() {}, enumerable: true, configurable: true });
    // A name has only the usual size, and would be cut off before anything that came after it.
    options.getOptionLabel = (name) => (ranges.get(name) ? `${ranges.get(name)}: ${name}` : name);
    // The Build node gives the name as text.
    const socket = node.inputs.find((input) => input.name === "engine");
    if (socket) socket.type = "COMBO,STRING";
  },

  setup() {
    const refresh = () => fetchEngines().catch(() => {});
    for (const event of [JOB_ENDED, "reconnected"]) api.addEventListener(event, refresh);
    window.addEventListener("focus", refresh);
    refresh();
  },
});
