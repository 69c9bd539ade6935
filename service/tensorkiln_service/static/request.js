// What the form asks for. The controls and both commands are drawn from this, and from nothing else.
import { session } from "./api.js";
import { ALL, project } from "./project.js";

export const CHOICES = { precision: "model", verify: "auto", weights: "embedded" };
export const SWITCHES = ["libraries", "dump_ir"];
export const USUAL_SECONDS = 60;
export const BOUNDS = { min: "Smallest", typical: "Typical", max: "Largest" };

const blank = {
  project: project === ALL ? session.project : project,
  // {name, dataNames, stored}. `stored` names its blobs as a job's request does, once they are there.
  model: null,
  // {names, digests, job}. `job` is the earlier one that they come from.
  samples: null,
  // {name, digest, job}, likewise.
  calibration: null, metric: "", limit: "", keep_precision: "",
  shapes: new Map(), dims: new Map(),
  target: "native", ...CHOICES, libraries: false, dump_ir: false,
  mode: "reuse", seconds: String(USUAL_SECONDS), trials: "", workers: "", labels: "",
};

// It is kept in the page's history entry, so that Back and Reload bring all of it back.
export const isRestored = history.state?.session === session.id;
export const request = isRestored ? history.state.request : blank;
if (!request.model?.stored) request.model = null;
if (!request.samples?.digests) request.samples = null;
if (!request.calibration?.digest) request.calibration = null;
const listeners = [];

export const onChange = (listener) => listeners.push(listener);

export function change(fields = {}) {
  Object.assign(request, fields);
  history.replaceState({ session: session.id, request }, "");
  for (const listener of listeners) listener();
}

export function startFrom({ id, project, name, model, inputs, calibration, spec, labels }) {
  const { mode, seconds, trials, workers } = spec.tuning;
  change({
    project, mode,
    model: { name, dataNames: [], stored: { model } },
    samples: inputs && { names: [`inputs-${id}.npz`], digests: [inputs], job: id },
    calibration: calibration && { name: `calibration-${id}.npz`, digest: calibration, job: id },
    metric: spec.accuracy?.metric ?? "", limit: String(spec.accuracy?.limit ?? ""), keep_precision: spec.keep_precision.join(", "),
    shapes: new Map(Object.entries(spec.shapes)), dims: new Map(Object.entries(spec.dims)),
    target: typeof spec.target === "string" ? spec.target : JSON.stringify(spec.target),
    ...Object.fromEntries([...Object.keys(CHOICES), ...SWITCHES].map((field) => [field, spec[field]])),
    // The form has no controls for these.
    weight_precision: spec.weight_precision, kv_cache: spec.kv_cache, keptFor: model,
    ...(mode === "tune" && { seconds: String(seconds ?? ""), trials: String(trials ?? ""), workers: workers > 1 ? String(workers) : "" }),
    labels: Object.entries(labels).map((pair) => pair.join("=")).join(", "),
  });
}

function readTarget() {
  const text = request.target.trim();
  try {
    return text.startsWith("{") ? JSON.parse(text) : text;
  } catch {
    return text; // The service says what is wrong with it.
  }
}

const given = (object) => Object.fromEntries(Object.entries(object).filter(([, value]) => value != null));

// Otherwise the controls for samples and accuracy are out of sight, and count for nothing.
export const isLowered = () => request.precision !== "model" || (request.weight_precision ?? "model") !== "model";

export function specOf() {
  const spec = { target: readTarget() };
  if (request.shapes.size) spec.shapes = Object.fromEntries(request.shapes);
  const dims = [...request.dims].map(([symbol, range]) => [symbol, given(range)]).filter(([, range]) => Object.keys(range).length);
  if (dims.length) spec.dims = Object.fromEntries(dims);
  for (const [field, usual] of Object.entries(CHOICES)) if (request[field] !== usual) spec[field] = request[field];
  for (const field of SWITCHES) if (request[field]) spec[field] = true;
  const patterns = request.keep_precision.split(",").map((each) => each.trim()).filter(Boolean);
  if (isLowered() && patterns.length) spec.keep_precision = patterns;
  if (isLowered() && request.metric && request.limit) spec.accuracy = { metric: request.metric, limit: Number(request.limit) };
  if (request.keptFor && request.keptFor === request.model?.stored?.model) {
    if (request.weight_precision && request.weight_precision !== "model") spec.weight_precision = request.weight_precision;
    if (request.kv_cache) spec.kv_cache = given(request.kv_cache);
  }
  if (request.mode === "tune") {
    const [seconds, trials, workers] = ["seconds", "trials", "workers"].map((field) => Number(request[field]) || null);
    spec.tuning = given({ mode: "tune", seconds: seconds ?? (trials ? null : USUAL_SECONDS), trials, workers });
  }
  if (request.mode === "off") spec.tuning = { mode: "off" };
  return spec;
}

export const labelsOf = () => Object.fromEntries(
  request.labels.split(/,(?=[^,=]*=)/).filter((pair) => pair.trim())
    .map((pair) => pair.match(/([^=]*)=?(.*)/).slice(1).map((part) => part.trim())));

// Throws what the service would refuse, in the form's own words.
export function check() {
  for (const [key, value] of Object.entries(labelsOf())) {
    if (!/^[a-z0-9][\w./-]{0,62}$/i.test(key)) {
      const fix = "Write team=vision. A name starts with a letter or digit, has up to 63 of them or _ . / - and has no accents or spaces.";
      throw { detail: `In “Labels”, “${key}” cannot be a label's name.`, fix };
    }
    if (value.length > 200 || /[\0-\x1f]/.test(value)) {
      throw { detail: `In “Labels”, the value of “${key}” is too long, or has a tab.`, fix: "Give up to 200 characters." };
    }
  }
  for (const [symbol, range] of request.dims) {
    const sizes = Object.keys(BOUNDS).map((bound) => range[bound]).filter((size) => size != null);
    if (sizes.some((size, index) => size < sizes[index - 1])) {
      throw { detail: `In “Size limits”, the sizes of ${symbol} are out of order.`, fix: "They must not fall from “Smallest” to “Largest”." };
    }
  }
}
