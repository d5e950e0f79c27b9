// The research team's side of a turn: its work, its draft, and the answer with its citations.

import { button, fill, h } from "../dom.js";
import { spelled } from "../value.js";

export const placeOf = ({ file, part, page, ocr }) =>
  [file, part, page && `page ${page}`].filter(Boolean).join(", ") + (ocr ? " (OCR)" : "");

function doing({ type, data }) {
  if (type === "Summarizing") return `Reading ${data.source} (${data.n} of ${data.total})`;
  if (type === "ToolCallResult" && data.tool_name.includes("search"))
    return "Reading what was found";
  if (type !== "ToolCall") return null;
  if (data.tool_name.includes("search"))
    return `Searching for “${Object.values(data.tool_kwargs)[0]}”`;
  return { handoff: "Writing the answer", overview: "Going through the documents" }[data.tool_name];
}

function sources(title, citations, open) {
  const item = (cited) =>
    h(
      "li",
      null,
      button(
        [
          h("span.cite", null, cited.n),
          h("b", null, placeOf(cited)),
          h("span.quote", null, spelled(cited.quote)),
        ],
        () => open(cited),
      ),
    );
  return citations.length > 0 && [h("h3", null, title), h("ol.sources", null, citations.map(item))];
}

/** `take` is given each event of the run's stream, and `end` its report. `open` shows a citation. */
export function citedAnswer(list, open) {
  const work = list.appendChild(h("ol.work", { "aria-label": "Progress" }));
  const draft = list.appendChild(
    h("p.said.draft", { title: "A draft, which is yet to be checked" }),
  );
  let isDrafting = false;

  function take(event) {
    const line = doing(event);
    if (line && line !== work.lastChild?.textContent) work.append(h("li", null, line));
    if (work.children.length > 5) work.firstChild.remove();
    if (event.type === "Drafting")
      draft.textContent = (isDrafting ? draft.textContent : "") + event.data.delta;
    isDrafting = event.type === "Drafting" || (isDrafting && !line);
  }

  function end({ answer, citations, closest, working, omitted, searched_for }) {
    const parts = answer.split(/(?<=\[\d+\])|(?=\[\d+\])/).map((part) => {
      const cited = citations.find(({ n }) => part === `[${n}]`);
      const label = cited && {
        class: "cite",
        "aria-label": `Source ${cited.n}`,
        title: placeOf(cited),
      };
      return cited ? button(cited.n, () => open(cited), label) : spelled(part);
    });
    const folded = (title, content) => h("details", null, h("summary.note", null, title), content);
    fill(
      list,
      searched_for && h("p.note", null, `Taken as: ${searched_for}`),
      h("p.said.answer", null, parts),
      working && [h("h3", null, "Working"), h("pre", { tabindex: 0 }, working)],
      sources("Sources", citations, open),
      sources("The closest passages", closest, open),
      omitted.length > 0 &&
        folded(
          "Left out, as no source supports it",
          omitted.map((text) => h("p.note", null, text)),
        ),
    );
  }

  return { take, end, needsOnlyItsEnd: true };
}
