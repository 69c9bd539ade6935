// The list of jobs. Its filters and its page are in the address, so a view can be linked to.
import { at } from "./address.js";
import { call, guarded, keepFresh } from "./api.js";
import { $, duration, fill, h, labelChips, moment, secondsBetween, statusBadges, table } from "./elements.js";

const VERIFIED = { passed: "on its target", graph_only: "graph only", not_run: "no", failed: "wrong results" };
const ticked = new Set();
let drawn = "", typing;

function tick(job, { target }) {
  ticked[target.checked ? "add" : "delete"](job.id);
  $("compare").disabled = ticked.size !== 2;
}

const row = (job) => [
  h("input", {
    type: "checkbox", id: job.id, "aria-label": `Compare ${job.name} of ${moment(job.created)}`,
    checked: ticked.has(job.id), disabled: !job.finished, change: (event) => tick(job, event),
  }),
  [h("a", { href: at(`/jobs/${job.id}`), id: `open-${job.id}` }, job.name), " ", labelChips(job.labels)],
  job.target,
  [statusBadges(job), " ", h("span", { class: "soft small wide" }, job.status === "running" ? job.stage : job.status === "failed" && job.error.code)],
  VERIFIED[job.verification] ?? "",
  job.cached ? "cached" : job.finished ? duration(secondsBetween(job.started ?? job.created, job.finished)) : "",
  moment(job.created),
];

async function show() {
  const search = location.search, query = new URLSearchParams(search);
  query.set("limit", 30);
  const answer = await call(`/v1/jobs?${query}`), text = await answer.text();
  if (search !== location.search || search + text === drawn) return;
  drawn = search + text;
  const focused = document.activeElement.id, jobs = JSON.parse(text);
  const columns = ["", "Model", "Target", "Status", ["Verified", "wide"], ["Took", "number wide"], ["Submitted", "number wide"]];
  fill($("list"), table(columns, jobs.map(row), search ? "No job matches." : "No job yet."));
  $(focused)?.focus();
  Object.assign($("older"), { hidden: !answer.headers.has("Link"), href: address(jobs.at(-1)?.id) });
  Object.assign($("newest"), { hidden: !query.has("before"), href: address() });
}

function address(before = "") {
  const given = [...new FormData($("filters")), ["before", before]].filter(([, value]) => value.trim());
  return at(`/jobs?${new URLSearchParams(given)}`);
}

for (const [name, value] of new URLSearchParams(location.search)) {
  const field = $("filters").elements.namedItem(name);
  if (field) field.value = value;
}
$("filters").oninput = () => {
  history.replaceState(null, "", address());
  clearTimeout(typing);
  typing = setTimeout(guarded(show), 200);
};
$("compare").onclick = () => {
  const [a, b] = [...ticked].sort();
  location.assign(at(`/compare?a=${a}&b=${b}`));
};
keepFresh(show, 2);
