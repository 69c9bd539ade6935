// The form's request, as a command for a POSIX shell.
import { BASE, at } from "./address.js";

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const line = (words) => (typeof words === "string" ? words : words.map(quoted).join(" "));
// Each line is a list of words, or text that is already written for the shell.
const command = (lines) => lines.filter(Boolean).map(line).join(" \\\n  ");
const pairs = (labels) => Object.entries(labels).map(([key, value]) => `${key}=${value}`);
const authorization = (needsToken) => needsToken && '-H "Authorization: Bearer $TENSORKILN_TOKEN"';

// The user may never have had the samples of an earlier job.
function preamble({ samples, calibration, needsToken }) {
  const fetching = (job, route, name) =>
    job ? `${command([["curl", "-fsS", "-o", name], authorization(needsToken), [at(`/v1/jobs/${job}/${route}`)]])}\n` : "";
  return (needsToken ? "# With your token in TENSORKILN_TOKEN\n" : "")
    + fetching(samples?.job, "inputs", samples?.names[0]) + fetching(calibration?.job, "calibration", calibration?.name);
}

export function asCli(request) {
  const { name, samples, calibration, spec, labels, project } = request, { target, shapes = {}, dims = {}, tuning = {} } = spec;
  // With a comma, an x in a symbol's name is not taken for a separator.
  const spelled = (shape) => (shape.some((size) => /x/.test(size)) ? `${shape.join(",")},` : shape.join("x"));
  const path = (file) => (file.startsWith("-") ? `./${file}` : file);
  return preamble(request) + command([
    ["tensorkiln", "compile", path(name)],
    ["--server", BASE],
    project && ["--project", project],
    ["--target", typeof target === "string" ? target : JSON.stringify(target)],
    ...Object.entries(shapes).map(([input, shape]) => ["--shape", `${input}=${spelled(shape)}`]),
    ...Object.entries(dims).map(([symbol, d]) => ["--dim", `${symbol}=${[d.min, d.typical, d.max].join(":")}`]),
    ...["precision", "verify", "weights"].map((field) => spec[field] && [`--${field}`, spec[field]]),
    calibration && ["--calibration", path(calibration.name)],
    spec.accuracy && ["--accuracy", `${spec.accuracy.metric}=${spec.accuracy.limit}`],
    ...(spec.keep_precision ?? []).map((pattern) => [`--keep-precision=${pattern}`]),
    spec.weight_precision && ["--weight-precision", spec.weight_precision],
    spec.kv_cache && ["--kv-cache", String(spec.kv_cache.max_length)],
    spec.kv_cache?.batch > 1 && ["--kv-batch", String(spec.kv_cache.batch)],
    spec.kv_cache?.precision === "fp16" && ["--kv-precision", "fp16"],
    tuning.seconds && ["--tune", String(tuning.seconds)],
    tuning.trials && ["--trials", String(tuning.trials)],
    tuning.workers && ["--tuning-workers", String(tuning.workers)],
    tuning.mode === "off" && ["--no-records"],
    spec.libraries && ["--libraries"],
    spec.dump_ir && ["--dump-ir"],
    ...(samples?.names ?? []).map((each) => ["--inputs", path(each)]),
    ...pairs(labels).map((label) => ["--label", label]),
  ]);
}

// The answer is the library or the reason why there is none, so it gets its name only on success.
export function asCurl(request) {
  const { name, dataNames, samples, calibration, spec, labels, project, needsToken } = request;
  // curl reads a comma or a semicolon in a file's name as its own syntax, unless it is quoted.
  const file = (path) => (/[,;"\\]/.test(path) ? `@${JSON.stringify(path)}` : `@${path}`);
  const isSeparate = spec.weights === "separate";
  const build = command([
    ["curl", "-sS", "--fail-with-body", "-o", "model.so.part", ...(isSeparate ? ["-D", "-"] : [])],
    ...[name, ...dataNames].map((each) => ["-F", `model=${file(each)}`]),
    ...(samples?.names ?? []).map((each) => ["-F", `inputs=${file(each)}`]),
    calibration && ["-F", `calibration=${file(calibration.name)}`],
    ["--form-string", `spec=${JSON.stringify(spec)}`],
    ...pairs(labels).map((label) => ["--form-string", `label=${label}`]),
    authorization(needsToken),
    [at(project ? `/v1/compile?project=${project}` : "/v1/compile")],
  ]);
  const weights = [
    `job=$(echo "$headers" | grep -i ^tensorkiln-job: | grep -oE '[0-9a-f]{24}') &&\n`,
    command([["curl", "-fsS", "-o", "model.weights.safetensors"], authorization(needsToken), `${quoted(at("/v1/jobs/"))}"$job"/files/weights.safetensors`]),
    " &&\n",
  ];
  return [
    preamble(request),
    isSeparate ? [`if headers=$(${build})\nthen `, weights] : `if ${build}\nthen `,
    "mv model.so.part model.so\nelse cat model.so.part >&2; rm -f model.so.part; false\nfi",
  ].flat(2).join("");
}
