// Inputs made from a JSON schema. Each is {node, read, blame}: `read` gives its value, or undefined
// if it was left empty, and `blame(path, message)` shows an error at the input that `path` names.

import { parse } from "./api.js";
import { h } from "./dom.js";

const MAX_DEPTH = 4; // a schema may refer to itself
let made = 0;

/** An input's text can't be read. The input itself says why. */
export class Unreadable extends Error {}

/** A schema with its reference followed, and an optional type or a union as its simplest form. */
function resolve(schema, root) {
  const { $ref, anyOf, ...own } = schema;
  if ($ref)
    return {
      ...resolve(root.$defs?.[$ref.split("/").pop()] ?? {}, root),
      description: null,
      ...own,
    };
  if (!anyOf) return own;
  const choices = anyOf.map((each) => resolve(each, root)).filter(({ type }) => type !== "null");
  const isText = ({ type, enum: values }) => type === "string" && !values;
  const takesNumbers = choices.some(({ type }) => type === "integer");
  const choice = choices.length === 1 ? choices[0] : !takesNumbers && choices.find(isText);
  return { ...choice, ...own, nullable: choices.length < anyOf.length };
}

function labelled(name, hint, description, input, read, extra) {
  const id = `field-${++made}`;
  const error = h("p.error", { id: `${id}-error`, hidden: true });
  input.id = id;
  input.setAttribute("aria-describedby", `${id}-error ${id}-about`);
  const blame = (path, message) => {
    const line = path.length ? `${path.join(".")}: ${message}` : message;
    error.textContent = error.hidden ? line : `${error.textContent}\n${line}`;
    [error.hidden, input.ariaInvalid] = [false, "true"];
    return true;
  };
  const node = h(
    "div.field",
    null,
    h("div", null, h("label", { for: id }, name), h("span.note", null, ` ${hint}`)),
    input,
    extra,
    description && h("p.note", { id: `${id}-about` }, description),
    error,
  );
  return {
    node,
    blame,
    read() {
      try {
        return read();
      } catch (problem) {
        const isOurs = problem instanceof Unreadable;
        blame([], isOurs ? problem.message : `This is not JSON: ${problem.message}`);
        throw new Unreadable();
      }
    },
  };
}

function choice(values, preset) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const options = values.map((value) => h("option", { selected: value === preset }, text(value)));
  const blank = !values.includes(preset);
  const input = h("select", null, blank && h("option"), options);
  return [input, () => values[input.selectedIndex - blank]];
}

function control(schema, isRequired) {
  const { type, default: preset } = schema;
  const values = schema.enum ?? ("const" in schema ? [schema.const] : null);
  if (values) return ["choice", ...choice(values, values.length > 1 ? preset : values[0])];
  if (type === "boolean" && (schema.nullable || !(isRequired || "default" in schema))) {
    return [type, ...choice([true, false], preset)];
  }
  if (type === "boolean") {
    const box = h("input", { type: "checkbox", checked: preset === true });
    return [type, box, () => box.checked];
  }
  const example = preset == null ? { array: "[]", object: "{}" }[type] : JSON.stringify(preset);
  const given = (input, convert) => () => {
    if (input.validity.badInput) throw new Unreadable("There is no such date.");
    if (input.value === "" && schema.isNeverEmpty) throw new Unreadable("Type an answer first.");
    return input.value === "" ? undefined : convert(input.value);
  };
  if (type === "integer" || type === "number") {
    const input = h("input", { inputmode: "decimal", placeholder: example });
    const isNumber = (text) => /^-?(0|[1-9]\d*)(\.\d+)?$/.test(text);
    return [type, input, given(input, (text) => (isNumber(text) ? parse(text) : text))];
  }
  if (type === "string") {
    const attributes = {
      placeholder: preset,
      type: { password: "password", date: "date" }[schema.format],
    };
    const input = schema.format
      ? h("input", attributes)
      : h("textarea", { rows: 1, placeholder: preset });
    if (schema.format === "date") input.value = preset ?? ""; // it shows no placeholder
    return [schema.format ?? "text", input, given(input, String)];
  }
  const input = h("textarea.code", { rows: 2, spellcheck: "false", placeholder: example });
  return ["JSON", input, given(input, parse)];
}

/** A box to tick for None, where leaving the field empty gives some other default. */
function noneBox(schema, isRequired, onchange) {
  if (isRequired || !schema.nullable || schema.default === null) return [];
  const box = h("input", { type: "checkbox", onchange: () => onchange(box.checked) });
  return [h("label.note.none", null, box, "None"), box];
}

function group(name, schema, root, isRequired, depth) {
  // The defaults of the whole come before those of its parts, and are sent for a part left empty.
  const preset = schema.default ?? {};
  const parts = Object.entries(schema.properties).map(([key, part]) => [
    key,
    key in preset ? { ...part, default: preset[key] } : part,
  ]);
  const inner = fields({ ...schema, properties: Object.fromEntries(parts) }, root, depth + 1);
  const include = !isRequired && h("input", { type: "checkbox", onchange: () => toggle() });
  const [none, box] = noneBox(schema, isRequired, () => toggle());
  const toggle = () => (inner.node.hidden = box?.checked || (include && !include.checked));
  toggle();
  const usual = schema.default && h("span.note", null, ` default ${JSON.stringify(preset)}`);
  const legend = h("legend", null, h("label", null, include, name), usual, none);
  function read() {
    if (inner.node.hidden) return box?.checked ? null : undefined;
    const typed = Object.entries(inner.read()).filter(([, value]) => value !== undefined);
    return { ...preset, ...Object.fromEntries(typed) };
  }
  return { node: h("fieldset", null, legend, inner.node), blame: inner.blame, read };
}

function field(name, given, root, isRequired, depth) {
  const schema = resolve(given, root);
  if (schema.properties && depth < MAX_DEPTH) return group(name, schema, root, isRequired, depth);
  const [kind, input, read] = control(schema, isRequired);
  const isNeeded = isRequired && !schema.nullable;
  input.ariaRequired = String(isNeeded);
  const hint = [kind, !isNeeded && "optional"].filter(Boolean).join(", ");
  const [none, box] = noneBox(schema, isRequired, (isNone) => (input.disabled = isNone));
  const orNull = () =>
    box?.checked ? null : (read() ?? (isRequired && schema.nullable ? null : undefined));
  return labelled(name, hint, schema.description, input, orNull, none);
}

/** The inputs for an object. One that declares no fields is written as JSON. */
export function fields(schema, root = schema, depth = 0) {
  const { properties = {}, required = [] } = schema.$ref ? resolve(schema, root) : schema;
  const parts = new Map(
    Object.entries(properties).map(([name, part]) => [
      name,
      field(name, part, root, required.includes(name), depth),
    ]),
  );
  if (!parts.size && schema.additionalProperties !== false) {
    const [, input, read] = control({ type: "object" });
    input.rows = 4;
    return labelled("fields", "a JSON object", null, input, () => read() ?? {});
  }
  return {
    node: h(
      "div.fields",
      null,
      [...parts.values()].map(({ node }) => node),
    ),
    read: () => Object.fromEntries([...parts].map(([name, part]) => [name, part.read()])),
    blame: ([name, ...rest], message) => parts.get(name)?.blame(rest, message),
  };
}
