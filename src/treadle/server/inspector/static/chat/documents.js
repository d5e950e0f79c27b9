// The served folder: how its indexing stands, and the source of a citation.

import { get, post } from "../api.js";
import { button, fill, h, redraw, svg } from "../dom.js";
import { count, plural } from "../format.js";
import { poll } from "../poll.js";
import { spelled } from "../value.js";
import { placeOf } from "./answer.js";

const pathOf = (name) => `inspector/documents/${encodeURIComponent(name)}`;

function standing({ name, files, progress, problem }) {
  if (problem) return h("p.error", null, `The folder could not be indexed. ${problem}`);
  if (progress) {
    const { done, total, file } = progress;
    const bar = h("progress", { max: total, value: done, "aria-label": "Indexing" });
    return [bar, h("span", null, `Indexing: ${count(done)} of ${plural(total, "file")}. ${file}`)];
  }
  if (files === null)
    return [h("progress", { "aria-label": "Indexing" }), `Looking through ${name}`];
  return files ? `${plural(files, "file")} in ${name}` : `${name} has no file that can be read.`;
}

function skippedFiles([skipped, more = 0]) {
  const line = ({ file, reason, is_partial }) =>
    h("li", null, is_partial && "Part of ", h("b", null, spelled(file)), `: it ${reason}.`);
  const rest = more > 0 && h("li", null, `… and ${count(more)} more, which treadle index lists.`);
  const title = h("summary", null, `${count(skipped.length + more)} skipped`);
  return (
    skipped.length > 0 &&
    h("details", null, title, h("ul", { tabindex: 0 }, skipped.map(line), rest))
  );
}

export function folderStatus(name, signal) {
  const [line, skipped] = [h("div.standing", { role: "status" }), h("div")];
  async function look() {
    const status = await get(pathOf(name), {}, signal);
    redraw(line, { ...status, skipped: null }, standing);
    redraw(skipped, [status.skipped, status.more_skipped], skippedFiles);
    return status.progress || status.files === null ? 400 : 2000;
  }
  poll(look, () => {}, signal); // the thread reports what is wrong with the server
  return h("div.folder.note", null, line, skipped);
}

function block({ parts, columns, rows }) {
  if (parts) {
    const [before, quoted, after] = parts.map((text) => spelled(text));
    return h("p.said", null, before, quoted && h("mark", null, quoted), after);
  }
  const row = ([cells, isQuoted]) =>
    h(
      "tr",
      { class: isQuoted && "quoted" },
      cells.map((cell) => h("td", null, isQuoted && cell ? h("mark", null, cell) : cell)),
    );
  const head = h(
    "thead",
    null,
    h(
      "tr",
      null,
      columns.map((name) => h("th", null, name)),
    ),
  );
  return h("div.rows", { tabindex: 0 }, h("table", null, head, h("tbody", null, rows.map(row))));
}

async function drawn({ blocks, picture, marks, has_changed }, cited) {
  const quote = h("blockquote.said", null, spelled(cited.quote));
  if (has_changed)
    return [h("p.note", null, "The file has changed, and no longer says this."), quote];
  if (!picture) return blocks.map(block);
  const image = h("img", { src: picture, alt: placeOf(cited) });
  await image.decode();
  const outlines = marks.map((corners) => svg("polygon", { points: corners.join(" ") }));
  const over = svg(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
    svg("g", { class: "marks" }, outlines),
  );
  const text = h(
    "details",
    { open: !marks.length },
    h("summary.note", null, "As text"),
    blocks.map(block),
  );
  return [h("div.sheet", null, image, over), text];
}

/** The panel beside the thread. `open` shows a citation in it. */
export function sourcePanel(name) {
  const [title, body] = [h("h2"), h("div.scroller.stack", { tabindex: 0 })];
  let shown, opener;
  const close = () => {
    [node.hidden, shown] = [true, null];
    opener?.focus();
  };
  const onkeydown = (event) => event.key === "Escape" && close();
  const head = h("div.head", null, title, button("Close", close, { class: "small" }));
  const node = h("aside.source", { "aria-label": "Source", hidden: true, onkeydown }, head, body);

  async function open(cited) {
    [shown, opener, node.hidden] = [cited, document.activeElement, false];
    fill(title, placeOf(cited));
    fill(body, h("p.note", null, "Loading…")).focus();
    const content = await post(`${pathOf(name)}/source`, cited)
      .then((source) => drawn(source, cited))
      .catch((error) => h("p.error", { role: "alert" }, error.message));
    if (shown !== cited) return;
    fill(body, content).querySelector("polygon, mark")?.scrollIntoView({ block: "center" });
  }

  return { node, open };
}
