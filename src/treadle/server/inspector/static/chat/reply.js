// An agent's side of a turn: what it says, and the tools that it calls.

import { fill, h } from "../dom.js";
import { fromJson, spelled, tree } from "../value.js";
import { markdown } from "./markdown.js";

const textOf = ({ blocks }) => blocks.flatMap((block) => block.text ?? []).join("\n");

function toolCall({ tool_name, tool_kwargs }, who) {
  const given = Object.entries(tool_kwargs).map(
    ([name, value]) => `${name}=${JSON.stringify(value)}`,
  );
  const line = h(
    "code",
    null,
    who && `${who}: `,
    h("b", null, tool_name),
    spelled(`(${given.join(", ")})`),
  );
  const result = h("p.content");
  const node = h(
    "details.call",
    { "data-status": "running" },
    h("summary", null, line),
    tree(fromJson(tool_kwargs), { name: "arguments", open: 3 }),
    result,
  );
  function end({ content, is_error }) {
    fill(result, content);
    node.dataset.status = is_error ? "failed" : "finished";
  }
  return { node, end };
}

/** `take` is given each event of the run's stream, and `end` its result. */
export function agentReply(list) {
  const [writing, calls] = [new Map(), new Map()]; // by the run, since sub-agents may speak at once
  let last, speaker;

  function bubble(source, agent) {
    if (!writing.has(source)) {
      const isNamed = source || (speaker ?? agent) !== agent;
      const said = markdown();
      const name = isNamed && h("b.note", null, agent);
      said.holder = list.appendChild(
        h(source ? "div.reply.aside" : "div.reply", null, name, said.node),
      );
      writing.set(source, said);
    }
    return writing.get(source);
  }

  const thoughts = new Map();
  function thought(source) {
    if (!thoughts.has(source)) {
      thoughts.set(source, h("p.said.note"));
      list.append(h("details", null, h("summary.note", null, "Reasoning"), thoughts.get(source)));
    }
    return thoughts.get(source);
  }

  function take({ type, data, child }) {
    const [source, agent] = [child?.run_id ?? "", data.current_agent_name];
    if (type === "AgentStream" && data.thinking_delta) thought(source).append(data.thinking_delta);
    else if (type === "AgentStream" && data.delta) {
      const said = bubble(source, agent);
      said.set((data.offset ? said.text : "") + data.delta);
    } else if (type === "AgentOutput") {
      const [said, text] = [bubble(source, agent), textOf(data.response)];
      if (text) said.set(text);
      else said.holder.remove();
      writing.delete(source);
      thoughts.delete(source);
      if (!source) [last, speaker] = [text, text ? agent : (speaker ?? agent)];
    } else if (type === "ToolCall") {
      calls.set(source + data.tool_id, toolCall(data, source && agent));
      list.append(calls.get(source + data.tool_id).node);
    } else if (type === "ToolCallResult") calls.get(source + data.tool_id)?.end(data.tool_output);
  }

  function end(result) {
    const text = typeof result === "string" ? result : result?.text;
    if (typeof text !== "string") list.append(tree(fromJson(result), { open: 2 }));
    else if (text !== last) bubble("", speaker).set(text);
  }

  return { take, end };
}
