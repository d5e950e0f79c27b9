// The timeline tab: what a run did, in order, and the text that its model is writing now.

import { events, get, viewPath } from "./api.js";
import { badge, fill, h, reconcile } from "./dom.js";
import { count, duration } from "./format.js";
import { PAGE, pager } from "./pager.js";
import { request } from "./request.js";
import { adjust, route, runLink } from "./route.js";
import { changes, traceback, tree } from "./value.js";

function title({ kind, name, agent, text, step, content, calls, child, call }) {
  const aside = (words) => h("span.note", null, ` ${words}`);
  if (kind === "user") return h("b", null, "User");
  if (kind === "asked" && content) return h("b", null, "Question");
  if (kind === "answer" && content) return h("b", null, "Answer");
  if (kind === "model") {
    return [h("b", null, agent ?? name), calls?.length > 0 && aside(`calls ${calls.join(", ")}`)];
  }
  if (kind === "child") {
    return ["child run ", child ? h("a", { href: runLink(child) }, name) : h("b", null, name)];
  }
  if (name) return h("code", null, h("b", null, name), call !== undefined && `(${call})`);
  return [step && h("b", null, `${step} `), text];
}

function entry(row, runId, began) {
  const { usage, seconds, number, content, status } = row;
  const hasMore = row.values.length > 0 || row.changes || row.traceback || row.place;
  const line = [
    h("span.what", null, title(row)),
    status && badge(status),
    row.place && h("span.note.hint", null, "request"),
    usage &&
      h(
        "span.note",
        { title: "Tokens in and out" },
        `${count(usage.prompt_tokens)} → ${count(usage.completion_tokens)} tokens`,
      ),
    seconds !== null && h("span.note", null, duration(seconds)),
    number &&
      h(
        "a.note",
        {
          href: runLink(runId, { tab: "state", step: number }),
          title: `The state at step ${number}, ${row.step}`,
        },
        `#${number}`,
      ),
  ];
  const more = h("div.more");
  const ontoggle = () =>
    more.firstChild ??
    fill(
      more,
      row.place && request(runId, row.place),
      row.changes && changes(row.changes),
      traceback(row.traceback),
      row.values.map((value) => tree(value, { open: row.place || row.traceback ? 0 : 2 })),
    );
  const isError = row.is_error || row.kind === "failed" || row.kind === "retry";
  return h(
    "li",
    { "data-kind": row.kind, "data-error": isError },
    h(
      "time.note",
      { title: new Date(row.time * 1000).toLocaleString() },
      duration(row.time - began),
    ),
    h(
      "div.body",
      null,
      hasMore
        ? h("details", { ontoggle }, h("summary.line", null, line), more)
        : h("div.line", null, line),
      content && h("p.content", null, content),
    ),
  );
}

/** Show the tokens that the agents of a run and its children stream, while it runs. The journal has only whole replies. */
function liveReply(id, signal) {
  const [who, text] = [h("b"), h("p.content")];
  const node = h("div.live", { hidden: true }, who, text);
  let listening;
  async function listen(stop) {
    for await (const { type, data } of events(id, AbortSignal.any([signal, stop]))) {
      if (type === "AgentOutput") node.hidden = true;
      if (type !== "AgentStream" || !data.delta) continue;
      [who.textContent, text.textContent, node.hidden] = [
        data.current_agent_name,
        (data.offset ? text.textContent : "") + data.delta,
        false,
      ];
    }
  }
  return {
    node,
    follow(isWanted) {
      if (!isWanted) listening?.abort();
      if (!isWanted || listening) return;
      listening = new AbortController();
      const ended = () => ([listening, node.hidden] = [null, true]); // the next look starts it again
      listen(listening.signal).then(ended, ended);
    },
  };
}

export function timelineTab(id, signal) {
  const onchange = () => adjust({ all: all.checked ? 1 : null, start: null });
  const all = h("input", { type: "checkbox", onchange });
  const [list, paging, live] = [h("ol.timeline"), pager(), liveReply(id, signal)];
  const scroller = h("div.scroller", { tabindex: 0, "aria-label": "Timeline" }, list, live.node);
  const options = h("div.options", null, h("label.note", null, all, "Every record"), paging.node);
  let isAtEnd = true;
  let shownStart;
  scroller.addEventListener("scroll", () => {
    isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  });
  const keepUp = new ResizeObserver(() => {
    if (isAtEnd && !route().start && !list.querySelector("details[open]"))
      scroller.scrollTop = scroller.scrollHeight;
  });
  for (const node of [scroller, list, live.node]) keepUp.observe(node);
  signal.addEventListener("abort", () => keepUp.disconnect());
  return {
    node: h("div.tab", null, options, scroller),
    async look(run) {
      const { start, all: everything } = route();
      all.checked = Boolean(everything);
      const page = await get(viewPath(id, "timeline"), { start, everything, limit: PAGE }, signal);
      reconcile(list, page.rows, (row) => entry(row, id, run.created));
      paging.show(page);
      if (start !== shownStart) scroller.scrollTop = start ? 0 : scroller.scrollHeight;
      shownStart = start;
      live.follow(
        run.status === "running" &&
          page.rows.some(({ kind }) => ["model", "user", "child"].includes(kind)),
      );
      return page;
    },
  };
}
