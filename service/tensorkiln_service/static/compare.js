// Two builds side by side: ?a=JOB&b=JOB.
import { at } from "./address.js";
import { get, guarded } from "./api.js";
import { $, counted, duration, fill, h, size, table } from "./elements.js";
import "./project.js";

const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
const card = (title, content) => content && h("section", { class: "card" }, h("h2", {}, title), h("div", { class: "scroll" }, content));
const sizes = (object) => Object.entries(object ?? {}).map(([name, value]) => `${name}: ${value}`).join("; ") || "-";

// For each figure here, less is better.
function change(a, b, isMeaningful = true) {
  if (!a || !b || !isMeaningful) return "";
  const percent = Math.round((b / a - 1) * 100);
  const tone = percent <= -3 ? "ok" : percent >= 3 ? "error" : "";
  return h("span", { class: `change ${tone}` }, `${percent > 0 ? "+" : ""}${percent}%`);
}

const FACTS = {
  Job: ({ job }) => h("a", { href: at(`/jobs/${job.id}`) }, job.name),
  Model: ({ model }) => model.sha256.slice(0, 12),
  Labels: ({ job }) => sizes(job.labels),
  Status: ({ job }) => job.status,
  Target: ({ job }) => job.target,
  Precision: ({ job }) => job.spec.precision,
  "Sample inputs": ({ job }) => job.inputs?.slice(7, 19) ?? "-",
  "Calibration samples": ({ job }) => job.calibration?.slice(7, 19) ?? "-",
  Weights: ({ job }) => job.spec.weights,
  "Vendor libraries": ({ job }) => (job.spec.libraries ? "allowed" : "-"),
  "Size limits": ({ job }) => sizes(Object.fromEntries(Object.entries(job.spec.dims).map(([name, d]) => [name, [d.min, d.typical, d.max].join(":")]))),
  Shapes: ({ signature }) => sizes(Object.fromEntries(signature?.inputs.map((input) => [input.name, input.shape?.join("×")]) ?? [])),
  Tuning: ({ tuning }) => `${counted(tuning.trials, "trial")}, ${counted(tuning.reused, "kernel")} from records`,
  Verification: ({ verification }) => verification.status.replace("_", " "),
  "Timed on": ({ latency }) => (latency ? [latency.device, sizes(latency.dims)].filter((part) => part !== "-").join(", ") : "-"),
};
const FIGURES = {
  Latency: [({ latency }) => latency && latency.median_ms / 1e3, duration],
  "Library and weights": [({ files }) => total(files.filter(({ name }) => /\.(so|safetensors)$/.test(name)).map((file) => file.size)) || null, size],
  Workspace: [({ memory }) => memory.workspace_bytes, size],
  "Kernel launches": [({ kernels }) => total(kernels.map((kernel) => kernel.calls)), String],
  "Build time": [({ stages }) => total(stages.map((stage) => stage.seconds)), duration],
};

// Kernels go together if they share a node of the model, as two builds may fuse and name them differently.
function groupsOf(builds) {
  const groupOf = new Map();
  builds.forEach(({ kernels }, side) => kernels.forEach((kernel) => {
    const keys = kernel.nodes.length ? kernel.nodes : [`\0${kernel.name}`];
    const joined = [...new Set(keys.map((key) => groupOf.get(key)).filter(Boolean))];
    const group = { keys: [...new Set([...keys, ...joined.flatMap((each) => each.keys)])], members: [{ kernel, side }, ...joined.flatMap((each) => each.members)] };
    for (const key of group.keys) groupOf.set(key, group);
  }));
  return [...new Set(groupOf.values())];
}

function kernelRows(builds, differ) {
  return groupsOf(builds)
    .map(({ keys, members }) => {
      const sides = [0, 1].map((side) => members.filter((each) => each.side === side).map((each) => each.kernel));
      const times = sides.map((kernels) => total(kernels.map((kernel) => (kernel.time_us * kernel.calls) / 1e6)) || null);
      const sources = sides.map((kernels) => [...new Set(kernels.map((kernel) => kernel.source))].sort().join(", "));
      const nodes = keys.slice(0, 4).join(", ").replace("\0", "") + (keys.length > 4 ? ` and ${keys.length - 4} more` : "");
      return { times, cells: [nodes, [...new Set(sources.filter(Boolean))].join(" → "), ...times.map(duration), change(...times, differ)] };
    })
    .sort((a, b) => Math.max(...b.times) - Math.max(...a.times))
    .map(({ cells }) => cells);
}

function factRow([name, read], builds) {
  const [a, b] = builds.map(read);
  return [name, a, typeof a === "string" && a !== b ? h("b", {}, b) : b];
}

guarded(async () => {
  const query = new URLSearchParams(location.search);
  if (!query.has("a") || !query.has("b")) return;
  const builds = await Promise.all(["a", "b"].map(async (side) => {
    const path = `/v1/jobs/${encodeURIComponent(query.get(side))}`;
    return { job: await get(path), files: await get(`${path}/files`), ...(await get(`${path}/report`)) };
  }));
  const [a, b] = builds.map(({ job }) => job), speed = await get(`/v1/jobs/${b.id}/speed?baseline=${a.id}`);
  const differ = speed.outcome === "faster" || speed.outcome === "slower";
  $("summary").textContent = `B (${b.name} for ${b.target}) beside the baseline, A (${a.name} for ${a.target}). ${speed.reason}`;
  const sides = [["A", "number"], ["B", "number"], ["Change", "number"]];
  fill($("tables"),
    card("What was built", table([["", "soft"], "A", "B"], Object.entries(FACTS).map((fact) => factRow(fact, builds)))),
    card("Figures", table([["", "soft"], ...sides], Object.entries(FIGURES).map(([name, [read, spell]]) =>
      [name, ...builds.map(read).map((value) => spell(value)), change(...builds.map(read), name !== "Latency" || differ)]))),
    card("Time by kernel", table([["Nodes", "mono"], ["Schedule", "soft wide"], ...sides], kernelRows(builds, differ))));
})();
