// The form's tables of shapes and of size limits.
import { $, fill, h, table } from "./elements.js";
import { BOUNDS, change, onChange, request } from "./request.js";

// What the model's file says of itself. Until that is known, the tables show what the request has.
let found = null, drawnLimits = null;

const spell = (shape) => shape?.join(", ") ?? "";
const isSymbol = (size) => typeof size === "string" && !["?", "-1", "None", "*"].includes(size);
const inputs = () => found?.inputs ?? [...request.shapes.keys()].map((name) => ({ name, dtype: "", shape: null }));

// An x may part two sizes, as in batchx16, or be a letter, as in max_len. The input's rank decides.
function parse(text, rank) {
  const readings = [/[\s,×]+|(?<=\d)x|x(?=\d+(?:x|$))/, /[\s,×]+/, /[\s,×x]+/]
    .map((parting) => text.replace(/[[\]()"']/g, "").split(parting).filter((word) => word && word !== "x"));
  return (readings.find((words) => words.length === rank) ?? readings[0]).map((word) => (/^\d+$/.test(word) ? Number(word) : word));
}

// The symbols that are left, each with the bounds that the file gives it. A symbol that one input's
// shape fixes or renames is fixed or renamed in all.
function symbols() {
  const changes = new Map(), left = new Map();
  for (const { name, shape } of inputs()) {
    request.shapes.get(name)?.forEach((size, axis) => isSymbol(shape?.[axis]) && changes.set(shape[axis], size));
  }
  for (const { name, shape } of inputs()) {
    const sizes = request.shapes.get(name) ?? shape?.map((size) => changes.get(size) ?? size) ?? [];
    sizes.forEach((size, axis) => isSymbol(size) && left.set(size, found?.dims[shape?.[axis]] ?? left.get(size)));
  }
  if (!found) for (const symbol of request.dims.keys()) left.set(symbol, null);
  return left;
}

function dropUnusedLimits() {
  const left = symbols();
  change({ dims: new Map([...request.dims].filter(([symbol]) => left.has(symbol))) });
}

function drawLimits() {
  const left = symbols(), key = JSON.stringify([...left]);
  if (key === drawnLimits) return;
  drawnLimits = key;
  const field = (symbol, bound, own) => h("input", {
    type: "number", min: bound === "min" ? 0 : 1, "aria-label": `${bound} of ${symbol}`, value: request.dims.get(symbol)?.[bound],
    placeholder: own?.[bound] ?? { min: 1, typical: "auto", max: "any" }[bound],
    input: ({ target }) => {
      request.dims.set(symbol, { ...request.dims.get(symbol), [bound]: target.value ? Number(target.value) : null });
      change();
    },
  });
  const exported = (own) => (own?.min || own?.max) && h("div", { class: "soft small" }, `exported for ${own.min || 1} to ${own.max ?? "any"}`);
  const rows = [...left].map(([symbol, own]) => [[symbol, exported(own) || ""], ...Object.keys(BOUNDS).map((bound) => field(symbol, bound, own))]);
  fill($("dims"), table([["Size limits", "mono"], ...Object.values(BOUNDS)], rows));
}

function shapeField(input) {
  return h("input", {
    class: "mono", "aria-label": `Shape of ${input.name}`, value: spell(request.shapes.get(input.name) ?? input.shape), spellcheck: "false",
    input: ({ target }) => {
      const shape = parse(target.value, input.shape?.length);
      if (!shape.length || [target.value, spell(shape)].includes(spell(input.shape))) request.shapes.delete(input.name);
      else request.shapes.set(input.name, shape);
      dropUnusedLimits();
    },
  });
}

// `inspection` is null while a model is being read. What still suits the new model is kept.
export function showSignature(inspection) {
  [found, drawnLimits] = [inspection, null];
  const suits = ([name, shape]) => inputs().some((each) => each.name === name && (each.shape ?? shape).length === shape.length);
  request.shapes = new Map([...request.shapes].filter(suits));
  fill($("signature"), table([["", "soft wide"], ["Tensor", "mono"], "Type", ["Shape (a word stays symbolic)", "mono"]], [
    ...inputs().map((input) => ["input", input.name, input.dtype, shapeField(input)]),
    ...(found?.outputs ?? []).map((output) => ["output", output.name, output.dtype, spell(output.shape)]),
  ]));
  dropUnusedLimits();
}

onChange(drawLimits);
