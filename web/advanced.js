// Folds the Build node's advanced inputs on the classic canvas, which does not do so by itself.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "trt_builder.advanced",

  nodeCreated(node) {
    if (node.comfyClass !== "BuildTRTEngine" || !node.toggleAdvanced) return;
    for (const widget of node.widgets) widget.advanced = widget.options?.advanced;
    // Else each folded input would leave a gap.
    node.getLayoutWidgets = () => node.widgets.filter((each) => !each.hidden && (node.showAdvanced || !each.advanced));
    function toggle() {
      node.toggleAdvanced();
      node.setSize([node.size[0], node.computeSize()[1]]);
    }
    node.addWidget("button", "Advanced inputs", null, toggle, { serialize: false, canvasOnly: true }).serialize = false;
  },
});
