// The connected workers.
import { get, keepFresh } from "./api.js";
import { $, badge, counted, fill, h, prose, size } from "./elements.js";

function card({ name, state, hardware: { cpu, gpus }, lanes, running, sandbox, toolchain }) {
  const facts = {
    CPU: `${cpu.name} (${cpu.mcpu}), ${counted(cpu.cores, "core")}`,
    GPU: gpus.map((gpu) => `${gpu.name} (${gpu.arch}), ${size(gpu.memory_bytes)}`).join("; ") || "None",
    Lanes: lanes.join(", "),
    "In hand": counted(running, "job"),
    Confinement: sandbox ?? "Not yet checked",
    Toolchain: Object.entries(toolchain).map((tool) => tool.join(" ")).join(", "),
  };
  return h("section", { class: "card" }, h("h2", {}, name, " ", badge(state)),
    h("dl", { class: "facts" }, Object.entries(facts).map(([title, fact]) => [h("dt", {}, title), h("dd", {}, fact)])));
}

keepFresh(async () => {
  const workers = await get("/v1/workers");
  const none = h("p", { class: "card empty" }, prose("No worker is connected. Start one with `tensorkiln worker`."));
  const cards = workers.length ? workers.map(card) : [none];
  // Drawing the same again would drop what the reader has selected.
  if (cards.map((each) => each.textContent).join("") !== $("list").textContent) fill($("list"), cards);
}, 3);
