// The form: upload, inspect, edit, submit. `?from=JOB` starts from an earlier job.
import { at } from "./address.js";
import { get, guarded, post, session, upload } from "./api.js";
import { asCli, asCurl } from "./commands.js";
import { $, counted, fill, h, notice, size, table } from "./elements.js";
import { offerTargets } from "./target-list.js";

const CHOICES = { precision: "model", verify: "auto", weights: "embedded" };
const SWITCHES = ["libraries", "dump_ir"];
const BOUNDS = ["min", "typical", "max"];
// `digest` is a promise, so that Compile may be pressed while the file is on its way.
let model = null;

const spell = (shape) => shape?.join(", ") ?? "";
const parse = (text) => text.replace(/[[\]()]/g, "").split(/[\s,×]+|(?<=\d)x(?=\d)/).filter(Boolean)
  .map((word) => (/^\d+$/.test(word) ? Number(word) : word));
const shapeOf = (input) => model.shapes.get(input.name) ?? input.shape;

function symbols() {
  return [...new Set(model.inputs.flatMap((input) => shapeOf(input) ?? []).filter((d) => typeof d === "string"))];
}

function readTarget() {
  const text = $("target").value.trim();
  try {
    return text.startsWith("{") ? JSON.parse(text) : text;
  } catch {
    return text; // The service says what is wrong with it.
  }
}

function readRequest() {
  const spec = { target: readTarget() };
  if (model?.shapes.size) spec.shapes = Object.fromEntries(model.shapes);
  const inUse = ([symbol]) => !model.inputs.length || symbols().includes(symbol);
  const dims = [...(model?.dims ?? [])].filter(inUse)
    .map(([symbol, range]) => [symbol, Object.fromEntries(Object.entries(range).filter(([, size]) => size != null))])
    .filter(([, range]) => Object.keys(range).length);
  if (dims.length) spec.dims = Object.fromEntries(dims);
  for (const [field, usual] of Object.entries(CHOICES)) if ($(field).value !== usual) spec[field] = $(field).value;
  for (const field of SWITCHES) if ($(field).checked) spec[field] = true;
  const mode = $("mode").value;
  if (mode === "tune") spec.tuning = { mode, ...model?.tuning, seconds: Number($("seconds").value) || undefined };
  if (mode === "off") spec.tuning = { mode };
  const labels = Object.fromEntries($("labels").value.split(/,(?=\s*[\w./-]+=)/).filter((pair) => pair.trim())
    .map((pair) => pair.trim().match(/([^=]*)=?(.*)/).slice(1)));
  const inputsName = $("inputs").files[0]?.name ?? (model?.samples && "inputs.npz");
  return { name: model?.name ?? "model.onnx", inputsName, spec, labels };
}

function showCommands() {
  $("budget").hidden = $("seconds").disabled = $("mode").value !== "tune";
  $("cli").textContent = asCli(readRequest(), session.tokens);
  $("curl").textContent = asCurl(readRequest(), session.tokens);
}

function showDims() {
  const field = (symbol, bound) => h("input", {
    type: "number", min: bound === "min" ? 0 : 1, placeholder: bound === "typical" ? "auto" : "any",
    "aria-label": `${bound} of ${symbol}`, value: model.dims.get(symbol)?.[bound],
    input: ({ target }) =>
      model.dims.set(symbol, { ...model.dims.get(symbol), [bound]: target.value ? Number(target.value) : null }),
  });
  const rows = symbols().map((symbol) => [symbol, ...BOUNDS.map((bound) => field(symbol, bound))]);
  fill($("dims"), table([["Symbolic size", "mono"], "Smallest", "Typical", "Largest"], rows));
}

function showSignature({ inputs, outputs }) {
  const field = (input) => h("input", {
    class: "mono", "aria-label": `Shape of ${input.name}`, value: spell(shapeOf(input)), spellcheck: "false",
    input: ({ target }) => {
      const shape = parse(target.value);
      if (spell(shape) === spell(parse(spell(input.shape))) || !shape.length) model.shapes.delete(input.name);
      else model.shapes.set(input.name, shape);
      showDims();
    },
  });
  fill($("signature"), table([["", "soft wide"], ["Tensor", "mono"], "Type", ["Shape (a word stays symbolic)", "mono"]], [
    ...inputs.map((input) => ["input", input.name, input.dtype, field(input)]),
    ...outputs.map((output) => ["output", output.name, output.dtype, spell(output.shape)]),
  ]));
  showDims();
}

async function take(next) {
  model?.stop.abort();
  model = { inputs: [], shapes: new Map(), dims: new Map(), stop: new AbortController(), ...next };
  const mine = model, say = (text) => mine === model && ($("model-facts").textContent = text);
  for (const id of ["signature", "dims", "model-problem", "submit-problem"]) fill($(id));
  $("drop").classList.add("filled");
  $("model-name").textContent = mine.name;
  $("upload").hidden = false;
  showCommands();
  try {
    mine.digest ??= upload(mine.file, (part) => {
      $("upload").value = part;
      say(`Uploading ${size(mine.file.size)}: ${Math.round(part * 100)}%`);
    }, mine.stop.signal);
    const digest = await mine.digest;
    $("upload").value = 1;
    say("Reading the model…");
    const found = await post("/v1/inspect", { model: digest, name: mine.name });
    if (mine !== model) return;
    const format = { onnx: "ONNX", pt2: "torch.export" }[found.model.format];
    const support = found.unsupported.length ? "some operators are not supported" : "no unsupported operator";
    say([format, size(found.model.size), counted(found.model.nodes, "node"), support].join(" · "));
    fill($("model-problem"), found.unsupported.map((note) => notice(note)));
    mine.inputs = found.inputs;
    showSignature(found);
    showCommands();
  } catch (problem) {
    say("Drop or choose another file to replace it");
    if (mine === model) fill($("model-problem"), notice(problem, problem.code === "no_worker" ? "warning" : "error"));
  } finally {
    if (mine === model) $("upload").hidden = true;
  }
}

function startFrom({ name, model: digest, inputs, spec, labels }) {
  $("target").value = typeof spec.target === "string" ? spec.target : JSON.stringify(spec.target);
  for (const field of Object.keys(CHOICES)) $(field).value = spec[field];
  for (const field of SWITCHES) $(field).checked = spec[field];
  const { mode, seconds, trials, workers } = spec.tuning;
  $("mode").value = mode;
  if (mode === "tune") $("seconds").value = seconds ?? "";
  $("labels").value = Object.entries(labels).map((pair) => pair.join("=")).join(", ");
  const tuning = { trials: trials ?? undefined, workers: workers > 1 ? workers : undefined };
  const [shapes, dims] = [spec.shapes, spec.dims].map((each) => new Map(Object.entries(each)));
  take({ name, digest, samples: inputs, tuning, shapes, dims });
}

async function submit() {
  if (!model) {
    $("model").focus();
    throw { detail: "Choose a model first." };
  }
  const { name, spec, labels } = readRequest(), samples = $("inputs").files[0];
  const request = { name, spec, labels, inputs: samples ? await upload(samples) : model.samples };
  const send = async () => post("/v1/jobs", { ...request, model: await model.digest });
  const job = await send().catch((problem) => {
    // The service drops an upload that no job has used for some minutes.
    if (!model.file || (problem.code && problem.code !== "blob_missing")) throw problem;
    model.digest = upload(model.file);
    return send();
  });
  location.assign(at(`/jobs/${job.id}`));
}

async function copy({ target }) {
  const text = $(target.dataset.copy);
  getSelection().selectAllChildren(text);
  // There is no clipboard object over plain HTTP.
  await (navigator.clipboard?.writeText(text.textContent) ?? document.execCommand("copy"));
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
}

const takeFile = (file) => file && take({ file, name: file.name });
$("model").onchange = ({ target }) => takeFile(target.files[0]);
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (event.target === $("inputs") || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") takeFile(event.dataTransfer.files[0]);
  });
}
for (const button of document.querySelectorAll("[data-copy]")) button.onclick = copy;
$("build").oninput = showCommands;
$("build").onsubmit = async (event) => {
  event.preventDefault();
  $("submit").disabled = true;
  await guarded(submit, "submit-problem")();
  $("submit").disabled = false;
};
takeFile($("model").files[0]);
showCommands();
guarded(async () => {
  const earlier = new URLSearchParams(location.search).get("from");
  if (earlier) startFrom(await get(`/v1/jobs/${encodeURIComponent(earlier)}`));
  offerTargets(await get("/v1/targets"), showCommands);
})();
