// Asking the documents, or talking to an agent: the conversations, one's thread, and the box.

import { get, newId, post, remove } from "../api.js";
import { button, dialog, fill, h, reconcile } from "../dom.js";
import { form } from "../form.js";
import { moment } from "../format.js";
import { poll, reportIn } from "../poll.js";
import { adjust, go, link, route } from "../route.js";
import { citedAnswer } from "./answer.js";
import { folderStatus, sourcePanel } from "./documents.js";
import { agentReply } from "./reply.js";
import { turn } from "./turn.js";

const [PAGE, MOST] = [20, 500];
const unsent = new Map(); // by workflow, so that a look at a run loses nothing typed

const isOpen = ({ status }) => status === "running" || status === "waiting";

function conversationList(nav, name, served, signal) {
  const at = (session) => link({ chat: name, session }, {});
  const chats = served.filter((each) => each.chat);
  const options = chats.map((each) => h("option", { selected: each.name === name }, each.name));
  const onchange = (event) => go(link({ chat: event.target.value }, {}));
  const choosing = chats.length > 1 && h("select", { "aria-label": "Talk to", onchange }, options);
  const item = ({ session_id, title, created }) =>
    h(
      "li",
      null,
      h(
        "a",
        { href: at(session_id), "data-session": session_id },
        h("span.wide", { title }, title || session_id),
        h("span.note", null, moment(created)),
      ),
    );
  let pages = 1;
  const [list, older] = [h("ul"), button("Older", () => refresh(pages++))];
  const head = h("div.filters", null, choosing, h("a.button", { href: at() }, "New conversation"));
  fill(nav, head, list, h("div.pager", null, older));

  async function look() {
    const found = [];
    let cursor;
    do {
      const page = await get(
        "sessions",
        { workflow: name, glance: true, cursor, limit: 50 },
        signal,
      );
      found.push(...page.sessions);
      cursor = page.next;
    } while (cursor && found.length < pages * PAGE);
    reconcile(list, found, item);
    for (const anchor of list.querySelectorAll("a")) {
      anchor.ariaCurrent = anchor.dataset.session === route().session ? "page" : null;
    }
    older.hidden = !cursor;
    return 10000;
  }

  older.hidden = true;
  const refresh = poll(look, () => {}, signal); // the thread reports what is wrong with the server
  return refresh;
}

function composer(name, label, onSent) {
  const oninput = () => unsent.set(name, box.value);
  const box = h(
    "textarea",
    { rows: 1, "aria-label": label, placeholder: label, oninput },
    unsent.get(name),
  );
  let unanswered;
  const node = form(
    { input: { node: box, blame: () => false } },
    h("button.primary", null, "Send"),
    async () => {
      const [text, session] = [box.value, route().session];
      if (!text.trim()) return;
      if (unanswered?.text !== text || unanswered.session !== session) {
        unanswered = { text, session, ids: { run_id: newId(), session_id: session ?? newId() } };
      }
      const { ids } = unanswered;
      await post(`workflows/${encodeURIComponent(name)}/runs`, {
        input: { user_msg: text },
        ...ids,
      });
      unanswered = null;
      box.value = box.value.startsWith(text) ? box.value.slice(text.length) : box.value;
      oninput();
      onSent(ids.session_id);
    },
  );
  node.classList.add("composer");
  return { node, box };
}

function erase(name, session) {
  const buttons = [
    h("button.danger", null, "Erase it"),
    button("Back", () => node.close(), { autofocus: true }),
  ];
  const node = dialog(
    "Erase this conversation?",
    h("p.note", null, "Its messages and its runs are erased for good."),
    form({}, buttons, async () => {
      await remove(`sessions/${encodeURIComponent(session)}`);
      node.close();
      go(link({ chat: name }, {}));
    }),
  );
}

export function chatPage({ id: name, served, conversations, signal }) {
  const { chat, description } = served.find((each) => each.name === name);
  const panel = chat === "documents" && sourcePanel(name);
  const makeReply = panel ? (list) => citedAnswer(list, panel.open) : agentReply;
  const refreshList = conversationList(conversations, name, served, signal);
  const problem = h("p.error", { role: "alert", hidden: true });
  const thread = h("ol.thread", { "aria-label": "Conversation" });
  const earlier = button("Earlier turns", () => refresh((limit = Math.min(2 * limit, MOST))), {
    hidden: true,
  });
  const welcome = h(
    "div.welcome",
    null,
    h("h1", null, panel ? "Ask your documents" : `Talk to ${name}`),
    h(
      "p.note",
      null,
      panel ? "Each answer cites the passages that it rests on." : description.split("\n\n")[0],
    ),
  );
  const scroller = h("div.scroller", null, welcome, h("div.pager", null, earlier), thread);
  const message = composer(name, panel ? "Ask a question" : "Message", (session) => {
    isAtEnd = true;
    if (session === route().session) refresh();
    else go(link({ chat: name, session }, {}));
  });
  const erasing = button("Erase", () => erase(name, route().session), { class: "small danger" });
  const listing = button("Conversations", () => adjust({ chat: name, list: 1 }), {
    class: "small narrow",
  });
  const top = h(
    "div.top",
    null,
    panel && folderStatus(name, signal),
    h("div.actions", null, listing, erasing),
  );
  let session, turns, leaving, limit, isAtEnd;

  function turnTo(wanted) {
    leaving?.abort();
    [session, turns, leaving, limit, isAtEnd] = [
      wanted,
      new Map(),
      new AbortController(),
      PAGE,
      true,
    ];
    fill(thread);
    if (panel) panel.node.hidden = true;
    welcome.hidden = Boolean(session);
    erasing.hidden = !session;
    earlier.hidden = true;
    node.classList.toggle("blank", !session);
    message.box.focus();
    refreshList();
  }

  async function look() {
    document.body.toggleAttribute("data-listing", "list" in route());
    if (!turns || session !== route().session) turnTo(route().session);
    if (!session) return 60000;
    const { runs, next } = await get("runs", { session_id: session, glance: true, limit }, signal);
    const stop = AbortSignal.any([signal, leaving.signal]);
    const how = { signal: stop, refresh: () => refresh(), report: reportIn(problem) };
    const turnOf = (run) =>
      turns.get(run.run_id) ?? turns.set(run.run_id, turn(run, makeReply, how)).get(run.run_id);
    runs.reverse();
    reconcile(
      thread,
      runs,
      (run) => turnOf(run).node,
      (run) => run.run_id,
    );
    earlier.hidden = next == null || limit === MOST;
    const first = runs.find(isOpen);
    await Promise.all(runs.map((run) => turnOf(run).update(run, isOpen(run) && run !== first)));
    if (!runs.length) throw new Error("This conversation has been erased, or is not yours.");
    return first ? 1000 : 4000;
  }

  scroller.addEventListener("scroll", () => {
    isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  });
  const keepUp = new ResizeObserver(() => {
    const was = scroller.scrollTop;
    if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
    if (scroller.scrollTop !== was) turns?.forEach((each) => each.moved());
  });
  keepUp.observe(thread);
  signal.addEventListener("abort", () => keepUp.disconnect());

  const talk = h("div.talk", null, top, scroller, problem, message.node);
  const node = h("div.chat", null, talk, panel?.node);
  const refresh = poll(look, reportIn(problem), signal);
  return { node, refresh, focused: message.box };
}
