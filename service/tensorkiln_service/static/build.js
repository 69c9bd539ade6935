// The form. Each control changes the request, and is drawn from it. `?from=JOB` starts from a job.
import { at } from "./address.js";
import { get, guarded, post, session } from "./api.js";
import { asCli, asCurl } from "./commands.js";
import { $ } from "./elements.js";
import { forForm } from "./form-words.js";
import { readModel, takeCalibration, takeFiles, takeSamples, withFiles } from "./model-files.js";
import { within } from "./project.js";
import { CHOICES, SWITCHES, USUAL_SECONDS, change, check, isLowered, isRestored, labelsOf, onChange, request, specOf, startFrom } from "./request.js";
import { showSignature } from "./signature.js";
import { offerTargets } from "./target-list.js";

const BUDGET = ["seconds", "trials", "workers"];
const LOWERING = ["metric", "limit", "keep_precision"];
const FIELDS = ["target", "mode", "labels", ...BUDGET, ...LOWERING, ...Object.keys(CHOICES), ...SWITCHES];
const property = (field) => (SWITCHES.includes(field) ? "checked" : "value");

function draw() {
  const { model, samples, project } = request;
  for (const field of FIELDS) if ($(field)[property(field)] !== request[field]) $(field)[property(field)] = request[field];
  for (const field of BUDGET) $(field).parentElement.hidden = $(field).disabled = request.mode !== "tune";
  for (const field of ["calibration", ...LOWERING]) {
    $(field).parentElement.hidden = $(field).disabled = !isLowered() || (field === "limit" && !request.metric);
  }
  const calibration = isLowered() ? request.calibration : null;
  $("calibrated").hidden = !calibration;
  $("calibration-name").textContent = calibration?.job ? "those of the earlier job" : calibration?.name;
  $("seconds").placeholder = request.trials ? "no limit" : USUAL_SECONDS;
  $("drop").classList.toggle("filled", Boolean(model));
  if (model) $("model-name").textContent = [model.name, ...model.dataNames].join(", ");
  $("samples").hidden = !samples;
  $("samples-name").textContent = samples?.job ? "those of the earlier job" : samples?.names.join(", ");
  $("submit").textContent = project === session.project ? "Compile" : `Compile in ${project}`;
  const shown = {
    name: model?.name ?? "model.onnx", dataNames: model?.dataNames ?? [], samples, calibration, spec: specOf(), labels: labelsOf(),
    project: project !== session.project && project, needsToken: session.tokens,
  };
  $("cli").textContent = asCli(shown);
  $("curl").textContent = asCurl(shown);
}

// Options that are set are never left out of sight.
function unfold() {
  const isSet = request.labels || SWITCHES.some((field) => request[field]);
  $("more").open = Boolean(isSet || ["verify", "weights"].some((field) => request[field] !== CHOICES[field]));
}

async function submit() {
  if (!request.model) {
    $("model").focus();
    throw { detail: "Choose a model first." };
  }
  check();
  const job = await withFiles((files) =>
    post(within("/v1/jobs", {}, request.project), { ...files, name: request.model.name, spec: specOf(), labels: labelsOf() }));
  // The job keeps this blob, so it is still there after Back.
  request.model.stored = { model: job.model };
  change();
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

function onFiles(input, take) {
  input.onchange = () => {
    const files = [...input.files];
    input.value = ""; // Or choosing the same file again, after a new export, would go unnoticed.
    if (files.length) take(files);
  };
}

for (const field of FIELDS) $(field).addEventListener("input", () => change({ [field]: $(field)[property(field)] }));
onFiles($("model"), takeFiles);
onFiles($("inputs"), takeSamples);
onFiles($("calibration"), takeCalibration);
$("calibration-remove").onclick = () => takeCalibration([]);
$("samples-remove").onclick = () => takeSamples([]);
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if ([$("inputs"), $("calibration")].includes(event.target) || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") takeFiles([...event.dataTransfer.files]);
  });
}
for (const button of document.querySelectorAll("[data-copy]")) button.onclick = copy;
$("build").onsubmit = async (event) => {
  event.preventDefault();
  $("submit").disabled = true;
  await guarded(() => submit().catch((problem) => Promise.reject(forForm(problem))), "submit-problem")();
  $("submit").disabled = false;
};
onChange(draw);
// What a quick hand gave before this script ran.
for (const field of isRestored ? [] : FIELDS) request[field] = $(field)[property(field)];
showSignature(null);
for (const id of ["model", "inputs", "calibration"]) $(id).onchange();
guarded(async () => {
  const earlier = new URLSearchParams(location.search).get("from");
  if (earlier && !(isRestored && request.model)) startFrom(await get(`/v1/jobs/${encodeURIComponent(earlier)}`));
  if (earlier || isRestored) unfold();
  if (request.model?.stored) readModel();
  offerTargets(await get("/v1/targets"), (target) => change({ target }));
})();
