// The stored tuning records. The service does the searching, and `?job=ID` shows one job's.
import { at } from "./address.js";
import { call, get, guarded, session } from "./api.js";
import { $, counted, duration, fill, h, table } from "./elements.js";
import { ALL, project, within } from "./project.js";

const PAGE = 100, EXPORTED_AT_ONCE = 10_000;
const opened = new URLSearchParams(location.search), job = opened.get("job");
// The records in the table, and the filters that found them. Export and Delete act on those.
let records = [], shown = {}, typing;

const filters = () => Object.fromEntries(
  Object.entries({ search: $("search").value.replace(/\s+/g, " ").trim(), shared: $("shared").value === "true", job }).filter(([, value]) => value));
const jobLink = (id, text) => h("a", { href: at(`/jobs/${id}`) }, text);
const mayDelete = () => !shown.shared || session.role === "admin";

async function remove(query, question, owner) {
  if (!confirm(`${question} Later builds will have to be tuned again.`)) return;
  await call(within("/v1/tuning", query, owner), { method: "DELETE" });
  await load([]);
}

function row(record) {
  const { name, target, toolchain, device, kernel } = record, shared = record.project === "*";
  const removeIt = () => remove({ target, toolchain, device, kernel, shared }, `Delete the record of ${name}?`, shared ? session.project : record.project);
  const origin = record.job ? jobLink(record.job, record.model || "its job") : record.model || "-";
  return [
    [name, h("div", { class: "soft" }, record.shapes)],
    [origin, project === ALL && !shared && h("div", { class: "soft small" }, `in ${record.project}`)],
    [target, h("div", { class: "soft" }, device)], record.source, record.trials,
    duration(record.seconds), `${(record.default_seconds / record.seconds).toFixed(2)}×`,
    mayDelete() && h("button", { class: "quiet", "aria-label": `Delete the record of ${name}`, click: guarded(removeIt) }, "Delete"),
  ];
}

async function load(kept) {
  const asked = filters(), page = await get(within("/v1/tuning/origins", { ...asked, limit: PAGE, offset: kept.length }));
  if (JSON.stringify(asked) !== JSON.stringify(filters())) return;
  [records, shown] = [[...kept, ...page], asked];
  history.replaceState(null, "", at(within("/tuning", shown)));
  const columns = [["Kernel", "mono"], ["Tuned for", "words"], ["Target", "mono wide"], ["Schedule", "wide"], ["Trials", "number wide"], ["Time", "number wide"], ["Gain", "number"], ""];
  const none = shown.search || job ? "No record matches." : "No record yet. A build with a tuning budget leaves some.";
  fill($("list"), table(columns, records.map(row), none));
  $("more").hidden = page.length < PAGE;
  $("count").textContent = records.length ? `${$("more").hidden ? "" : "The first "}${counted(records.length, "record")}` : "";
  $("export").disabled = !records.length;
  $("prune").disabled = !records.length || !mayDelete();
}

// As `tensorkiln tuning export` prints them.
async function save() {
  const lines = [], query = { ...shown, limit: EXPORTED_AT_ONCE };
  for (let page = null; !page || page.length === EXPORTED_AT_ONCE; ) {
    page = await get(within("/v1/tuning", { ...query, offset: lines.length }));
    for (const record of page) lines.push(`${JSON.stringify(record)}\n`);
  }
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  h("a", { href, download: "records.jsonl" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function removeAll() {
  const which = $("more").hidden ? counted(records.length, "record") : `all the records that match, which are over ${records.length}`;
  return remove(shown, `Delete ${which}${project === ALL && !shown.shared ? ", in every project" : ""}?`);
}

$("search").value ||= opened.get("search") ?? "";
if (opened.has("shared")) $("shared").value = "true";
if (job) fill($("of-job"), "Only the records of ", jobLink(encodeURIComponent(job), "one job"), ". ", h("a", { href: at(within("/tuning")) }, "Show all")).hidden = false;
$("search").oninput = $("shared").onchange = () => {
  clearTimeout(typing);
  typing = setTimeout(guarded(() => load([])), 200);
};
$("more").onclick = guarded(() => load(records));
$("export").onclick = guarded(save);
$("prune").onclick = guarded(removeAll);
guarded(load)([]);
