// The panel's building blocks. Whatever comes from the server is shown as text.
import { notify } from "./server.js";

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
  target.hidden = !text;
}

export function button(label, action, labelMeanwhile = label) {
  const made = element("button", { type: "button" }, label);
  made.onclick = async () => {
    Object.assign(made, { disabled: true, textContent: labelMeanwhile });
    await action().catch((error) => notify("error", error.message));
    made.dispatchEvent(new Event("trt-acted", { bubbles: true }));
    Object.assign(made, { disabled: false, textContent: label });
  };
  return made;
}

// Cards are kept between refreshes, so that an open log, a selection or a click in progress survives.
export function list(makeCard) {
  const items = element("ul");
  let cards = new Map();
  function show(rows) {
    cards = new Map(rows.map((row) => [row.id, cards.get(row.id) ?? makeCard(row)]));
    for (const row of rows) cards.get(row.id).update(row);
    const wanted = [...cards.values()].map(({ card }) => card);
    if (wanted.length !== items.children.length || wanted.some((card, at) => card !== items.children[at])) {
      items.replaceChildren(...wanted);
    }
  }
  return { show, items };
}
