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

function labelled(name, hint, description, input, read) {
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
        blame([], `This is not JSON: ${problem.message}`);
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
  const given = (input, convert) => () => (input.value === "" ? undefined : convert(input.value));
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
    return [schema.format ?? "text", input, given(input, String)];
  }
  const input = h("textarea.code", { rows: 2, spellcheck: "false", placeholder: example });
  return ["JSON", input, given(input, parse)];
}

function field(name, given, root, isRequired, depth) {
  const schema = resolve(given, root);
  let inner;
  if (schema.properties && depth < MAX_DEPTH) {
    inner = fields(schema, root, depth + 1);
    const include = !isRequired && h("input", { type: "checkbox", onchange: () => toggle() });
    const toggle = () => (inner.node.hidden = include && !include.checked);
    toggle();
    const legend = h("legend", null, h("label", null, include, name));
    const node = h("fieldset", null, legend, inner.node);
    return { node, blame: inner.blame, read: () => (inner.node.hidden ? undefined : inner.read()) };
  }
  const [kind, input, read] = control(schema, isRequired);
  const isNeeded = isRequired && !schema.nullable;
  input.ariaRequired = String(isNeeded);
  const hint = [kind, !isNeeded && "optional"].filter(Boolean).join(", ");
  const orNull = () => read() ?? (isRequired && schema.nullable ? null : undefined);
  return labelled(name, hint, schema.description, input, orNull);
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
