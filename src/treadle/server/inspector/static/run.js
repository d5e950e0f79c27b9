// One run's page: its facts, questions and outcome, its graph, and three tabs.

import { cancel, fork } from "./actions.js";
import { get, post, runPath, viewPath } from "./api.js";
import { badge, button, fill, h, redraw } from "./dom.js";
import { form } from "./form.js";
import { count, duration, moment, plural } from "./format.js";
import { graph } from "./graph.js";
import { poll, reportIn } from "./poll.js";
import { MOST_OPEN, questionList } from "./questions.js";
import { link, route, runLink } from "./route.js";
import { stateTab } from "./state.js";
import { stepsTab } from "./steps.js";
import { timelineTab } from "./timeline.js";
import { tree } from "./value.js";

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
    `started ${moment(run.created)}`,
    run.questions.length > MOST_OPEN && `${count(run.questions.length)} open questions`,
    !isUnfinished(run) && `took ${duration(run.updated - run.created)}`,
    plural(steps, "step"),
    total > 0 &&
      h("abbr", { title: spent.map(({ line }) => line).join("\n") }, plural(total, "token")),
    run.parent && ["child of ", h("a", { href: runLink(run.parent) }, run.parent)],
  ].map((fact) => fact && h("span", null, fact));
}

function outcome({ status, result, result_type: $type, error, problem }) {
  error ??= problem && `The run can't go on for now. ${problem}`;
  if (error) return h("section.card.outcome.error", { "aria-label": "Error" }, error);
  if (status !== "completed") return null;
  const isReply = $type === "AgentOutput";
  const shown = [
    isReply && h("p.content", null, result.text),
    tree($type ? { $type, ...result } : result, { open: isReply ? 0 : 2 }),
  ];
  return h("section.card.outcome", { "aria-label": "Result" }, h("h3", null, "Result"), shown);
}

function family({ runs, next }, parent) {
  const child = ({ run_id, status }) =>
    h("li", null, h("a.id", { href: runLink(run_id), title: run_id }, run_id), badge(status));
  const all = next != null && h("a", { href: link({ parent }, { run: parent }) }, "List them all");
  const title = ["Child runs ", all];
  return (
    runs.length > 0 &&
    h("section.card.children", null, h("h3", null, title), h("ul", null, runs.map(child)))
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
  const [ending, children, holder] = [h("div"), h("div"), h("div.holder")];
  const questions = questionList(id, () => refresh());
  const picture = h("div.card.picture", { tabindex: 0, "aria-label": "Graph" });
  const problem = h("p.error", { role: "alert", hidden: true });
  const views = h("div.card.views", null, h("nav.tabs", { "aria-label": "Views" }, links), holder);
  const columns = h("div.columns", { hidden: true }, views, h("div.side", null, children, picture));
  let steps, known;

  const buttons = (run) => [
    run.status === "failed" &&
      !run.parent &&
      form({}, h("button", null, "Resume"), () => post(runPath(id, "/resume")).then(refresh)),
    !run.parent && button("Fork", () => fork(id, steps, true)),
    isUnfinished(run) && button("Cancel", () => cancel(id, refresh), { class: "danger" }),
  ];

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
    redraw(status, run.status, badge);
    redraw(ending, { ...run, questions: null }, outcome);
    const looking = tabs[name].look(run);
    await Promise.all([
      questions.show(run.questions),
      looking,
      (name === "timeline" ? looking : get(viewPath(id, "timeline"), { limit: 1 }, signal)).then(
        (totals) => {
          steps = totals.steps;
          redraw(about, [run.status, run.questions.length, steps, totals.tokens], () =>
            facts(run, totals),
          );
          redraw(actions, run.status, () => buttons(run));
        },
      ),
      get(viewPath(id, "graph"), {}, signal).then((drawn) => redraw(picture, drawn, graph)),
      get("runs", { parent: id, limit: CHILDREN }, signal).then((page) =>
        redraw(children, page, () => family(page, id)),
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
      columns,
    ),
    refresh,
  };
}
