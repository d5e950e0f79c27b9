// One run's page: its facts, questions and outcome, its graph, and three tabs.

import { cancel, fork } from "./actions.js";
import { get, post, runPath, viewPath } from "./api.js";
import { badge, button, fill, h, redraw } from "./dom.js";
import { form } from "./form.js";
import { count, duration, moment, plural, statusOf } from "./format.js";
import { graph } from "./graph.js";
import { poll, reportIn } from "./poll.js";
import { MOST_OPEN, questionList } from "./questions.js";
import { link, route, runLink } from "./route.js";
import { stateTab } from "./state.js";
import { stepsTab } from "./steps.js";
import { timelineTab } from "./timeline.js";
import { changes, fromJson, traceback, tree } from "./value.js";

const PAUSE_MS = { running: 500, waiting: 1500 };
const CHILDREN = 5;

const isUnfinished = (run) => run.status in PAUSE_MS;

function facts(run, { steps, tokens }) {
  const spent = Object.entries(tokens).map(
    ([who, { calls, prompt_tokens, completion_tokens }]) => ({
      total: prompt_tokens + completion_tokens,
      line: `${who}: ${plural(calls, "call")}, ${count(prompt_tokens)} in, ${count(completion_tokens)} out`,
    }),
  );
  const total = spent.reduce((sum, each) => sum + each.total, 0);
  return [
    run.workflow,
    run.starts * 1000 > Date.now()
      ? `starts ${moment(run.starts)}`
      : `started ${moment(run.created)}`,
    run.questions.length > MOST_OPEN && `${count(run.questions.length)} open questions`,
    !isUnfinished(run) && `took ${duration(run.updated - run.created)}`,
    plural(steps, "step"),
    total > 0 &&
      h("abbr", { title: spent.map(({ line }) => line).join("\n") }, plural(total, "token")),
    run.caller && `for ${run.caller}`,
    run.tags.length > 0 && run.tags.join(", "),
    run.session_id &&
      h("a", { href: link({ chat: run.workflow, session: run.session_id }, {}) }, "conversation"),
    run.parent && ["child of ", h("a", { href: runLink(run.parent) }, run.parent)],
  ].map((fact) => fact && h("span", null, fact));
}

function outcome({ status, result, result_type, error, problem, failure }, id) {
  error ??= problem && `The run can't go on for now. ${problem}`;
  if (error) {
    const state = failure && runLink(id, { tab: "state", step: failure.number });
    const where = failure && [
      h("a", { href: state }, `Step ${failure.number}, ${failure.step},`),
      " failed on ",
      h("code", null, failure.event),
    ];
    return h(
      "section.card.outcome.failure",
      { "aria-label": "Error" },
      h("p.error", null, error),
      where && h("p", null, where),
      traceback(failure?.traceback),
    );
  }
  if (status !== "completed") return null;
  const isReply = result_type && typeof result?.text === "string";
  const shown = [
    isReply && h("p.content", null, result.text),
    tree(fromJson(result, result_type ?? undefined), { open: isReply ? 0 : 2 }),
  ];
  return h("section.card.outcome", { "aria-label": "Result" }, h("h3", null, "Result"), shown);
}

function forked(origin) {
  if (!origin) return null;
  const { run_id, step, before, is_there } = origin;
  const original = is_there
    ? h("a.id", { href: runLink(run_id, { tab: "state", step }) }, run_id)
    : `${run_id}, which has been erased`;
  const hasChanges = origin.changes.total > 0;
  const how = `, ${before ? "before" : "after"} its step ${step}${hasChanges ? "" : ", with nothing changed"}.`;
  const title = h("p", null, "A fork of ", original, how);
  return h(
    "section.card.outcome",
    { "aria-label": "Fork" },
    title,
    hasChanges && changes(origin.changes),
  );
}

function family(title, { runs, next }, all) {
  const child = (run) =>
    h(
      "li",
      null,
      h("a.id", { href: runLink(run.run_id), title: run.run_id }, run.run_id),
      badge(statusOf(run)),
    );
  const heading = h(
    "h3",
    null,
    `${title} `,
    next != null && all && h("a", { href: all }, "List them all"),
  );
  return (
    runs.length > 0 && h("section.card.children", null, heading, h("ul", null, runs.map(child)))
  );
}

export function runPage({ id, signal, refreshList }) {
  const tabs = {
    timeline: timelineTab(id, signal),
    steps: stepsTab(id, signal),
    state: stateTab(id, signal),
  };
  const links = Object.keys(tabs).map((tab) =>
    h("a", { "data-tab": tab }, tab[0].toUpperCase() + tab.slice(1)),
  );
  const [status, about, actions] = [h("span", { role: "status" }), h("p.facts"), h("div.actions")];
  const [ending, origin, children, forks] = [h("div"), h("div"), h("div"), h("div")];
  const holder = h("div.holder");
  const questions = questionList(id, () => refresh(), signal);
  const picture = h("div.card.picture", { tabindex: 0, "aria-label": "Graph" });
  const problem = h("p.error", { role: "alert", hidden: true });
  const views = h("div.card.views", null, h("nav.tabs", { "aria-label": "Views" }, links), holder);
  const columns = h(
    "div.columns",
    { hidden: true },
    views,
    h("div.side", null, children, forks, picture),
  );
  let steps, known;

  const buttons = (run) => [
    run.status === "failed" &&
      !run.parent &&
      form({}, h("button", null, "Resume"), () => post(runPath(id, "/resume")).then(refresh)),
    !run.parent && button("Fork", () => fork(id, steps, true)),
    isUnfinished(run) && button("Cancel", () => cancel(id, refresh), { class: "danger" }),
  ];

  function drawSummary(run, totals) {
    const { failure, is_suspended } = totals;
    steps = totals.steps;
    redraw(status, statusOf({ ...run, is_suspended }), badge);
    redraw(ending, { ...run, failure, questions: null }, (shown) => outcome(shown, id));
    redraw(origin, totals.origin, forked);
    redraw(about, [run.status, run.questions.length, steps, totals.tokens], () =>
      facts(run, totals),
    );
    redraw(actions, run.status, () => buttons(run));
  }

  async function look() {
    const name = Object.hasOwn(tabs, route().tab) ? route().tab : "timeline";
    for (const anchor of links) {
      anchor.href = runLink(id, { tab: anchor.dataset.tab });
      anchor.ariaCurrent = anchor.dataset.tab === name ? "page" : null;
    }
    if (holder.firstChild !== tabs[name].node) fill(holder, tabs[name].node);
    const run = await get(runPath(id), {}, signal);
    if (run.status !== known) refreshList();
    known = run.status;
    columns.hidden = false;
    const looking = tabs[name].look(run);
    const counting =
      name === "timeline" ? looking : get(viewPath(id, "timeline"), { limit: 1 }, signal);
    await Promise.all([
      looking,
      counting
        .then((totals) => drawSummary(run, totals))
        .finally(() => questions.show(run.questions)), // after the head, which would push them down
      get(viewPath(id, "graph"), {}, signal).then((drawn) => redraw(picture, drawn, graph)),
      get("runs", { parent: id, glance: true, limit: CHILDREN }, signal).then((page) =>
        redraw(children, page, () => family("Child runs", page, link({ parent: id }, { run: id }))),
      ),
      get("runs", { origin: id, limit: CHILDREN }, signal).then((page) =>
        redraw(forks, page, () => family("Forks", page)),
      ),
    ]);
    return PAUSE_MS[run.status] ?? 10000;
  }

  const refresh = poll(look, reportIn(problem), signal);
  const title = h("div", null, h("div.heading", null, h("h1.id", null, id), status), about);
  return {
    node: h(
      "div.page",
      null,
      h("div.head", null, title, actions),
      problem,
      questions.node,
      ending,
      origin,
      columns,
    ),
    refresh,
  };
}
