// The form's files: which is which, their upload, and a first look at the model.
import { post, upload } from "./api.js";
import { $, counted, fill, notice, size } from "./elements.js";
import { forForm } from "./form-words.js";
import { within } from "./project.js";
import { change, isLowered, request } from "./request.js";
import { showSignature } from "./signature.js";

const isOnnx = ({ name }) => /\.onnx$/i.test(name);
const isSamples = ({ name }) => /\.np[yz]$/i.test(name);
// The files chosen on this page: the model's, with its graph first, and those of both kinds of samples.
let chosen = [], samples = [], calibration = [];
// For each of them, its upload.
const uploads = new Map();
let reading = Promise.resolve(), lacking = "";

function store(file) {
  if (!uploads.has(file)) {
    const stop = new AbortController();
    const onProgress = (part) => {
      if (!chosen.includes(file)) return;
      $("upload").value = part;
      $("model-facts").textContent = `Uploading ${file.name}, ${size(file.size)}: ${Math.round(part * 100)}%`;
    };
    const digest = upload(within("/v1/blobs", {}, request.project), file, onProgress, stop.signal);
    digest.catch(() => uploads.delete(file));
    uploads.set(file, { digest, stop });
  }
  return uploads.get(file).digest;
}

async function storeModel() {
  if (!chosen.length) return request.model.stored;
  const [graph, ...data] = chosen, stored = { model: await store(graph), model_data: {} };
  for (const file of data) stored.model_data[file.name] = await store(file);
  return stored;
}

async function read(mine) {
  const isCurrent = () => request.model === mine, say = (text) => ($("model-facts").textContent = text);
  for (const id of ["model-problem", "submit-problem"]) fill($(id));
  [$("upload").hidden, lacking] = [false, ""];
  showSignature(null);
  try {
    mine.stored = await storeModel();
    if (!isCurrent()) return;
    change();
    $("upload").value = 1;
    say("Reading the model…");
    const found = await post(within("/v1/inspect", {}, request.project), { ...mine.stored, name: mine.name });
    if (!isCurrent()) return;
    const format = { onnx: "ONNX", pt2: "torch.export" }[found.model.format];
    const support = found.unsupported.length ? "some operators are not supported" : "no unsupported operator";
    say([format, size(found.model.size), counted(found.model.nodes, "node"), support].join(" · "));
    fill($("model-problem"), found.unsupported.map((note) => notice(forForm(note))));
    if (!chosen.length && isOnnx(mine)) mine.dataNames = found.model.data_files;
    showSignature(found);
  } catch (problem) {
    if (!isCurrent()) return;
    lacking = problem.code === "weights_missing" ? problem.detail : "";
    say(lacking ? "Drop or choose its weights files too" : "Drop or choose another file to replace it");
    fill($("model-problem"), notice(forForm(problem), problem.code === "no_worker" ? "warning" : "error"));
  } finally {
    if (isCurrent()) $("upload").hidden = true;
  }
}

export const readModel = () => (reading = read(request.model));

// Files that are no model add to the ONNX file that is there. A model replaces all its files, as
// weights of an earlier export would give wrong results.
function takeModel(files) {
  const isWeights = ({ name }) => /[._]data$/i.test(name) || lacking.includes(name) || request.model.dataNames.includes(name);
  const adds = chosen.some(isOnnx) && !files.some(isOnnx) && (files.some(isWeights) || (lacking && files.length > 1));
  const all = adds ? [...chosen.filter((old) => !files.some(({ name }) => name === old.name)), ...files] : files;
  if (all.length > 1 && all.filter(isOnnx).length !== 1) {
    const fix = "Choose one model. An .onnx file may come with the files that hold its weights.";
    return fill($("model-problem"), notice({ detail: `These ${all.length} files are not one model.`, fix }));
  }
  for (const old of chosen) if (!all.includes(old)) uploads.get(old)?.stop.abort();
  chosen = all.toSorted((a, b) => isOnnx(b) - isOnnx(a));
  change({ model: { name: chosen[0].name, dataNames: chosen.slice(1).map(({ name }) => name), stored: null } });
  readModel();
}

export function takeSamples(files) {
  const mine = files.length ? { names: files.map(({ name }) => name), digests: null } : null;
  samples = files;
  change({ samples: mine });
  // Compile uploads them again, and says why if that fails too.
  if (mine) Promise.all(files.map(store)).then((digests) => ((mine.digests = digests), change()), () => {});
}

export function takeCalibration(files) {
  const mine = files.length ? { name: files[0].name, digest: null } : null;
  calibration = files;
  change({ calibration: mine });
  if (mine) store(files[0]).then((digest) => ((mine.digest = digest), change()), () => {});
}

async function storeCalibration() {
  if (!isLowered()) return undefined;
  return calibration.length ? store(calibration[0]) : request.calibration?.digest;
}

export function takeFiles(files) {
  const others = files.filter((file) => !isSamples(file));
  if (others.length < files.length) takeSamples(files.filter(isSamples));
  if (others.length) takeModel(others);
}

// A browser refuses to read a file that has changed since it was chosen.
async function checkUnchanged(file) {
  await file.slice(0, 1).arrayBuffer().catch(({ name }) => {
    if (name === "NotReadableError") throw { detail: `${file.name} has changed since you chose it.`, fix: "Choose it again." };
  });
}

// Calls `send` with the part of a job's request that names the files.
export async function withFiles(send) {
  await Promise.all([...chosen, ...samples, ...calibration].map(checkUnchanged));
  if (request.shapes.size || request.dims.size) await reading; // It drops those that no longer suit.
  const attempt = async () => {
    const [inputs, ...more] = samples.length ? await Promise.all(samples.map(store)) : request.samples?.digests ?? [];
    return send({ ...(await storeModel()), inputs, more_inputs: more, calibration: await storeCalibration() });
  };
  // The service drops an upload that no job has used for some minutes.
  const isGone = (problem) => problem.code === "blob_missing";
  return attempt()
    .catch((problem) => (isGone(problem) ? (uploads.clear(), attempt()) : Promise.reject(problem)))
    .catch((problem) => Promise.reject(isGone(problem) ? { detail: "The service no longer has these files.", fix: "Choose them again." } : problem));
}
