// The project that the pages show. An admin may choose another, or all at once.
import { get, guarded, session } from "./api.js";
import { $, fill, h } from "./elements.js";

export const ALL = "*";
const isAdmin = session.role === "admin";
const asked = new URLSearchParams(location.search).get("project") ?? sessionStorage.getItem("project");
export const project = (isAdmin && asked) || session.project;

// A path of the API with its query, which names the project unless that is the token's own.
export function within(path, query = {}, name = project) {
  const full = new URLSearchParams(query);
  if (name === session.project) full.delete("project");
  else full.set("project", name);
  return full.size ? `${path}?${full}` : path;
}

function choose({ target }) {
  sessionStorage.setItem("project", target.value);
  const address = new URL(location);
  for (const name of ["project", "before", "from", "job"]) address.searchParams.delete(name);
  history.replaceState(null, "", address);
  location.reload();
}

if (isAdmin) {
  guarded(async () => {
    const names = new Set([...(await get("/v1/projects")), project === ALL ? session.project : project]);
    const option = (value, text) => h("option", { value, selected: value === project }, text);
    fill($("project"), [...names].map((name) => option(name, name)), option(ALL, "All projects"));
    Object.assign($("project"), { hidden: names.size < 2 && project !== ALL, onchange: choose });
  }, "project-problem")();
}
