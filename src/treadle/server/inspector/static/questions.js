// An open question, with the form that answers it.

import { get, post, runPath, viewPath } from "./api.js";
import { fill, h } from "./dom.js";
import { fields } from "./fields.js";
import { form } from "./form.js";
import { moment } from "./format.js";
import { runLink } from "./route.js";
import { tree } from "./value.js";

const RESPONSE = { properties: { response: { type: "string" } }, required: ["response"] };

function approval(answer) {
  const verdict = (label, value, look) => h(`button.${look}`, { value }, label);
  const buttons = [verdict("Approve", "yes", "primary"), verdict("Refuse", "no", "danger")];
  const description = "If you refuse, the agent is told this.";
  const why = fields({ properties: { reason: { type: "string", description } } });
  return form({ why }, buttons, async (pressed) => {
    if (!pressed) return;
    const reason = pressed.value === "no" && why.read().reason;
    await answer("HumanResponseEvent", { response: reason ? `no: ${reason}` : pressed.value });
  });
}

/** The form for one type of answer, less the fields that the question itself fixes. */
function answerForm(question, type, answer) {
  const schema = question.schemas?.[type] ?? {};
  const isOpen = ([name]) => !(name in question.requirements) && name !== "question_id";
  const properties = Object.fromEntries(Object.entries(schema.properties ?? {}).filter(isOpen));
  const isPlain = type === "HumanResponseEvent" && !Object.keys(properties).length;
  const data = fields(isPlain ? RESPONSE : { ...schema, properties });
  const read = () => (isPlain ? { response: data.read().response ?? "" } : data.read());
  const send = async () => answer(type, read());
  return form(
    { data },
    h("button.primary", null, question.is_for_a_person ? "Answer" : "Send"),
    send,
  );
}

function typedAnswer(question, answer) {
  const types = Object.keys(question.answers);
  const forms = types.map((type) => answerForm(question, type, answer));
  const holder = h("div", null, forms[0]);
  const onchange = (event) => fill(holder, forms[event.target.selectedIndex]);
  const select = h(
    "select",
    { onchange },
    types.map((type) => h("option", null, type)),
  );
  return [types.length > 1 && h("label.field", null, "Answer with", select), holder];
}

export const MOST_OPEN = 20;
const SETTLE_MS = 700;
const places = new WeakMap();

/** A click that was meant for another card must not answer one that has just appeared or moved. */
function settle(list) {
  for (const card of list.children) {
    const was = places.get(card);
    const place = card.offsetTop;
    if (was?.place === place) continue;
    const enable = (isEnabled) => {
      for (const button of card.querySelectorAll("button")) button.disabled = !isEnabled;
    };
    clearTimeout(was?.timer);
    enable(false);
    places.set(card, { place, timer: setTimeout(enable, SETTLE_MS, true) });
  }
}

/** Put a question's outcome where its form was. The card keeps its size, so no other moves. */
async function close(card, { id, run_id }) {
  const note = h("p.note", { role: "status" }, "This question is closed.");
  card.style.minHeight = `${card.getBoundingClientRect().height}px`;
  card.ariaLabel = "Closed";
  card.classList.add("closed");
  card.querySelector(".heading .note").style.visibility = "hidden";
  card.querySelector(".answer").replaceChildren(note);
  const { text } = await get(viewPath(run_id, "answer"), { question_id: id });
  if (text) note.textContent = text;
}

/** A run's questions. Call `show` with those that are open; one that closes stays in its place. */
export function questionList(runId, refresh) {
  const node = h("div.stack");
  const cards = new Map();
  const keyOf = ({ run_id, id }) => JSON.stringify([run_id, id]);

  async function show(questions) {
    const open = new Set(questions.filter((each) => !each.is_answered).map(keyOf));
    const room = MOST_OPEN - [...cards.keys()].filter((key) => open.has(key)).length;
    for (const question of questions.filter((each) => !cards.has(keyOf(each))).slice(0, room)) {
      const card = node.appendChild(questionCard(question, runId, refresh));
      cards.set(keyOf(question), { card, question });
    }
    const closing = [];
    for (const [key, shown] of cards) {
      if (open.has(key) && shown.isClosed) {
        const card = questionCard(shown.question, runId, refresh); // a resumed step asks again
        shown.card.replaceWith(card);
        shown.card = card;
      } else if (!open.has(key) && !shown.isClosed) closing.push(close(shown.card, shown.question));
      shown.isClosed = !open.has(key);
    }
    settle(node);
    await Promise.all(closing);
  }

  return { node, show };
}

/** `runId` is the run on the page, which may be an ancestor of the one that asks. */
function questionCard(question, runId, refresh) {
  const { id, run_id, step, event, deadline } = question;
  const answer = async (type, data) => {
    await post(runPath(run_id, "/events"), { type, data, question_id: id });
    refresh();
  };
  const isApproval = event?.type === "ApprovalRequiredEvent";
  const { prefix, ...data } = event?.data ?? {};
  const title = isApproval
    ? ["Allow the tool ", h("code", null, data.tool_name), "?"]
    : typeof prefix === "string" || !event
      ? question.text
      : event.type;
  const facts = Object.entries(isApproval ? data.tool_kwargs : data);
  const where = [
    step && `Step ${step} waits`,
    run_id !== runId && [" in ", h("a", { href: runLink(run_id) }, run_id)],
    deadline && ` until ${moment(deadline)}`,
  ];
  return h(
    "section.card.question",
    { "aria-label": "Question" },
    h("div.heading", null, h("h2", null, title), h("span.note", null, where)),
    facts.length > 0 &&
      h(
        "div",
        null,
        facts.map(([name, value]) => tree(value, { name, open: 2 })),
      ),
    h("div.stack.answer", null, isApproval ? approval(answer) : typedAnswer(question, answer)),
  );
}
