// The dialogs that cancel and fork a run.

import { post, runPath, viewPath } from "./api.js";
import { button, dialog, h } from "./dom.js";
import { fields } from "./fields.js";
import { form } from "./form.js";
import { go, runLink } from "./route.js";

function confirm(title, note, inputs, submit, send) {
  const buttons = [submit, button("Back", () => node.close(), { autofocus: !inputs[""] })];
  const node = dialog(
    title,
    h("p.note", null, note),
    form(inputs, buttons, () => send().then(() => node.close())),
  );
}

export function cancel(id, refresh) {
  const note = "The run and its child runs end for good. You can still fork it from any step.";
  const submit = h("button.danger", null, "Cancel the run");
  confirm(`Cancel ${id}?`, note, {}, submit, () => post(runPath(id, "/cancel")).then(refresh));
}

export function fork(id, step, isBefore) {
  const body = fields({
    properties: {
      step: { type: "integer", default: step, description: "The step's number in this run." },
      before: { type: "boolean", default: isBefore, description: "Run that step again too." },
      values: { type: "object", description: 'Changes to the state, by path: {"order.price": 90}' },
      run_id: { type: "string", format: "name" },
    },
  });
  const note = "A new run goes on from that step. This one stays as it is.";
  const submit = h("button.primary", null, "Fork");
  let doubted; // the fork about which the reader has been warned
  body.node.addEventListener("input", () => ([doubted, submit.textContent] = [null, "Fork"]));
  confirm(`Fork ${id}`, note, { "": body }, submit, async () => {
    const given = body.read();
    given.step ??= step;
    const { text } = doubted ? {} : await post(viewPath(id, "doubt"), given);
    if (text) {
      [doubted, submit.textContent] = [given, "Fork anyway"];
      throw new Error(text);
    }
    go(runLink((await post(runPath(id, "/fork"), given)).run_id));
  });
}
