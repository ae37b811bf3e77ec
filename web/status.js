// Shows on each TRT Builder node what the server says of it now. Nothing is remembered here.
import { app } from "../../scripts/app.js";
import "./advanced.js"; // Its button comes above the text.
import { watchStatus } from "./server.js";

const NODES = {
  BuildTRTEngine: "Run the workflow to build an engine.",
  TensorRTUNetLoader: "Nothing has run yet.",
  TensorRTVAELoader: "Nothing has run yet.",
  TensorRTLoader: "Nothing has run yet.",
};
// By a node's mode.
const OFF = { 2: "muted", 4: "bypassed" };
const [LEAST_HEIGHT, MARGINS] = [90, 30];
const boxes = new WeakMap();

// A node inside subgraphs has an id such as "7:3", and is off if one of those is.
function* ourNodes(graph = app.rootGraph ?? app.graph, prefix = "", outer = "") {
  for (const node of graph?.nodes ?? []) {
    const off = OFF[node.mode];
    if (boxes.has(node)) yield [`${prefix}${node.id}`, node, off ? `Off: this node is ${off}.` : outer];
    if (node.subgraph) yield* ourNodes(node.subgraph, `${prefix}${node.id}:`, off ? `Off: its subgraph is ${off}.` : outer);
  }
}

function show(box, text) {
  if (box.dataset.text === text) return;
  const [first, ...rest] = text.split("\n");
  box.dataset.text = text;
  box.firstChild.textContent = first;
  box.lastChild.textContent = rest.join(" ");
  box.firstChild.style.fontWeight = first.endsWith(".") ? "normal" : "bold";
}

const heightOf = (box) => Math.max(LEAST_HEIGHT, box.firstChild.offsetHeight + box.lastChild.offsetHeight + MARGINS);

// An error ends with its advice, so the node grows until all of it shows.
function makeRoom(node) {
  const [, height] = node.computeSize();
  if (height <= node.size[1]) return;
  node.setSize([node.size[0], height]);
  node.setDirtyCanvas(true, true);
}

app.registerExtension({
  name: "trt_builder.status",

  nodeCreated(node) {
    if (!Object.hasOwn(NODES, node.comfyClass)) return;
    const box = document.createElement("div");
    box.className = "trt-builder-status";
    box.style.cssText =
      "overflow:auto;overflow-wrap:anywhere;user-select:text;font:12px/1.4 sans-serif;padding:4px 6px;" +
      "box-sizing:border-box;border-radius:4px;color:var(--input-text);background:var(--comfy-input-bg)";
    box.append(document.createElement("div"), document.createElement("div"));
    show(box, NODES[node.comfyClass]);
    const widget = node.addDOMWidget("status", "trt_builder_status", box, { serialize: false, getMinHeight: () => heightOf(box) });
    widget.serialize = false;
    boxes.set(node, box);
    node.setSize([Math.max(node.size[0], 320), node.computeSize()[1]]);
  },

  setup() {
    watchStatus(
      () => !ourNodes().next().done,
      (status) => {
        const texts = status?.workflows[(app.rootGraph ?? app.graph).id ?? ""] ?? {};
        for (const [id, node, off] of ourNodes()) {
          show(boxes.get(node), off || (status ? (texts[id] ?? NODES[node.comfyClass]) : "ComfyUI does not answer."));
          makeRoom(node);
        }
      },
    );
  },
});
