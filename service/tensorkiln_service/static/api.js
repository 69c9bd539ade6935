// Talks to the service, and asks for a token whenever it wants one. A failure throws a problem.
import { $, fill, notice } from "./elements.js";

// The service takes its cookie for a change only together with this header.
const OURS = { "X-Requested-With": "tensorkiln" };
const UNREACHABLE = { code: "unreachable", detail: "The service does not answer.", fix: "Check that it is running." };
let signingIn = null;

function problemOf(status, text) {
  try {
    return JSON.parse(text);
  } catch {
    return { detail: `The service, or a proxy before it, answered ${status}.` };
  }
}

async function send(path, { method = "GET", json, headers } = {}) {
  const options = { method, headers: { ...OURS, ...headers }, cache: "no-store" };
  if (json) {
    options.body = JSON.stringify(json);
    options.headers["Content-Type"] = "application/json";
  }
  const answer = await fetch(path, options).catch(() => Promise.reject(UNREACHABLE));
  if (!answer.ok) throw problemOf(answer.status, await answer.text());
  return answer;
}

export async function call(path, options) {
  try {
    return await send(path, options);
  } catch (problem) {
    if (problem.code !== "unauthorized") throw problem;
    await (signingIn ??= signIn().finally(() => (signingIn = null)));
    return send(path, options);
  }
}

export const get = async (path) => (await call(path)).json();
export const post = async (path, json) => (await call(path, { method: "POST", json })).json();

// fetch() tells nothing of an upload's progress.
export function upload(file, onProgress = () => {}, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", "/v1/blobs");
    for (const header of Object.entries(OURS)) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = request.onabort = () =>
      reject({ detail: "The upload broke off.", fix: "Check the file and the service's size limit, and try again." });
    request.onload = () => request.status < 300
      ? resolve(JSON.parse(request.response).digest)
      : reject(problemOf(request.status, request.response));
    signal?.addEventListener("abort", () => request.abort());
    request.send(file);
  });
}

function signIn() {
  const dialog = $("sign-in"), form = dialog.querySelector("form");
  dialog.onclose = () => signingIn && dialog.showModal(); // No page has anything to show without it.
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = guarded(async (event) => {
      event.preventDefault();
      const headers = { Authorization: `Bearer ${form.token.value.trim()}` };
      await send("/v1/session", { method: "POST", headers });
      dialog.onclose = null;
      dialog.close();
      form.reset();
      resolve();
    }, "sign-in-problem");
  });
}

// Shows what goes wrong in `action` at the element `place`.
export function guarded(action, place = "problem") {
  return async (...values) => {
    try {
      await action(...values);
      fill($(place));
    } catch (problem) {
      fill($(place), notice(problem));
    }
  };
}

// Runs `action` now, and again after each pause while the page is in view.
export async function keepFresh(action, seconds) {
  for (let first = true; ; first = false) {
    if (first || !document.hidden) await guarded(action)();
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  }
}

export const session = await get("/v1/session").catch(() => ({}));
Object.assign($("sign-out"), {
  hidden: !session.tokens,
  textContent: `Sign out of ${session.project}`,
  onclick: () => send("/v1/session", { method: "DELETE" }).finally(() => location.reload()),
});
