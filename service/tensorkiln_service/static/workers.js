// The workers, and what the queued jobs wait for.
import { BASE } from "./address.js";
import { get, keepFresh, session } from "./api.js";
import { $, badge, counted, fill, h, size } from "./elements.js";
import { within } from "./project.js";

const MOST_COUNTED = 200;
const factList = (facts) => facts.map(([title, fact]) => [h("dt", {}, title), h("dd", {}, fact)]);

function card({ name, state, in_touch, seen, hardware: { cpu, gpus }, lanes, busy_lanes, sandbox, toolchain }) {
  const facts = {
    "Last contact": h("time", { datetime: seen }, new Date(seen).toLocaleString()),
    Lanes: lanes.map((lane) => (in_touch ? `${lane} (${busy_lanes.includes(lane) ? "busy" : "free"})` : lane)).join(", "),
    CPU: `${cpu.name} (${cpu.mcpu}), ${counted(cpu.cores, "core")}`,
    GPU: gpus.map((gpu) => `${gpu.name} (${gpu.arch}), ${size(gpu.memory_bytes)}`).join("; ") || "None",
    Confinement: sandbox ?? "Not yet checked",
    Toolchain: Object.entries(toolchain).map((tool) => tool.join(" ")).join(", "),
  };
  return h("section", { class: "card" }, h("h2", {}, name, " ", in_touch ? badge(state) : badge("not responding", "error")),
    h("dl", { class: "facts" }, factList(Object.entries(facts))));
}

// Replaces only what differs, as drawing the same again would drop what the reader has selected.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const isAlike = old.nodeType === Node.ELEMENT_NODE && old.childNodes.length === fresh.childNodes.length && old.cloneNode().isEqualNode(fresh.cloneNode());
  if (isAlike) [...fresh.childNodes].forEach((child, index) => update(old.childNodes[index], child));
  else old.replaceWith(fresh);
}

$("start").textContent = [
  `export TENSORKILN_SERVER=${BASE}`,
  session.tokens && "export TENSORKILN_TOKEN=...       # from: tensorkiln token create --role worker",
  "export TENSORKILN_BROKER_URL=...  # the service's redis:// URL, if it has one",
  "tensorkiln worker",
  !session.tokens && "# On another machine it needs Redis, and TENSORKILN_TOKEN from: tensorkiln token create --role worker",
].filter(Boolean).join("\n");

keepFresh(async () => {
  const [workers, queued] = await Promise.all([get("/v1/workers?lost=true"), get(within("/v1/jobs", { status: "queued", limit: MOST_COUNTED }))]);
  const cards = workers.length ? workers.map(card) : h("p", { class: "card empty" }, "No worker is connected.");
  update($("list"), fill($("list").cloneNode(), cards));
  const reasons = [...new Set(queued.map((job) => job.waits_for))], atLeast = queued.length === MOST_COUNTED ? "At least " : "";
  const waits = reasons.map((reason) => [atLeast + counted(queued.filter((job) => job.waits_for === reason).length, "job"), reason]);
  update($("waits"), fill($("waits").cloneNode(), factList(waits)));
  $("queue").hidden = !queued.length;
}, 3);
