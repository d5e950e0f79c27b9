// The page of schedules.

import { get } from "./api.js";
import { h, redraw } from "./dom.js";
import { poll, reportIn } from "./poll.js";
import { link, runLink } from "./route.js";

const HOW = "Add one with: treadle schedules add nightly app.py:Report '30 2 * * *'";

function card({ name, workflow, cron, timezone, next, last_run, missed, overlap, problem }) {
  const style = { dateStyle: "medium", timeStyle: "short", timeZone: timezone };
  const facts = {
    Starts: workflow,
    When: [h("code", null, cron), ` in ${timezone}`],
    Next: new Date(next).toLocaleString([], style),
    "Last run": last_run ? h("a.id", { href: runLink(last_run) }, last_run) : "none yet",
    Rules: `missed: ${missed}, overlap: ${overlap}`,
  };
  const all = h("a", { href: link({ tag: `schedule:${name}` }, {}) }, "Its runs");
  return h(
    "section.card.stack",
    { "aria-label": name },
    h("div.head", null, h("h2", null, name), all),
    problem && h("p.error", null, `It can't start a run. ${problem}`),
    h(
      "dl",
      null,
      Object.entries(facts).map(([term, fact]) => [h("dt", null, term), h("dd", null, fact)]),
    ),
  );
}

export function schedulesPage({ signal }) {
  const [list, problem] = [h("div.cards"), h("p.error", { role: "alert", hidden: true })];
  async function look() {
    const { schedules } = await get("schedules", {}, signal);
    const none = h("p.note", null, `There are no schedules. ${HOW}`);
    redraw(list, schedules, () => (schedules.length ? schedules.map(card) : none));
    return 5000;
  }
  return {
    node: h("div.page", null, h("h1", null, "Schedules"), problem, list),
    refresh: poll(look, reportIn(problem), signal),
  };
}
