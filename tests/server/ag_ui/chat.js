// Takes one step of a chat with AG-UI's own client, and prints what the client then holds.

import { HttpAgent } from "@ag-ui/client";

const { url, key, threadId, messages, resume } = JSON.parse(process.argv[2]);
const headers = { Authorization: `Bearer ${key}` };
const agent = new HttpAgent({ url, headers, threadId, initialMessages: messages });
const seen = { interrupts: [] };
console.error = console.warn = () => {};
try {
  await agent.runAgent(resume ? { resume } : {}, {
    onRunFinishedEvent: ({ event }) => void (seen.interrupts = event.outcome?.interrupts ?? []),
    onRunErrorEvent: ({ event }) => void (seen.error = event.message),
  });
} catch (error) {
  seen.error = String(error);
}
console.log(JSON.stringify({ ...seen, messages: agent.messages, state: agent.state }));
process.exit(0);
