// Requests to the server. Every address is relative, so the app may be mounted under any prefix.

import { dialog, h } from "./dom.js";

const TOKEN = `treadle token ${location.pathname}`;

/** A refusal or, with the status 0, no answer. `fields` has what a 422 says of each field. */
export class ApiError extends Error {
  constructor(status, detail) {
    const fields = Array.isArray(detail) ? detail : [];
    super(fields.map((field) => field.msg).join(" ") || detail);
    Object.assign(this, { status, fields });
  }
}

/** JSON.parse, but a whole number too long for a float keeps its digits. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
      ? JSON.rawJSON(context.source)
      : value,
  );

let asking = null;

function askForToken(wasWrong) {
  return (asking ??= new Promise((resolve) => {
    const attributes = { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" };
    const input = h("input", attributes);
    const node = dialog(
      "This server needs a token",
      h(
        "form.form",
        { method: "dialog", onsubmit: () => sessionStorage.setItem(TOKEN, input.value.trim()) },
        h("label.field", null, "Token", input),
        h(
          "p.note",
          null,
          "It is the server's TREADLE_TOKEN, and is kept until this tab is closed.",
        ),
        wasWrong && h("p.error", { role: "alert" }, "That token was refused."),
        h("div.actions", null, h("button.primary", null, "Continue")),
      ),
    );
    node.addEventListener("close", () => resolve((asking = null)));
  }));
}

async function request(path, options) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      if (options.signal?.aborted) throw error;
    });
    const isDown = !response || response.status === 502 || response.status === 504;
    document.getElementById("offline").hidden = !isDown;
    if (isDown) throw new ApiError(0, "The server can't be reached. Try again once it is back.");
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => ({}));
      throw new ApiError(response.status, body.detail ?? `The server answered ${response.status}.`);
    }
    if (token === sessionStorage.getItem(TOKEN)) await askForToken(token !== null);
  }
}

export const runPath = (id, tail = "") => `runs/${encodeURIComponent(id)}${tail}`;

export const viewPath = (id, view) => `inspector/${runPath(id)}/${view}`;

export async function get(path, query = {}, signal = null) {
  const given = new URLSearchParams(
    Object.entries(query).filter(([, value]) => value != null && value !== ""),
  );
  return parse(await (await request(`${path}?${given}`, { signal })).text());
}

export async function post(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await request(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

export const remove = (path) => request(path, { method: "DELETE" });

/** An id for a run or a session. Sent again with the same one, a request starts no second run. */
export const newId = () =>
  [...crypto.getRandomValues(new Uint8Array(6))]
    .map((n) => n.toString(16).padStart(2, "0"))
    .join("");

/** Yield the events of a run and its children, as {id, type, data, child}. EventSource could not send the token. */
export async function* events(id, signal) {
  const response = await request(runPath(id, "/events"), { signal });
  if (response.status === 204) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (rest + read.value).replaceAll("\r", "").split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const field = (name) =>
        block
          .split("\n")
          .find((line) => line.startsWith(name))
          ?.slice(name.length);
      if (field("data:")) yield { id: field("id:")?.trim(), ...parse(field("data:")) };
    }
  }
}
