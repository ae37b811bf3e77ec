// Shows on each TRT Builder node what it last did.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NODES = {
  BuildTRTEngine: "Nothing has been built yet.",
  TensorRTUNetLoader: "Nothing has run yet.",
  TensorRTVAELoader: "Nothing has run yet.",
};
const boxes = new WeakMap();

// A node inside subgraphs has an id such as "7:3".
function findNode(id) {
  let graph = app.rootGraph ?? app.graph;
  let node = null;
  for (const part of String(id).split(":")) {
    node = graph?.getNodeById(part);
    graph = node?.subgraph;
  }
  return node;
}

app.registerExtension({
  name: "trt_builder.status",

  nodeCreated(node) {
    if (!Object.hasOwn(NODES, node.comfyClass)) return;
    const box = document.createElement("div");
    box.className = "trt-builder-status";
    box.style.cssText =
      "overflow:auto;white-space:pre-wrap;overflow-wrap:anywhere;user-select:text;font:11px sans-serif;" +
      "padding:4px 6px;box-sizing:border-box;border-radius:4px;color:var(--input-text);background:var(--comfy-input-bg)";
    box.textContent = NODES[node.comfyClass];
    const widget = node.addDOMWidget("status", "trt_builder_status", box, { serialize: false, getMinHeight: () => 110 });
    widget.serialize = false;
    boxes.set(node, box);
  },

  setup() {
    api.addEventListener("trt_builder.status", ({ detail }) => {
      const box = boxes.get(findNode(detail.node));
      if (box) box.textContent = detail.text;
    });
  },
});
