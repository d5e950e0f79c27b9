// A workflow's graph, drawn where the server placed its parts.

import { svg } from "./dom.js";

const ARROW = 7;
const MARGIN = 10;
const SMALLEST = 0.65; // a graph that would have to shrink more to fit is scrolled instead
const SQUEEZE = 0.8; // of the distance between rows, so that a usual graph fits on the screen

function edge({ points, style, is_faint }, heightAt) {
  const path = points.map(([x, y]) => [x, heightAt(y)]);
  const [x, tip] = path.pop();
  const base = tip > path[0][1] ? tip - ARROW : tip + ARROW;
  const curves = [...path.slice(1), [x, base]].map(([x1, y1], index) => {
    const [x0, y0] = path[index];
    return `C${x0} ${(y0 + y1) / 2} ${x1} ${(y0 + y1) / 2} ${x1} ${y1}`;
  });
  return svg(
    "g",
    { class: `edge ${style}${is_faint ? " faint" : ""}` },
    svg("path", { class: "line", d: `M${path[0]}${curves.join("")}` }),
    svg("path", { class: "head", d: `M${x} ${tip}L${x - 4.5} ${base}h9z` }),
  );
}

function node({ kind, name, look, notes, at: [x, y], size: [width, height] }, heightAt) {
  const [middle, lift] = [heightAt(y), notes.length ? 6.5 : 0];
  const rx = kind === "step" ? 6 : 13;
  return svg(
    "g",
    { class: `node ${kind}`, "data-look": look, "data-name": name },
    svg("rect", { x: x - width / 2, y: middle - height / 2, width, height, rx }),
    svg("text", { x, y: middle + 4.5 - lift }, name),
    lift > 0 && svg("text", { class: "notes", x, y: middle + 12 }, notes.join(", ")),
  );
}

export function graph({ nodes, edges }) {
  const rows = [...new Set(nodes.map(({ at }) => at[1]))];
  const heightAt = (y) => {
    const row = rows.reduce((a, b) => (Math.abs(a - y) < Math.abs(b - y) ? a : b));
    return row * SQUEEZE + (y - row);
  };
  const sides = nodes.map(({ at, size }) => at[0] + size[0] / 2);
  const width =
    Math.max(...sides, ...edges.flatMap(({ points }) => points.map(([x]) => x))) + 2 * MARGIN;
  const top = heightAt(Math.min(...rows)) - 3 * MARGIN;
  const height = heightAt(Math.max(...rows)) + 3 * MARGIN - top;
  const steps = nodes.filter(({ kind }) => kind === "step");
  const label = `Steps: ${steps.map(({ name, notes }) => [name, ...notes].join(" ")).join("; ")}`;
  const picture = svg(
    "svg",
    {
      class: "graph",
      role: "img",
      "aria-label": label,
      viewBox: [-MARGIN, top, width, height].join(" "),
    },
    edges.toSorted((a, b) => b.is_faint - a.is_faint).map((each) => edge(each, heightAt)),
    nodes.map((each) => node(each, heightAt)),
  );
  Object.assign(picture.style, {
    maxWidth: `${width}px`,
    maxHeight: `${height}px`,
    minWidth: `${width * SMALLEST}px`,
    minHeight: `${height * SMALLEST}px`,
  });
  return picture;
}
