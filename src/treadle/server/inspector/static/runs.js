// The list of runs: searched, paged and live.

import { get, runPath } from "./api.js";
import { badge, button, fill, h, reconcile, redraw } from "./dom.js";
import { moment, statusOf } from "./format.js";
import { poll, reportIn } from "./poll.js";
import { adjust, filters, go, link, route, runLink } from "./route.js";

const STATUSES = ["running", "waiting", "completed", "failed", "cancelled", "stuck"];
const PAGE = 25;

const narrow = (name, value) => adjust({ [name]: value || null, cursor: null });

function menu(name, label, all, choices) {
  const options = ["", ...choices].map((value) => h("option", { value }, value || all));
  const onchange = (event) => narrow(name, event.target.value);
  return h("select", { name, "aria-label": label, onchange }, options);
}

function box(name, attributes) {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => narrow(name, target.value.trim()), 250);
  };
  return h("input", { name, type: "search", autocomplete: "off", oninput, ...attributes });
}

/** Midnight here, at the start of a day or of a later one. */
function midnight(day, later = 0) {
  const date = new Date(`${day}T00:00`);
  date.setDate(date.getDate() + later);
  return date.getFullYear() > 1970 ? date.toISOString() : null;
}

/** What a waiting run asks, which tells it from the others. */
function asking(run) {
  const node = h("span.note.wide");
  const show = ({ questions }) => (node.textContent = questions[0]?.text.slice(0, 200) ?? "");
  get(runPath(run.run_id)).then(show, () => {}); // the list's next look reports a lost server
  return node;
}

function item(run) {
  const onclick = (event) => (event.currentTarget.href = runLink(run.run_id));
  const isLater = run.starts * 1000 > Date.now();
  const line = (...parts) => h("span.row", null, parts);
  return h(
    "li",
    null,
    h(
      "a",
      { href: runLink(run.run_id), "data-run": run.run_id, onclick },
      line(h("span.id", { title: run.run_id }, run.run_id), badge(statusOf(run))),
      run.input && h("span.wide", { title: run.input }, run.input),
      line(
        h("span.note", null, [run.workflow, run.caller, ...run.tags].filter(Boolean).join(" · ")),
        h("span.note", null, isLater ? `starts ${moment(run.starts)}` : moment(run.created)),
      ),
      run.status === "waiting" && !isLater && asking(run),
    ),
  );
}

/** Fill `nav`, and give the function that refreshes it. */
export function runList(nav, served) {
  const names = served.map(({ name }) => name);
  const workflows = menu("workflow", "Workflow", "Any workflow", names);
  const labelled = (label, name, type = "search") =>
    h("label.note", null, label, box(name, { type }));
  const more = h(
    "details.more-filters",
    { open: ["tag", "caller", "from", "to"].some((name) => route()[name]) },
    h("summary.note", null, "Tag, caller and date"),
    h(
      "div",
      null,
      labelled("Tag", "tag"),
      labelled("Caller", "caller"),
      labelled("From", "from", "date"),
      labelled("To", "to", "date"),
    ),
  );
  const search = h(
    "search.filters",
    null,
    box("q", { "aria-label": "Search runs", placeholder: "Search ids and inputs" }),
    h("div", null, menu("status", "Status", "Any status", STATUSES), workflows),
    more,
  );
  const [list, none] = [h("ul"), h("p.empty", { hidden: true })];
  const [scope, held] = [h("div.pager", { hidden: true }), h("p.held", { hidden: true })];
  const problem = h("p.error", { role: "alert", hidden: true });
  const cursors = new Map(); // each page's cursor leads back to that of the page before
  let next, shown;
  const newer = button("Newer", () => go(link({ cursor: cursors.get(route().cursor) })));
  const older = button("Older", () => {
    cursors.set(String(next), route().cursor);
    go(link({ cursor: next }));
  });
  const pager = h("div.pager", { hidden: true }, newer, older);
  fill(nav, search, held, scope, problem, none, list, pager);

  async function look() {
    if (nav.hidden) return 60000;
    const wanted = filters();
    const { status, from, to, ...same } = wanted;
    const isNew = shown !== JSON.stringify(wanted);
    for (const input of isNew ? search.querySelectorAll("[name]") : []) {
      if (input !== document.activeElement) input.value = wanted[input.name] ?? "";
    }
    more.open ||= isNew && Boolean(wanted.tag);
    workflows.hidden = Boolean(same.parent) || (names.length < 2 && !same.workflow);
    scope.hidden = !same.parent;
    redraw(scope, same.parent, () => [
      h("span.note", null, `Children of ${same.parent}`),
      button("All runs", () => go(link({ parent: null, cursor: null }))),
    ]);
    const query = status === "stuck" ? { stuck: true } : { status };
    Object.assign(query, same, { since: from && midnight(from), until: to && midnight(to, 1) });
    const [page, stuck] = await Promise.all([
      get("runs", { ...query, glance: true, limit: PAGE }),
      get("runs", { stuck: true, limit: 1 }),
    ]);
    reconcile(list, page.runs, item);
    for (const anchor of list.querySelectorAll("a")) {
      anchor.ariaCurrent = anchor.dataset.run === route().run ? "page" : null;
    }
    held.hidden = status === "stuck" || !stuck.runs.length;
    redraw(held, null, () =>
      h("a", { href: link({ status: "stuck" }, {}) }, "Some runs are stuck"),
    );
    none.hidden = page.runs.length > 0;
    none.textContent = Object.keys(wanted).length ? "No runs match." : "No runs yet.";
    next = page.next;
    [newer.disabled, older.disabled] = [!same.cursor, next == null];
    pager.hidden = newer.disabled && older.disabled;
    if (isNew) nav.scrollTop = 0;
    shown = JSON.stringify(wanted);
    return 2000;
  }

  return poll(look, reportIn(problem), new AbortController().signal);
}
