// The shell: the list of runs, beside whichever page the address names.

import { fill, h } from "./dom.js";
import { route } from "./route.js";
import { runPage } from "./run.js";
import { runList } from "./runs.js";
import { startPage } from "./start.js";

const main = document.getElementById("main");
const refreshList = runList(document.getElementById("runs"));
let current = null;

const welcome = () => ({
  node: h(
    "div.empty",
    null,
    h("h1", null, "Choose a run, or start one"),
    h(
      "p",
      null,
      "See its graph, its timeline and its state at each step, and answer its questions.",
    ),
  ),
});

function show() {
  const { run, new: workflow } = route();
  const kind = run ? "run" : workflow === undefined ? "home" : "new";
  if (current?.kind !== kind || current.run !== run) {
    current?.leaving.abort();
    const leaving = new AbortController();
    const make = { run: runPage, new: startPage, home: welcome }[kind];
    current = { kind, run, leaving, ...make({ id: run, signal: leaving.signal, refreshList }) };
    document.body.dataset.page = kind;
    document.title = run ? `${run} · treadle` : "treadle";
    fill(main, current.node).scrollTo(0, 0);
    if (kind !== "home") main.focus();
  } else current.refresh?.();
  refreshList();
}

addEventListener("hashchange", show);
show();
