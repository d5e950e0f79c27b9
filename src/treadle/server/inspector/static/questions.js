// An open question, with the form that answers it.

import { get, post, runPath, viewPath } from "./api.js";
import { button, fill, h } from "./dom.js";
import { fields } from "./fields.js";
import { form } from "./form.js";
import { moment } from "./format.js";
import { runLink } from "./route.js";
import { fromJson, spelled, tree } from "./value.js";

const RESPONSE = {
  properties: { response: { type: "string", isNeverEmpty: true } },
  required: ["response"],
};

/** A box for each argument of a call. `read` gives those that were changed. */
function editor(given) {
  const kind = (value) => ({ type: typeof value === "string" ? "string" : undefined });
  const names = Object.keys(given);
  const inputs = fields({
    properties: Object.fromEntries(names.map((name) => [name, kind(given[name])])),
    required: names,
  });
  const boxes = [...inputs.node.querySelectorAll("textarea")];
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
  boxes.forEach((box, at) => (box.defaultValue = text(given[names[at]])));
  const first = boxes.map((box) => box.value);
  inputs.node.hidden = true;
  function read() {
    const typed = inputs.read();
    const changed = names.filter((_, at) => boxes[at].value !== first[at]);
    return changed.length
      ? Object.fromEntries(changed.map((name) => [name, typed[name] ?? ""]))
      : undefined;
  }
  return { ...inputs, read };
}

function approval(given, answer) {
  const verdict = (label, value, look) => h(`button.${look}`, { value }, label);
  const description = "If you refuse, the agent is told this.";
  const why = fields({ properties: { reason: { type: "string", description } } });
  const edits = Object.keys(given).length > 0 && editor(given);
  const edit = button("Edit arguments", () => {
    [edit.hidden, edits.node.hidden] = [true, false];
    edits.node.querySelector("textarea").focus();
  });
  const buttons = [
    verdict("Approve", "yes", "primary"),
    verdict("Refuse", "no", "danger"),
    edits && edit,
  ];
  return form(edits ? { edits, why } : { why }, buttons, async (pressed) => {
    if (!pressed) return;
    const reason = pressed.value === "no" && why.read().reason;
    const tool_kwargs = pressed.value === "yes" && edits ? edits.read() : undefined;
    await answer("HumanResponseEvent", {
      response: reason ? `no: ${reason}` : pressed.value,
      tool_kwargs,
    });
  });
}

/** The form for one type of answer, less the fields that the question itself fixes. */
function answerForm(question, type, answer) {
  const schema = question.schemas?.[type] ?? {};
  const isOpen = ([name]) => !(name in question.requirements) && name !== "question_id";
  const properties = Object.fromEntries(Object.entries(schema.properties ?? {}).filter(isOpen));
  const isPlain = type === "HumanResponseEvent" && !Object.keys(properties).length;
  const data = fields(isPlain ? RESPONSE : { ...schema, properties });
  const send = async () => answer(type, data.read());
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
function settle(card, hasMoved = false) {
  const was = places.get(card);
  const place = card.offsetTop;
  if (was?.place === place && !hasMoved) return;
  const enable = (isEnabled) => {
    for (const button of card.querySelectorAll("button")) button.disabled = !isEnabled;
  };
  clearTimeout(was?.timer);
  enable(false);
  places.set(card, { place, timer: setTimeout(enable, SETTLE_MS, true) });
}

/** A line that says whose answer to a closed question counted, and what it was. */
export function verdict(runId, id) {
  const note = h("p.note", { role: "status" }, "This question is closed.");
  const show = ({ text }) => text && (note.textContent = text);
  get(viewPath(runId, "answer"), { question_id: id }).then(show, () => {});
  return note;
}

/** Put a question's outcome where its form was. The card keeps its size, so no other moves. */
async function close(card, { id, run_id }) {
  const isOurs = await card.sending?.then(
    () => true,
    () => false,
  );
  const boxes = [...card.querySelectorAll("textarea, input:not([type=checkbox])")];
  const typed = boxes.filter((box) => box.value !== box.defaultValue).map((box) => box.value);
  const lost = !isOurs &&
    (card.sending || typed.length > 0) && [
      h(
        "p.error",
        null,
        card.sending ? "Your answer did not count." : "You had not sent your answer.",
      ),
      typed.map((text) => h("p.content.typed", null, text)),
    ];
  card.style.minHeight = `${card.getBoundingClientRect().height}px`;
  card.ariaLabel = "Closed";
  card.classList.add("closed");
  card.querySelector(".heading .note").style.visibility = "hidden";
  fill(card.querySelector(".answer"), verdict(run_id, id), lost);
}

/**
 * A run's questions. Call `show` with those that are open; one that closes stays in its place.
 * A card goes in `node`, unless `slotOf` gives a place for its question's id.
 */
export function questionList(runId, refresh, signal, slotOf) {
  const node = h("div.stack");
  const cards = new Map();
  const keyOf = ({ run_id, id }) => JSON.stringify([run_id, id]);
  const settleAll = (hasMoved) => cards.forEach(({ card }) => settle(card, hasMoved));
  const watch = new ResizeObserver(() => settleAll());
  signal.addEventListener("abort", () => watch.disconnect());

  async function show(questions) {
    const open = new Set(questions.filter((each) => !each.is_answered).map(keyOf));
    const room = MOST_OPEN - [...cards.keys()].filter((key) => open.has(key)).length;
    for (const question of questions.filter((each) => !cards.has(keyOf(each))).slice(0, room)) {
      const holder = slotOf?.(question.id) ?? node;
      const card = holder.appendChild(questionCard(question, runId, refresh));
      cards.set(keyOf(question), { card, question });
      watch.observe(holder === node ? node : holder.parentNode);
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
    settleAll();
    await Promise.all(closing);
  }

  return { node, show, moved: () => settleAll(true) };
}

/** `runId` is the run on the page, which may be an ancestor of the one that asks. */
function questionCard(question, runId, refresh) {
  const { id, run_id, step, event, deadline } = question;
  const answer = async (type, data) => {
    card.sending = post(runPath(run_id, "/events"), { type, data, question_id: id });
    await card.sending.finally(refresh);
    if (!event) card.querySelector("form").reset(); // a run that asked nothing may take another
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
    step && !isApproval && `Step ${step} waits`,
    run_id !== runId && [" in ", h("a", { href: runLink(run_id) }, run_id)],
    deadline && ` until ${moment(deadline)}`,
  ];
  const again = isApproval && prefix.slice(0, prefix.indexOf(`Allow ${data.tool_name}(`));
  const card = h(
    "section.card.question",
    { "aria-label": "Question" },
    h("div.heading", null, h("h2", null, title), h("span.note", null, where)),
    again && h("p.error", null, spelled(again)),
    facts.length > 0 &&
      h(
        "div",
        null,
        facts.map(([name, value]) => tree(fromJson(value), { name, open: 2, isExact: isApproval })),
      ),
    h(
      "div.stack.answer",
      null,
      isApproval ? approval(data.tool_kwargs, answer) : typedAnswer(question, answer),
    ),
  );
  return card;
}
