// A bar of seconds by kind, with its key.
import { element, setText } from "./elements.js";

export function timeBar(labels) {
  const rows = Object.entries(labels).map(([kind, label]) => {
    const className = `trt-${kind}-time`;
    return { kind, label, piece: element("div", { className }), key: element("span", { className: `trt-key ${className}` }) };
  });
  function update(seconds, remark = () => "") {
    for (const { kind, label, piece, key } of rows) {
      piece.style.flexGrow = seconds[kind] * 1000;
      setText(key, seconds[kind] >= 0.005 ? `${label} ${seconds[kind].toFixed(2)} s${remark(kind)}` : "");
    }
  }
  const bar = element("div", { className: "trt-bar" }, ...rows.map((row) => row.piece));
  return { update, view: element("div", {}, bar, element("p", {}, ...rows.map((row) => row.key))) };
}
