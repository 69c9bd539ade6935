// The searchable list of targets, as an ARIA combobox. Any other text may be typed too.
import { $, badge, fill, h, prose } from "./elements.js";

// As the service reads a name: "NVIDIA GeForce RTX 4090" is rtx4090.
const BRANDS = $("target").dataset.brands.split(" ");
const wordsOf = (text) => (text.toLowerCase().match(/[a-z0-9]+/g) ?? []).filter((word) => !BRANDS.includes(word));
const squeezed = (text) => wordsOf(text).join("");
const namesOf = (entry) => [entry.name, ...entry.aliases].map(squeezed);

function ability(entry) {
  if (entry.can_tune) return [badge("runs and tunes", "ok"), "A worker has this hardware, so the library is verified and timed on it."];
  if (entry.can_build) return [badge("builds", "info"), "No worker has this hardware, so the graph is checked on a CPU, and nothing is tuned."];
  return [badge("unavailable", ""), entry.note];
}

export function offerTargets(catalogue, onChoice) {
  const input = $("target"), list = $("targets");
  const entries = catalogue.toSorted((a, b) => b.can_tune - a.can_tune || b.can_build - a.can_build);
  let shown = [], active = -1;

  function describe() {
    const typed = squeezed(input.value);
    const entry = typed && entries.find((each) => namesOf(each).some((name) => [typed, `rtx${typed}`, `gtx${typed}`].includes(name)));
    const [mark, text] = entry ? ability(entry) : [null, "Pick from the list, or type a TVM target."];
    fill($("target-note"), mark, " ", prose(text));
  }

  function open(text) {
    const has = (entry, word) => [...namesOf(entry), squeezed(entry.key ?? "")].some((name) => name.includes(word));
    const matches = (entry) => wordsOf(text).every((word) => has(entry, word));
    shown = entries.filter(matches);
    fill(list, shown.map((entry, index) =>
      h("li", { role: "option", id: `target-${index}`, click: () => choose(entry) },
        h("span", {}, entry.name, " ", h("span", { class: "soft small" }, entry.key)), ability(entry)[0])));
    show(shown.length > 0);
  }

  function show(visible) {
    list.hidden = !visible;
    input.ariaExpanded = String(visible);
    input.removeAttribute("aria-activedescendant");
    active = -1;
  }

  function move(step) {
    if (list.hidden) open("");
    active = (Math.max(active, step < 0 ? 0 : -1) + step + shown.length) % shown.length;
    [...list.children].forEach((item, index) => (item.ariaSelected = String(index === active)));
    list.children[active].scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", `target-${active}`);
  }

  function choose(entry) {
    if (entry) onChoice(entry.name);
    show(false);
    describe();
  }

  list.onmousedown = (event) => event.preventDefault(); // Keeps the focus in the field.
  input.onfocus = () => input.select();
  input.onclick = () => open("");
  input.onblur = () => show(false);
  input.oninput = () => (open(input.value), describe());
  input.onkeydown = (event) => {
    const whileOpen = { Enter: () => choose(shown[active] ?? (shown.length === 1 && shown[0])), Escape: () => show(false) };
    const action = { ArrowDown: () => move(1), ArrowUp: () => move(-1), ...(list.hidden ? {} : whileOpen) }[event.key];
    if (action) {
      event.preventDefault();
      action();
    }
  };
  describe();
}
