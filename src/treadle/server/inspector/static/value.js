// A value as a tree that folds. A branch is built when it is first opened.
//
// A value is a leaf, or {type, size, entries}: as the server's views give it, or `fromJson`.

import { button, h } from "./dom.js";
import { count, plural } from "./format.js";

const AT_ONCE = 200;
const MARKS = /\p{Bidi_Control}/gu;
const INVISIBLE = /(?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;

const isLeaf = (value) => value === null || typeof value !== "object" || JSON.isRawJSON?.(value);

export function fromJson(value, type = Array.isArray(value) ? "list" : "dict") {
  if (isLeaf(value)) return value;
  const entries = Object.entries(value).map(([key, part]) => [key, fromJson(part)]);
  return { type, size: entries.length, entries };
}

/** Text with its direction marks spelled out or, if `isExact`, all that can't be seen. */
export const spelled = (text, isExact) =>
  text.replace(isExact ? INVISIBLE : MARKS, (mark) => `\\u{${mark.codePointAt(0).toString(16)}}`);

function leaf(value, isExact) {
  if (typeof value !== "string") return h("span.literal", null, JSON.stringify(value));
  const text = spelled(value, isExact);
  return h("span.text", null, !text || (isExact && text !== text.trim()) ? `"${text}"` : text);
}

/**
 * `open` is how many levels begin unfolded. A Map as `memory` keeps what the reader has folded from
 * one drawing to the next. With `isExact`, all is unfolded and nothing is left out.
 */
export function tree(value, options = {}) {
  const { name, open = 1, isExact, memory = new Map(), path = JSON.stringify([name]) } = options;
  const label = name !== undefined && h("span.key", null, `${spelled(name, isExact)}: `);
  if (isLeaf(value)) return h("div.tree.leaf", null, label, leaf(value, isExact));
  const { type, size, entries } = value;
  const empty = { list: "[]", dict: "{}" }[type];
  const title = empty
    ? h(
        size ? "span.note" : "span.literal",
        null,
        size ? plural(size, type === "list" ? "item" : "field") : empty,
      )
    : h("span.type", null, type);
  if (!size) return h("div.tree.leaf", null, label, title);
  if (!memory.has(path)) memory.set(path, { isOpen: open > 0, most: AT_ONCE });
  const state = memory.get(path);
  const node = isExact
    ? h("div.tree", null, label, title)
    : h("details.tree", { open: state.isOpen }, h("summary", null, label, title));
  const rest = h("div.tree.note");
  let drawn = 0;
  function grow() {
    state.isOpen = node.open;
    const end = isExact ? entries.length : Math.min(state.most, entries.length);
    if (!(isExact || node.open) || (drawn && drawn >= end)) return;
    for (const [key, part] of entries.slice(drawn, end)) {
      const inner = path + JSON.stringify([key]);
      node.append(tree(part, { name: key, open: open - 1, isExact, memory, path: inner }));
    }
    drawn = end;
    const more = () => ((state.most *= 4), grow());
    rest.replaceChildren(`… and ${count(size - drawn)} more `);
    if (drawn < entries.length) rest.append(button("Show more", more, { class: "small" }));
    if (drawn < size) node.append(rest);
    else rest.remove();
  }
  node.addEventListener("toggle", grow);
  grow();
  return node;
}

/** What a step or a fork changed in the state: each part's old value beside its new one. */
export function changes({ rows, total }, memory) {
  const side = (values, instead, path) =>
    h(
      "td",
      null,
      values.length ? tree(values[0], { open: 2, memory, path }) : h("span.note", null, instead),
    );
  const row = ({ verb, path, old, new: now }, place) =>
    h(
      "tr",
      { "data-verb": verb },
      h(
        "th",
        { scope: "row" },
        h("code", null, spelled(path)),
        verb !== "set" && h("div.note", null, verb),
      ),
      side(old, verb === "added" ? "" : "not set", `old ${place}`),
      side(now, verb === "removed" ? "" : "not set", `new ${place}`),
    );
  const heads = ["Part", "Before", "After"].map((name) => h("th", null, name));
  return [
    h(
      "table.changes",
      null,
      h("thead", null, h("tr", null, heads)),
      h("tbody", null, rows.map(row)),
    ),
    total > rows.length && h("p.note", null, `… and ${plural(total - rows.length, "more change")}`),
  ];
}

export const traceback = (text) => text && h("pre.traceback", { tabindex: 0 }, text);
