// One job: its stages, curve and log as it runs, and then its report.
import { at } from "./address.js";
import { call, get, guarded, post, session } from "./api.js";
import { $, badge, duration, fill, h, labelChips, moment, notice, prose, secondsBetween, statusBadges, table } from "./elements.js";
import { forForm, inFormWords } from "./form-words.js";
import { within } from "./project.js";

const path = `/v1/jobs/${location.pathname.split("/").at(-1)}`;
const isActive = ({ status }) => status === "queued" || status === "running";
const link = (to, text, more = {}) => h("a", { class: "button", href: at(to), ...more }, text);
let began = new Map(), curve = [];

function showHeading(job) {
  document.title = `${job.name} (${job.status}) · TensorKiln`;
  $("name").textContent = job.name;
  fill($("facts"), statusBadges(job), ` for ${job.target} · ${moment(job.created)}`,
    job.project !== session.project && ` · in ${job.project}`, job.cached && " · from the build cache", " ", labelChips(job.labels));
  fill($("waiting"), job.waiting && notice(forForm(job.waiting), "warning"));
  if (job.waits_for && !job.waiting) $("message").textContent = job.waits_for;
}

function showStages(job, event) {
  if (event.status === "queued") [began, curve] = [new Map(), []];
  if (event.stage && !began.has(event.stage)) began.set(event.stage, event.time);
  const tunes = job.spec.tuning.mode === "tune" && !began.has("schedule");
  const assesses = job.calibration || job.spec.accuracy, quantizes = assesses || job.spec.keep_precision.length;
  const stages = [
    "import", quantizes && "quantize", "normalize", "optimize", "legalize", tunes ? "tune" : "schedule",
    "build", "verify", assesses && "assess", "profile",
  ].filter(Boolean);
  const now = stages.indexOf(event.stage);
  fill($("steps"), stages.map((stage, index) => {
    const [start, end] = [began.get(stage), began.get(stages[index + 1])];
    const took = start && end && secondsBetween(start, end);
    const state = index === now ? { class: "running", "aria-current": "step" } : { class: index < now && "ok" };
    // Stages reach the service in batches, so a short one's time is not known here.
    return h("li", state, stage, h("span", {}, index >= now ? "\u00a0" : took >= 1 ? duration(took) : "done"));
  }));
  $("progress").value = event.progress;
  $("message").textContent = event.message || (event.stage ? `Stage: ${event.stage}` : job.waits_for ?? "");
}

function showCurve(event) {
  const best = event.stage === "tune" && event.message.match(/([\d.e+-]+) us/);
  if (best) curve.push([secondsBetween(began.get("tune"), event.time), best[1] / 1e6]);
  $("chart").hidden = !curve.length;
  if (!best) return;
  const [end, last] = curve.at(-1), top = Math.max(...curve.map(([, y]) => y));
  const height = (y) => 100 - (95 * y) / top;
  const steps = curve.map(([x, y]) => `H${(100 * x) / (end || 1)}V${height(y)}`);
  $("chart-line").setAttribute("d", `M0 ${height(curve[0][1])}${steps.join("")}`);
  $("chart-top").textContent = `${duration(top)} in the tuned kernels`;
  $("chart-now").textContent = `now ${duration(last)}`;
  $("chart-end").textContent = `${duration(end)} of tuning`;
}

async function showLog() {
  const text = await (await call(`${path}/log`)).text(), log = $("log");
  const atEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  if (text !== log.textContent) log.textContent = text;
  if (atEnd) log.scrollTop = log.scrollHeight;
  $("log-card").hidden = !text;
}

// From the job's start, also if it has ended.
function listen(job) {
  const events = new EventSource(at(`${path}/events`));
  events.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    showStages(job, event);
    showCurve(event);
    if (!isActive(event)) events.close();
  };
  return events;
}

// Gives the job once it has ended, or null if it is deleted meanwhile.
async function follow(job) {
  const unlessGone = (problem) => (problem.code === "job_not_found" ? (job = null) : Promise.reject(problem));
  fill($("actions"), h("button", { click: guarded(() => post(`${path}/cancel`).catch(unlessGone)) }, "Cancel"));
  $("live").hidden = false;
  $("log-card").open = true;
  const events = listen(job);
  // Polling carries the log and the job's end, also across a restart of the service.
  const refresh = async () => {
    showHeading((job = await get(`${path}?wait=1`)));
    await showLog();
  };
  const poll = guarded(() => refresh().catch(unlessGone));
  while (job && isActive(job)) await Promise.all([poll(), new Promise((resolve) => setTimeout(resolve, 300))]);
  events.close();
  $("live").hidden = true;
  return job;
}

function showDeleted() {
  document.title = "Deleted job · TensorKiln";
  fill($("facts"));
  fill($("actions"), link("/jobs", "All jobs"));
  fill($("waiting"), notice({ detail: "This job has been deleted." }, "warning"));
}

// The report speaks to those who write a spec. Here the way to change one is the form.
function reword(report) {
  for (const element of report.querySelectorAll(".advice")) {
    const text = [...element.childNodes].map((node) => (node.nodeName === "CODE" ? `\`${node.textContent}\`` : node.textContent));
    fill(element, prose(inFormWords(text.join(""))));
  }
  return report;
}

async function measureAgain({ name, model, inputs, calibration, spec, labels, project }) {
  const request = { name, model, inputs, calibration, labels, spec: { ...spec, cache: "refresh" } };
  location.assign(at(`/jobs/${(await post(within("/v1/jobs", {}, project), request)).id}`));
}

function showHosts(checks) {
  const row = ({ host, device, passed, findings, median_ms, spread_ms, received }) => [
    host, device, [badge(passed ? "passed" : "failed", passed ? "succeeded" : "error"), " ", findings.join("; ")],
    spread_ms && `${duration(median_ms / 1e3)} (${spread_ms.map((ms) => duration(ms / 1e3)).join(" to ")})`, moment(received),
  ];
  fill($("hosts"), checks.length > 0 && h("section", { class: "card" },
    h("h2", {}, "Checked on other hosts ", h("span", { class: "soft small" }, "Each is that host's own word")),
    h("div", { class: "scroll" }, table(["Host", "Device", "Outcome", ["A call", "number"], "Received"], checks.map(row)))));
}

async function showResult(job) {
  const records = get(within("/v1/tuning", { job: job.id, limit: 1 }, job.project));
  const [page, files, [hasRecords], checks] = await Promise.all([call(`${path}/report.html`), get(`${path}/files`), records, get(`${path}/checks`), showLog()]);
  const report = new DOMParser().parseFromString(await page.text(), "text/html").getElementById("report");
  const file = ({ name }) => link(`${path}/files/${name}`, `Download ${name}`, { class: "button primary" });
  fill($("actions"),
    files.filter(({ name }) => /\.(so|safetensors)$/.test(name)).map(file),
    link(`${path}/bundle`, "Bundle"),
    link(`${path}/report.html?save`, "Report", { download: "report.html" }),
    hasRecords && link(within("/tuning", { job: job.id }, job.project), "Its records"),
    link(`/?from=${job.id}`, "Build again with changes"),
    job.status === "succeeded" && h("button", { click: guarded(() => measureAgain(job)) }, "Measure again"));
  showHosts(checks);
  // A job that ended while it tuned has its curve only in its events.
  [$("chart").hidden, began, curve] = [true, new Map(), []];
  if (job.spec.tuning.mode === "tune" && !report.querySelector(".curve")) listen(job);
  fill($("result"), reword(report));
  $("log-card").open = job.status === "failed";
}

guarded(async () => {
  const job = await get(path);
  showHeading(job);
  const ended = isActive(job) ? await follow(job) : job;
  await (ended ? showResult(ended) : showDeleted());
})();
