// The state tab: the store as each step left it, with that step's events.

import { fork } from "./actions.js";
import { get, viewPath } from "./api.js";
import { badge, button, h, redraw } from "./dom.js";
import { count, duration } from "./format.js";
import { adjust, route } from "./route.js";
import { changes, traceback, tree } from "./value.js";

function sections({ step, state, changes: made, traceback: failure, took, sent }, memory) {
  const keys = state.map(([name, value]) => tree(value, { name, open: 2, memory }));
  const events = (title, list) =>
    list.length > 0 && [
      h("h3", null, title),
      list.map((event, at) => tree(event, { open: +(list.length < 4), memory, path: title + at })),
    ];
  return [
    h(
      "div.heading",
      null,
      h("h2", null, step.step),
      badge(step.status),
      step.seconds !== null && h("span.note", null, duration(step.seconds)),
    ),
    traceback(failure),
    h("h3", null, "What it changed"),
    made.total ? changes(made, memory) : h("p.note", null, "Nothing."),
    h("h3", null, step.seconds === null ? "State now" : "State after it"),
    keys.length ? h("div.store", null, keys) : h("p.note", null, "The store is empty."),
    events("Took", took),
    events("Sent", sent),
  ];
}

export function stateTab(id, signal) {
  let shown;
  const memory = new Map();
  const onchange = (event) => event.target.reportValidity() && adjust({ step: event.target.value });
  const number = h("input", {
    type: "number",
    min: 1,
    required: true,
    "aria-label": "Step number",
    onchange,
  });
  const slider = h("input", { type: "range", min: 1, "aria-label": "Step", oninput: onchange });
  const forking = button("Fork here", () =>
    fork(id, shown.step.number, shown.step.seconds === null || shown.step.number === shown.total),
  );
  const [total, body] = [h("span.note"), h("div.scroller.state")];
  return {
    node: h("div.tab", null, h("div.options", null, number, total, slider, forking), body),
    async look(run) {
      const { step } = route();
      forking.hidden = Boolean(run.parent);
      shown = await get(viewPath(id, "state"), { step }, signal);
      total.textContent = `of ${count(shown.total)}`;
      for (const input of [number, slider]) {
        input.max = shown.total;
        if (input !== document.activeElement) input.value = shown.step.number;
      }
      redraw(body, { ...shown, total: null }, (data) => sections(data, memory));
    },
  };
}
