// A reply in Markdown. The server parses it, and the page builds it from elements and text alone.

import { post } from "../api.js";
import { fill, h } from "../dom.js";

const PAUSE_MS = 120;

const built = (part) =>
  typeof part === "string" ? part : h(part[0], part[1], part.slice(2).map(built));

/** `set` may be called for each token. The text is shown as it is until its tree has come. */
export function markdown() {
  const node = h("div.markdown");
  let [wanted, drawn, isBusy] = ["", "", false];
  const plainly = () => fill(node, h("p.said", null, wanted));

  async function draw() {
    isBusy = true;
    while (drawn !== wanted) {
      const text = wanted;
      const parts = await post("inspector/markdown", { text }).catch(() => null);
      drawn = text;
      if (parts) fill(node, parts.map(built));
      else plainly();
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    isBusy = false;
  }

  return {
    node,
    get text() {
      return wanted;
    },
    set(text) {
      wanted = text;
      if (!drawn) plainly();
      if (!isBusy) draw();
    },
  };
}
