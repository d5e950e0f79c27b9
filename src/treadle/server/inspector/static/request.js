// What a model call was sent: its settings, system prompt, messages and tools.

import { get, viewPath } from "./api.js";
import { fill, h } from "./dom.js";
import { plural } from "./format.js";
import { fromJson, spelled, tree } from "./value.js";

function message({ role, content, tool_calls = [], tool_id }) {
  const call = ({ tool_name, tool_kwargs }) => tree(fromJson(tool_kwargs, tool_name), { open: 2 });
  return h(
    "li",
    { "data-role": role },
    h("div.note", null, h("b", null, role), tool_id && ` ${tool_id}`),
    content && h("p.said", null, spelled(content)),
    tool_calls.map(call),
  );
}

const tool = ({ tool: name, ...about }) => tree(fromJson(about, name), { open: 0 });

function drawn({ settings, tools, messages }) {
  const facts = Object.entries(settings).filter(([name]) => name !== "schema");
  return [
    h("h3", null, `Sent: ${plural(messages.length, "message")}`),
    h("p.note", null, facts.map(([name, value]) => `${name}: ${value}`).join(" · ")),
    h("ol.messages", null, messages.map(message)),
    tools.length > 0 && [h("h3", null, plural(tools.length, "tool")), tools.map(tool)],
    settings.schema && tree(fromJson(settings.schema), { name: "schema", open: 0 }),
  ];
}

export function request(runId, place) {
  const node = h("section.request", { "aria-label": "Request" }, h("p.note", null, "Loading…"));
  const missing = h("p.note", null, "The treadle that made this call did not keep its request.");
  get(viewPath(runId, "request"), { place }).then(
    ({ request }) => fill(node, request ? drawn(request) : missing),
    (error) => fill(node, h("p.error", null, error.message)),
  );
  return node;
}
