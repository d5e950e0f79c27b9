// The shell: a list of runs or of conversations, beside whichever page the address names.

import { get } from "./api.js";
import { chatPage } from "./chat/page.js";
import { fill, h } from "./dom.js";
import { poll, reportIn } from "./poll.js";
import { link, route } from "./route.js";
import { runPage } from "./run.js";
import { runList } from "./runs.js";
import { schedulesPage } from "./schedules.js";
import { startPage } from "./start.js";

const [main, pages, runs, conversations, newRun] = [
  "main",
  "pages",
  "runs",
  "conversations",
  "new",
].map((id) => document.getElementById(id));
let current, served, refreshList;

const welcome = () => ({
  node: h(
    "div.empty",
    null,
    h("h1", null, "Choose a run, or start one"),
    h("p", null, "See what it did and why, and answer its questions."),
  ),
});

/** The kind of page, and the run or the workflow that it is about. */
function wanted() {
  const { run, chat, new: workflow, schedules } = route();
  const chats = served.filter((each) => each.chat);
  const documents = chats.find((each) => each.chat === "documents");
  if (run) return ["run", run];
  if (workflow !== undefined) return ["new"];
  if (schedules !== undefined) return ["schedules"];
  if (chat === undefined && (location.hash || !documents)) return ["home"];
  const chosen = chats.find(({ name }) => name === chat) ?? documents ?? chats[0];
  return chosen ? ["chat", chosen.name] : ["home"];
}

function showPages(kind) {
  const chats = served.filter((each) => each.chat);
  const tab = (label, page, isCurrent) =>
    h("a", { href: link({ [page]: "" }, {}), "aria-current": isCurrent && "page" }, label);
  const label = chats.some((each) => each.chat === "documents") ? "Ask" : "Chat";
  fill(
    pages,
    chats.length > 0 && tab(label, "chat", kind === "chat"),
    tab("Runs", "runs", kind === "home" || kind === "run"),
    tab("Schedules", "schedules", kind === "schedules"),
  );
}

function show() {
  const [kind, id] = wanted();
  conversations.hidden = kind !== "chat";
  runs.hidden = newRun.hidden = kind === "chat";
  if (!runs.hidden) refreshList ??= runList(runs, served);
  if (current?.kind !== kind || current.id !== id) {
    current?.leaving.abort();
    const leaving = new AbortController();
    const make = { run: runPage, new: startPage, chat: chatPage, schedules: schedulesPage }[kind];
    const given = { id, served, conversations, signal: leaving.signal, refreshList };
    current = { kind, id, leaving, ...(make ?? welcome)(given) };
    document.body.dataset.page = kind;
    document.title = id ? `${id} · treadle` : "treadle";
    showPages(kind);
    fill(main, current.node).scrollTo(0, 0);
    if (kind !== "home") (current.focused ?? main).focus();
  } else current.refresh?.();
  refreshList?.();
}

const starting = new AbortController();
const problem = main.appendChild(h("p.error.empty", { role: "alert", hidden: true }));
poll(
  async () => {
    served = (await get("workflows")).workflows;
    starting.abort();
    addEventListener("hashchange", show);
    show();
  },
  reportIn(problem),
  starting.signal,
);
