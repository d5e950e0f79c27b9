// The list of runs: filtered, paged and live.

import { get, runPath } from "./api.js";
import { badge, button, fill, h, reconcile, redraw } from "./dom.js";
import { moment } from "./format.js";
import { poll, reportIn } from "./poll.js";
import { go, link, route, runLink } from "./route.js";

const STATUSES = ["running", "waiting", "completed", "failed", "cancelled"];
const PAGE = 25;

function filter(name, label) {
  const onchange = () => go(link({ [name]: select.value || null, cursor: null }));
  const select = h("select", { "aria-label": label, onchange });
  return select;
}

function offer(select, all, choices, chosen) {
  const option = (value) => h("option", { value }, value || all);
  redraw(select, ["", ...choices], (values) => values.map(option));
  if (select.value !== (chosen ?? "")) select.value = chosen ?? "";
}

/** What a waiting run asks, which tells it from the others. */
function asking(run) {
  const node = h("span.note.asking");
  const show = ({ questions }) => (node.textContent = questions[0]?.text.slice(0, 200) ?? "");
  get(runPath(run.run_id)).then(show, () => {}); // the list's next look reports a lost server
  return node;
}

function item(run) {
  const onclick = (event) => (event.currentTarget.href = runLink(run.run_id));
  return h(
    "li",
    null,
    h(
      "a",
      { href: runLink(run.run_id), "data-run": run.run_id, onclick },
      h("span.id", { title: run.run_id }, run.run_id),
      badge(run.status),
      h("span.note", null, run.workflow),
      h("span.note", null, moment(run.created)),
      run.status === "waiting" && asking(run),
    ),
  );
}

/** Fill `nav`, and give the function that refreshes it. */
export function runList(nav) {
  const [statuses, workflows] = [filter("status", "Status"), filter("workflow", "Workflow")];
  const [list, none] = [h("ul"), h("p.empty", { hidden: true })];
  const scope = h("div.pager", { hidden: true });
  const problem = h("p.error", { role: "alert", hidden: true });
  const cursors = new Map(); // each page's cursor leads back to that of the page before
  let names, next;
  const newer = button("Newer", () => go(link({ cursor: cursors.get(route().cursor) })));
  const older = button("Older", () => {
    cursors.set(String(next), route().cursor);
    go(link({ cursor: next }));
  });
  const pager = h("div.pager", { hidden: true }, newer, older);
  fill(nav, h("div.filters", null, statuses, workflows), scope, problem, none, list, pager);

  async function look() {
    names ??= (await get("workflows")).workflows.map((served) => served.name);
    const { status, workflow, parent, cursor, run } = route();
    offer(statuses, "Any status", STATUSES, status);
    offer(workflows, "Any workflow", names, workflow);
    workflows.hidden = Boolean(parent) || (names.length < 2 && !workflow);
    scope.hidden = !parent;
    redraw(scope, parent, () => [
      h("span.note", null, `Children of ${parent}`),
      button("All runs", () => go(link({ parent: null, cursor: null }))),
    ]);
    const page = await get("runs", { status, workflow, parent, cursor, limit: PAGE });
    reconcile(list, page.runs, item, (each) => `${each.updated} ${each.run_id}`);
    for (const anchor of list.querySelectorAll("a")) {
      anchor.ariaCurrent = anchor.dataset.run === run ? "page" : null;
    }
    none.hidden = page.runs.length > 0;
    none.textContent = status || workflow || parent || cursor ? "No runs match." : "No runs yet.";
    next = page.next;
    [newer.disabled, older.disabled] = [!cursor, next == null];
    pager.hidden = newer.disabled && older.disabled;
    return 2000;
  }

  return poll(look, reportIn(problem), new AbortController().signal);
}
