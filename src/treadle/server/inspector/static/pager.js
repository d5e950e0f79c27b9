// Paging through a run's rows. With no `start` in the address, the page follows the newest.

import { button, h } from "./dom.js";
import { count } from "./format.js";
import { adjust } from "./route.js";

export const PAGE = 100;

export function pager() {
  let page;
  const to = (start) => adjust({ start: start + PAGE >= page.total ? null : Math.max(0, start) });
  const back = [button("First", () => to(0)), button("Earlier", () => to(page.start - PAGE))];
  const on = [button("Later", () => to(page.start + PAGE)), button("Latest", () => to(page.total))];
  const place = h("span.note");
  const node = h("div.pager", { hidden: true }, back, place, on);
  return {
    node,
    show(shown) {
      page = shown;
      const end = page.start + page.rows.length;
      node.hidden = page.rows.length === page.total;
      place.textContent = `${count(page.start + 1)}–${count(end)} of ${count(page.total)}`;
      for (const each of back) each.disabled = page.start === 0;
      for (const each of on) each.disabled = end === page.total;
    },
  };
}
