// The list of jobs. Its filters, its page and its ticks are in the address, so a view can be linked to.
import { at } from "./address.js";
import { call, get, guarded, keepFresh } from "./api.js";
import { $, duration, fill, h, labelChips, moment, secondsBetween, statusBadges, table } from "./elements.js";
import { ALL, project, within } from "./project.js";

const VERIFIED = { passed: "on its target", graph_only: "graph only", not_run: "no", failed: "wrong results" };
const opened = new URLSearchParams(location.search);
// By id, the jobs to compare. Each is named above the list, as its row may be on another page.
const ticked = new Map();
let before = opened.get("before") ?? "", last = "", drawn = "", typing;

const titleOf = (job) => `${job.name} of ${moment(job.created)}`;
const filters = (page) => [...new FormData($("filters")), ["before", page]]
  .map(([name, value]) => [name, value.replace(/\s+/g, " ").trim()]).filter(([, value]) => value);
const address = (page) => at(within("/jobs", [...filters(page), ...[...ticked.keys()].map((id) => ["tick", id])]));

function showAddresses() {
  history.replaceState(null, "", address(before));
  Object.assign($("older"), { hidden: !last, href: address(last) });
  Object.assign($("newest"), { hidden: !before, href: address("") });
}

function tick(job, isTicked) {
  if (isTicked) ticked.set(job.id, job);
  else ticked.delete(job.id);
  if ($(job.id)) $(job.id).checked = isTicked;
  const chip = (each) => h("button", { class: "quiet", "aria-label": `Untick ${titleOf(each)}`, click: () => tick(each, false) }, `${titleOf(each)} ×`);
  fill($("ticked"), "To compare:", [...ticked.values()].map(chip)).hidden = !ticked.size;
  $("compare").disabled = ticked.size !== 2;
  showAddresses();
}

const note = (job) => ({ queued: job.waits_for, running: job.stage, failed: job.error?.code })[job.status];

const row = (job) => [
  h("input", {
    type: "checkbox", id: job.id, "aria-label": `Compare ${titleOf(job)}`,
    checked: ticked.has(job.id), disabled: !job.finished, change: ({ target }) => tick(job, target.checked),
  }),
  [h("a", { href: at(`/jobs/${job.id}`), id: `open-${job.id}` }, job.name), " ", labelChips(job.labels),
    project === ALL && h("div", { class: "soft small" }, `in ${job.project}`)],
  job.target,
  [statusBadges(job), note(job) && h("div", { class: "soft small" }, note(job))],
  VERIFIED[job.verification] ?? "",
  job.cached ? "cached" : job.finished ? duration(secondsBetween(job.started ?? job.created, job.finished)) : "",
  moment(job.created),
];

async function show() {
  const pathOf = () => within("/v1/jobs", [...filters(before), ["limit", 30]]), path = pathOf();
  const answer = await call(path), text = await answer.text();
  if (path !== pathOf() || path + text === drawn) return;
  drawn = path + text;
  const focused = document.activeElement.id, jobs = JSON.parse(text);
  const columns = ["", ["Model", "words"], ["Target", "words"], ["Status", "words"], ["Verified", "wide"], ["Took", "number wide"], ["Submitted", "number wide"]];
  fill($("list"), table(columns, jobs.map(row), filters(before).length ? "No job matches." : "No job yet."));
  $(focused)?.focus();
  last = answer.headers.has("Link") ? jobs.at(-1).id : "";
  showAddresses();
}

const { search, target, status } = $("filters").elements;
search.value ||= ["search", "name", "label"].flatMap((name) => opened.getAll(name)).join(" ");
for (const field of [target, status]) field.value ||= opened.get(field.name) ?? "";
$("filters").onsubmit = (event) => event.preventDefault();
$("filters").oninput = () => {
  before = "";
  showAddresses();
  clearTimeout(typing);
  typing = setTimeout(guarded(show), 200);
};
$("compare").onclick = () => {
  const [a, b] = [...ticked.keys()].sort();
  location.assign(at(`/compare?a=${a}&b=${b}`));
};
// The tick of a job that has been deleted is dropped.
const earlier = await Promise.allSettled(opened.getAll("tick").map((id) => get(`/v1/jobs/${encodeURIComponent(id)}`)));
for (const { value } of earlier) if (value) tick(value, true);
keepFresh(show, 2);
