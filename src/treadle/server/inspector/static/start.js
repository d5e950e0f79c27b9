// The page that starts a run.

import { get, newId, post } from "./api.js";
import { fill, h } from "./dom.js";
import { fields } from "./fields.js";
import { form } from "./form.js";
import { graph } from "./graph.js";
import { poll, reportIn } from "./poll.js";
import { adjust, go, route, runLink } from "./route.js";

const drafts = new Map(); // by workflow and schema, so that a look at a run loses nothing typed

function startForm({ name, input: schema }) {
  const input = fields(schema);
  const naming = fields({ properties: { run_id: { type: "string", format: "name" } } });
  let unanswered = null; // sent again with the same id, a request starts no second run
  return form({ input, "": naming }, h("button.primary", null, "Start"), async () => {
    const given = input.read();
    const text = JSON.stringify(given);
    if (unanswered?.text !== text) unanswered = { text, id: newId() };
    const body = { input: given, run_id: naming.read().run_id ?? unanswered.id };
    const run = await post(`workflows/${encodeURIComponent(name)}/runs`, body);
    unanswered = null;
    naming.node.querySelector("input").value = "";
    go(runLink(run.run_id));
  });
}

export function startPage({ signal }) {
  const select = h("select", { id: "workflow", onchange: () => adjust({ new: select.value }) });
  const problem = h("p.error", { role: "alert", hidden: true });
  const [about, holder, picture] = [h("p.note"), h("div"), h("div.card.picture")];
  let shown;

  async function look() {
    const { workflows } = await get("workflows", {}, signal);
    const chosen = workflows.find(({ name }) => name === route().new) ?? workflows[0];
    const key = JSON.stringify([chosen.name, chosen.input]);
    if (key !== shown) {
      if (!drafts.has(key)) drafts.set(key, startForm(chosen));
      fill(
        select,
        workflows.map(({ name }) => h("option", { selected: name === chosen.name }, name)),
      );
      fill(about, chosen.description?.split("\n\n")[0]);
      fill(holder, drafts.get(key));
      fill(picture, graph(chosen.graph));
      shown = key;
    }
    return 5000;
  }

  const choosing = h("div.field", null, h("label", { for: "workflow" }, "Workflow"), select, about);
  const columns = h("div.columns", null, h("div.card.form", null, choosing, holder), picture);
  return {
    node: h("div.page", null, h("h1", null, "New run"), problem, columns),
    refresh: poll(look, reportIn(problem), signal),
  };
}
