// The form's request, as a command for a POSIX shell.
import { BASE, at } from "./address.js";

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const command = (lines) => lines.filter(Boolean).map((words) => words.map(quoted).join(" ")).join(" \\\n  ");
const pairs = (labels) => Object.entries(labels).map(([key, value]) => `${key}=${value}`);

export function asCli({ name, inputsName, spec, labels }, needsToken) {
  const { target, shapes = {}, dims = {}, tuning = {} } = spec;
  // With a comma, an x in a symbol's name is not taken for a separator.
  const spelled = (shape) => (shape.some((size) => /x/.test(size)) ? `${shape.join(",")},` : shape.join("x"));
  return (needsToken ? "# With your token in TENSORKILN_TOKEN\n" : "") + command([
    ["tensorkiln", "compile", name.startsWith("-") ? `./${name}` : name],
    ["--server", BASE],
    ["--target", typeof target === "string" ? target : JSON.stringify(target)],
    ...Object.entries(shapes).map(([input, shape]) => ["--shape", `${input}=${spelled(shape)}`]),
    ...Object.entries(dims).map(([symbol, d]) => ["--dim", `${symbol}=${[d.min, d.typical, d.max].join(":")}`]),
    ...["precision", "verify", "weights"].map((field) => spec[field] && [`--${field}`, spec[field]]),
    tuning.seconds && ["--tune", String(tuning.seconds)],
    tuning.trials && ["--trials", String(tuning.trials)],
    tuning.workers && ["--tuning-workers", String(tuning.workers)],
    tuning.mode === "off" && ["--no-records"],
    spec.libraries && ["--libraries"],
    spec.dump_ir && ["--dump-ir"],
    inputsName && ["--inputs", inputsName],
    ...pairs(labels).map((label) => ["--label", label]),
  ]);
}

export function asCurl({ name, inputsName, spec, labels }, needsToken) {
  // curl reads a comma or a semicolon in a file's name as its own syntax, unless it is quoted.
  const file = (path) => (/[,;"\\]/.test(path) ? `@${JSON.stringify(path)}` : `@${path}`);
  const line = command([
    ["curl", "-fsS", "-o", "model.so"],
    ["-F", `model=${file(name)}`],
    inputsName && ["-F", `inputs=${file(inputsName)}`],
    ["--form-string", `spec=${JSON.stringify(spec)}`],
    ...pairs(labels).map((label) => ["--form-string", `label=${label}`]),
    [at("/v1/compile")],
  ]);
  return line + (needsToken ? ' \\\n  -H "Authorization: Bearer $TENSORKILN_TOKEN"' : "");
}
