// A value as a tree that folds. A branch is built when it is first opened.

import { h } from "./dom.js";
import { plural } from "./format.js";

const isLeaf = (value) => value === null || typeof value !== "object" || JSON.isRawJSON?.(value);

/** Text with its direction marks spelled out, so that what is approved reads as it will be used. */
const plainly = (text) =>
  text.replace(/\p{Bidi_Control}/gu, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);

const leaf = (value) =>
  typeof value === "string"
    ? h("span.text", null, plainly(value) || '""')
    : h("span.literal", null, JSON.stringify(value));

/** `open` is how many levels begin unfolded. */
export function tree(value, { name, open = 1 } = {}) {
  const label = name !== undefined && h("span.key", null, `${plainly(name)}: `);
  if (isLeaf(value)) return h("div.tree.leaf", null, label, leaf(value));
  const isList = Array.isArray(value);
  const type = typeof value.$type === "string" && h("span.type", null, value.$type);
  const parts = Object.entries(value).filter(([key]) => !(type && key === "$type"));
  if (!parts.length) {
    return h("div.tree.leaf", null, label, type || h("span.literal", null, isList ? "[]" : "{}"));
  }
  const size = h("span.note", null, plural(parts.length, isList ? "item" : "field"));
  const node = h("details.tree", { open: open > 0 }, h("summary", null, label, type || size));
  const grow = () => {
    if (!node.open || node.children.length > 1) return;
    node.append(...parts.map(([key, part]) => tree(part, { name: key, open: open - 1 })));
  };
  node.addEventListener("toggle", grow);
  grow();
  return node;
}
