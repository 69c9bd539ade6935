// The stored tuning records.
import { get, guarded } from "./api.js";
import { $, counted, duration, fill, table } from "./elements.js";

const PAGE = 500;
let records = [];

function show() {
  const text = $("search").value.trim().toLowerCase();
  const found = records.filter(({ name, target, device }) => `${name} ${target} ${device}`.toLowerCase().includes(text));
  const rows = found.map((record) => [
    record.name, record.target, record.device, record.source, record.trials,
    duration(record.seconds), `${(record.default_seconds / record.seconds).toFixed(2)}×`,
  ]);
  const columns = [["Kernel", "mono"], ["Target", "mono"], ["Device", "wide"], ["Schedule", "wide"], ["Trials", "number wide"], ["Time", "number"], ["Gain", "number"]];
  fill($("list"), table(columns, rows, text ? "No record matches." : "No record yet. A build with a tuning budget leaves some."));
  $("count").textContent = found.length ? counted(found.length, "record") : "";
}

const load = guarded(async (kept) => {
  const page = await get(`/v1/tuning?limit=${PAGE}&offset=${kept.length}&shared=${$("shared").value}`);
  records = [...kept, ...page];
  $("more").hidden = page.length < PAGE;
  show();
});

$("search").oninput = show;
$("shared").onchange = () => load([]);
$("more").onclick = () => load(records);
load([]);
