// Builds the pages' elements. Text only ever becomes text nodes, so no name can become markup.

export const $ = (id) => document.getElementById(id);

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const badge = (text, tone = text) => h("span", { class: `badge ${tone}` }, text);

// A job's status, and beside a success what must be known before its library is used.
export function statusBadges({ status, verification, spec }) {
  const unverified = status === "succeeded" && verification === "not_run";
  return [badge(status), unverified && [" ", spec.verify === "off" ? badge("verification off", "") : badge("not verified", "error")]];
}

export const prose = (text) => text.split("`").map((part, i) => (i % 2 ? h("code", {}, part) : part));

export const labelChips = (labels) =>
  Object.entries(labels).map(([key, value]) => [h("code", {}, `${key}=${value}`), " "]);

export function notice({ detail, message, fix }, tone = "error") {
  return h("div", { class: `note alert ${tone}` },
    h("p", {}, h("b", {}, prose(detail ?? message))), fix && h("p", {}, prose(fix)));
}

// A column is its title, or [title, class].
export function table(columns, rows, empty = "") {
  if (!rows.length) return empty && h("p", { class: "empty" }, empty);
  const specs = columns.map((column) => [column].flat());
  const head = specs.map(([title, kind]) => h("th", { class: kind?.replace("mono", "") }, title));
  const body = rows.map((row) => h("tr", {}, row.map((cell, i) => h("td", { class: specs[i][1] }, cell))));
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

const figure = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));

export function duration(seconds) {
  if (seconds == null) return "-";
  if (seconds >= 120) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  if (seconds >= 1) return `${figure(seconds)} s`;
  return seconds >= 1e-3 ? `${figure(seconds * 1e3)} ms` : `${figure(seconds * 1e6)} µs`;
}

export function size(bytes) {
  if (bytes == null) return "-";
  const step = Math.min(Math.floor((String(bytes).length - 1) / 3), 3);
  return `${figure(bytes / 1000 ** step)} ${["B", "kB", "MB", "GB"][step]}`;
}

export const moment = (time) =>
  new Date(time).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

export const secondsBetween = (from, to) => (new Date(to) - new Date(from)) / 1000;

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
