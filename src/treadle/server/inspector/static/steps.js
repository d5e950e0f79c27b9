// The steps tab: each call of a step, with a bar for when it ran.

import { get, viewPath } from "./api.js";
import { badge, h, reconcile, redraw } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { PAGE, pager } from "./pager.js";
import { adjust, route, runLink } from "./route.js";

function row({ number, step, status, seconds, retries, took }, runId) {
  const cells = [
    h("span.note", null, number),
    h("a", { href: runLink(runId, { tab: "state", step: number }) }, step),
    h("div.took.note", { title: took }, took),
    [badge(status), retries > 0 && h("span.note", null, ` ${plural(retries + 1, "attempt")}`)],
    seconds !== null && duration(seconds),
    h("div.bar", { "data-status": status }),
  ];
  return h(
    "tr",
    null,
    cells.map((cell) => h("td", null, cell)),
  );
}

export function stepsTab(id, signal) {
  const [body, paging] = [h("tbody"), pager()];
  const heads = ["#", "Step", "Took", "Status", "Time", "When"].map((name) => h("th", null, name));
  const table = h("table.steps", null, h("thead", null, h("tr", null, heads)), body);
  const onchange = () => adjust({ only: filter.value || null, start: null });
  const filter = h("select", { "aria-label": "Steps with the status", onchange });
  const options = h("div.options", null, filter, paging.node);
  return {
    node: h("div.tab", null, options, h("div.scroller", null, table)),
    async look(run) {
      const { start, only } = route();
      const page = await get(viewPath(id, "steps"), { start, only, limit: PAGE }, signal);
      const counts = { ...(only && { [only]: 0 }), ...page.statuses };
      redraw(filter, Object.keys(counts).sort(), (statuses) =>
        ["", ...statuses].map((value) => h("option", { value }, "All steps")),
      );
      for (const option of [...filter.options].slice(1)) {
        option.text = `${count(counts[option.value])} ${option.value}`;
      }
      if (filter.value !== (only ?? "")) filter.value = only ?? "";
      reconcile(body, page.rows, (step) => row(step, id));
      paging.show(page);
      const first = page.rows[0]?.due;
      const now = ["running", "waiting"].includes(run.status) ? page.now : run.updated;
      const ends = page.rows.map(({ due, seconds }) => (seconds === null ? now : due + seconds));
      const last = Math.max(...ends);
      const share = (seconds) => `${(97 * seconds) / (last - first || 1)}%`;
      body.querySelectorAll(".bar").forEach((bar, index) => {
        const { due, seconds } = page.rows[index];
        Object.assign(bar.style, {
          marginLeft: share(due - first),
          width: share(seconds ?? last - due),
        });
      });
    },
  };
}
