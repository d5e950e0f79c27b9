// One turn of a conversation: what was said, and its run, followed through the run's stream.

import { events, get, post, runPath } from "../api.js";
import { button, h, redraw } from "../dom.js";
import { questionList, verdict } from "../questions.js";
import { link } from "../route.js";

const isOpen = ({ status }) => status === "running" || status === "waiting";

/** `makeReply(list)` draws the reply. Call `update` with the run as listed, at each look. */
export function turn({ run_id: id, input }, makeReply, { signal, refresh, report }) {
  const [list, foot] = [h("div.stack"), h("div.foot")];
  const reply = makeReply(list);
  const [slots, seen] = [new Map(), new Map()];
  const slotOf = (question) =>
    slots.get(question) ?? slots.set(question, list.appendChild(h("div"))).get(question);
  const questions = questionList(id, refresh, signal, slotOf);
  let [shown, isListening, hasHeardAll, hasEnded] = [null, false, false, false];

  /** Each connection begins at the start, so an event that has been seen is passed over. */
  async function listen() {
    isListening = true;
    const heard = new Map(); // like `seen`, the number of each run's last event
    for await (const event of events(id, signal)) {
      const [source, number] = [event.child?.run_id ?? "", Number((event.child ?? event).id ?? 0)];
      const isOld = (heard.get(source) ?? 0) < (seen.get(source) ?? 0);
      if (number) heard.set(source, number);
      if (hasEnded || isOld || slots.get(event.data.question_id)?.isPlaced) continue;
      if (number) seen.set(source, number);
      if (event.data.question_id) {
        list.appendChild(slotOf(event.data.question_id)).isPlaced = true;
        refresh();
      } else reply.take(event);
    }
  }

  function footing(run, isQueued) {
    const act = (label, verb) =>
      button(label, () => post(runPath(id, verb)).then(refresh, report), { class: "small" });
    const doing = isQueued
      ? "Waiting its turn"
      : run.status === "running" && !run.problem && "Working";
    return [
      (run.error ?? run.problem) && h("p.error", { role: "alert" }, run.error ?? run.problem),
      run.status === "cancelled" && h("span.note", null, "Stopped"),
      doing && h("span.note.working", { role: "status" }, doing),
      isOpen(run) && act("Stop", "/cancel"),
      run.status === "failed" && act("Try again", "/resume"),
      h("a.note", { href: link({ run: id }, {}) }, "Open its run"),
    ];
  }

  async function update(listed, isQueued) {
    const state = () => JSON.stringify([listed.status, listed.updated, hasHeardAll]);
    if (!isOpen(listed) && shown === state()) return;
    const [began, heard, asked] = [state(), hasHeardAll, [...slots]];
    const run = await get(runPath(id), {}, signal);
    hasHeardAll &&= !isOpen(run);
    const needsStream = isOpen(run) ? !isQueued : !(hasHeardAll || reply.needsOnlyItsEnd);
    if (needsStream && !isListening) {
      const wasOver = !isOpen(run);
      const stopped = (isWhole) => {
        [isListening, hasHeardAll] = [false, isWhole && wasOver];
        if (isWhole) refresh();
      };
      listen().then(
        () => stopped(true),
        () => stopped(false),
      );
    }
    await questions.show(run.questions);
    for (const [question, slot] of asked) if (!slot.firstChild) slot.append(verdict(id, question));
    if (run.status === "completed" && (heard || reply.needsOnlyItsEnd) && !hasEnded) {
      hasEnded = true;
      reply.end(run.result);
    }
    redraw(foot, [run.status, run.error, run.problem, isQueued], () => footing(run, isQueued));
    node.dataset.status = run.status;
    shown = isOpen(run) || (needsStream && !heard) ? null : began;
  }

  const node = h("li.turn", null, h("p.said.asked", null, input), list, foot);
  return { node, update, moved: questions.moved };
}
