// Two builds side by side: ?a=JOB&b=JOB.
import { at } from "./address.js";
import { get, guarded } from "./api.js";
import { $, counted, duration, fill, h, size, table } from "./elements.js";
import "./project.js";

const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
const card = (title, content) => content && h("section", { class: "card" }, h("h2", {}, title), h("div", { class: "scroll" }, content));
const sizes = (object) => Object.entries(object ?? {}).map(([name, value]) => `${name}: ${value}`).join("; ") || "-";

// For each figure here, less is better.
function change(a, b) {
  if (!a || !b) return "";
  const percent = Math.round((b / a - 1) * 100);
  const tone = percent <= -3 ? "ok" : percent >= 3 ? "error" : "";
  return h("span", { class: `change ${tone}` }, `${percent > 0 ? "+" : ""}${percent}%`);
}

const FACTS = {
  Job: ({ job }) => h("a", { href: at(`/jobs/${job.id}`) }, job.name),
  Status: ({ job }) => job.status,
  Target: ({ job }) => job.target,
  Precision: ({ job }) => job.spec.precision,
  Shapes: ({ signature }) => sizes(Object.fromEntries(signature?.inputs.map((input) => [input.name, input.shape?.join("×")]) ?? [])),
  Tuning: ({ tuning }) => `${counted(tuning.trials, "trial")}, ${counted(tuning.reused, "kernel")} from records`,
  Verification: ({ verification }) => verification.status.replace("_", " "),
  "Timed on": ({ latency }) => (latency ? [latency.device, sizes(latency.dims)].filter((part) => part !== "-").join(", ") : "-"),
};
const FIGURES = {
  Latency: [({ latency }) => latency && latency.median_ms / 1e3, duration],
  Library: [({ artifact }) => artifact?.size, size],
  Workspace: [({ memory }) => memory.workspace_bytes, size],
  "Kernel launches": [({ kernels }) => total(kernels.map((kernel) => kernel.calls)), String],
  "Build time": [({ stages }) => total(stages.map((stage) => stage.seconds)), duration],
};

function kernelRows(builds) {
  const byName = builds.map(({ kernels }) => new Map(kernels.map((kernel) => [kernel.name, kernel])));
  return [...new Set(byName.flatMap((kernels) => [...kernels.keys()]))]
    .map((name) => {
      const kernels = byName.map((each) => each.get(name));
      return { name, kernels, times: kernels.map((kernel) => kernel?.time_us && (kernel.time_us * kernel.calls) / 1e6) };
    })
    .sort((a, b) => Math.max(...b.times.map((t) => t ?? 0)) - Math.max(...a.times.map((t) => t ?? 0)))
    .map(({ name, kernels, times }) => [
      name, [...new Set(kernels.filter(Boolean).map((kernel) => kernel.source))].join(" → "), ...times.map(duration), change(...times),
    ]);
}

guarded(async () => {
  const query = new URLSearchParams(location.search);
  if (!query.has("a") || !query.has("b")) return;
  const builds = await Promise.all(["a", "b"].map(async (side) => {
    const path = `/v1/jobs/${encodeURIComponent(query.get(side))}`;
    return { job: await get(path), ...(await get(`${path}/report`)) };
  }));
  const [a, b] = builds.map(FIGURES.Latency[0]), [placeA, placeB] = builds.map(FACTS["Timed on"]);
  $("summary").textContent = !a || !b ? "They were not both timed, so their speed cannot be compared."
    : `B is ${Math.max(a / b, b / a).toFixed(2)}× ${b <= a ? "faster" : "slower"} than A${placeA === placeB ? "" : ", on another device or at other sizes"}.`;
  const sides = [["A", "number"], ["B", "number"], ["Change", "number"]];
  fill($("tables"),
    card("What was built", table([["", "soft"], "A", "B"], Object.entries(FACTS).map(([name, read]) => [name, ...builds.map(read)]))),
    card("Figures", table([["", "soft"], ...sides], Object.entries(FIGURES).map(([name, [read, spell]]) =>
      [name, ...builds.map(read).map((value) => spell(value)), change(...builds.map(read))]))),
    card("Time by kernel", table([["Kernel", "mono"], ["Schedule", "soft wide"], ...sides], kernelRows(builds))));
})();
