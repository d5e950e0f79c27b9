// A form that sends its fields once at a time, and shows a refusal where it belongs.

import { h } from "./dom.js";
import { Unreadable } from "./fields.js";

/**
 * `inputs` are what `fields` gave, by the key of the request's body that they fill, or "" for the
 * body itself. `send(submitter)` makes the request. What was typed stays if that fails.
 */
export function form(inputs, buttons, send) {
  const problem = h("p.error", { role: "alert", hidden: true });
  const parts = Object.values(inputs).map((input) => input.node);
  const node = h(
    "form.form",
    { novalidate: true },
    parts,
    problem,
    h("div.actions", null, buttons),
  );

  function explain(error) {
    const unplaced = (error.fields ?? []).filter(({ loc: [, key, ...path], msg }) =>
      key in inputs ? !inputs[key].blame(path, msg) : !inputs[""]?.blame([key, ...path], msg),
    );
    const lines = unplaced.map(({ loc, msg }) => `${loc.slice(1).join(".")}: ${msg}`);
    if (!error.fields?.length && !(error instanceof Unreadable)) lines.push(error.message);
    [problem.textContent, problem.hidden] = [lines.join("\n"), !lines.length];
    node.querySelector("[aria-invalid=true]")?.focus();
  }

  node.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (node.ariaBusy) return;
    for (const error of node.querySelectorAll(".error")) error.hidden = true;
    for (const input of node.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
    node.ariaBusy = "true";
    await send(event.submitter).catch(explain);
    node.ariaBusy = null;
  });
  node.addEventListener("keydown", (event) => {
    const isPlainText = event.target.matches("textarea:not(.code)") && !event.shiftKey;
    const sends = isPlainText || event.ctrlKey || event.metaKey;
    if (event.key !== "Enter" || event.isComposing || !sends) return;
    event.preventDefault();
    node.requestSubmit();
  });
  return node;
}
