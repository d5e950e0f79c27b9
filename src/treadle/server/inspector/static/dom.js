// Building the page. A string given as a child becomes a text node, so data never becomes markup.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value === true) node.setAttribute(name, "");
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  return fill(node, children);
}

/** An element, from its tag and classes, as in "p.note". */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = build(document.createElement(tag), attributes, children);
  node.classList.add(...classes);
  return node;
}

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace a node's children. False, null and "" stand for no child. */
export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const shown = new WeakMap();

/** Redraw a node only if its data has changed, so that a poll takes no focus or selection away. */
export function redraw(node, data, draw) {
  const text = JSON.stringify(data);
  if (shown.get(node) !== text) fill(node, draw(data));
  shown.set(node, text);
}

const keys = new WeakMap();

/** Give a list one child for each item. The child of an unchanged item is left as it is. */
export function reconcile(list, items, draw, keyOf = JSON.stringify) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  for (const child of [...list.children]) if (!wanted.has(keys.get(child))) child.remove();
  const kept = new Map([...list.children].map((child) => [keys.get(child), child]));
  [...wanted].forEach(([key, item], place) => {
    const child = kept.get(key) ?? draw(item);
    keys.set(child, key);
    if (list.children[place] !== child) list.insertBefore(child, list.children[place] ?? null);
  });
}

export const button = (label, onclick, attributes) =>
  h("button", { type: "button", onclick, ...attributes }, label);

export const badge = (status) => h("span.badge", { "data-status": status }, status);

/** Show a modal dialog, which leaves the page when it is closed. */
export function dialog(title, ...children) {
  const node = h("dialog", { "aria-label": title }, h("h2", null, title), children);
  node.addEventListener("close", () => node.remove());
  document.body.append(node);
  node.showModal();
  return node;
}
