// Talks to the service, as the one session that the page was opened in. A failure throws a problem.
import { at } from "./address.js";
import { $, fill, notice } from "./elements.js";

// The service takes its cookie for a change only together with this header.
const OURS = { "X-Requested-With": "tensorkiln" };
const UNREACHABLE = { code: "unreachable", detail: "The service does not answer.", fix: "Check that it is running." };
const CHECK_SECONDS = 2;
// Tells the other tabs that the cookie, which they share, has changed.
const tabs = new BroadcastChannel(at("/v1/session"));
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
let hasLeft = false;

function problemOf(status, text) {
  try {
    return JSON.parse(text);
  } catch {
    const fix = "Its operator can raise that limit. In nginx it is `client_max_body_size`.";
    if (status === 413) return { code: "too_large", detail: "A proxy before the service refused the file for its size.", fix };
    return status === 502 || status === 504 ? UNREACHABLE : { detail: `The service, or a proxy before it, answered ${status}.` };
  }
}

async function send(path, { method = "GET", json, headers } = {}) {
  const options = { method, headers: { ...OURS, ...headers }, cache: "no-store" };
  if (json) {
    options.body = JSON.stringify(json);
    options.headers["Content-Type"] = "application/json";
  }
  const answer = await fetch(at(path), options).catch(() => Promise.reject(UNREACHABLE));
  if (!answer.ok) throw problemOf(answer.status, await answer.text());
  return answer;
}

// Empties the page, which then loads again as whoever is signed in now, or asks for a token.
function leave() {
  hasLeft = true;
  document.title = "TensorKiln";
  document.body.replaceChildren();
  sessionStorage.removeItem("project");
  location.reload();
  return new Promise(() => {});
}

const failed = (problem) => (problem.code === "unauthorized" ? leave() : Promise.reject(problem));

export const call = (path, options) => send(path, options).catch(failed);
export const get = async (path) => (await call(path)).json();
export const post = async (path, json) => (await call(path, { method: "POST", json })).json();

// fetch() tells nothing of an upload's progress.
export function upload(path, file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", at(path));
    for (const header of Object.entries(OURS)) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = request.onabort = () =>
      reject({ detail: "The upload broke off.", fix: "Check the file and the service's size limit, and try again." });
    request.onload = () => request.status < 300
      ? resolve(JSON.parse(request.response).digest)
      : resolve(failed(problemOf(request.status, request.response)));
    signal?.addEventListener("abort", () => request.abort());
    request.send(file);
  });
}

// People paste a token with what stood around it, as in: export TENSORKILN_TOKEN="tk_…"
async function offerToken(pasted) {
  const token = pasted.replace(/[\u200b-\u200d\ufeff]/g, "").trim()
    .replace(/^(export\s+)?TENSORKILN_\w*TOKEN=|^(Authorization:\s*)?Bearer\s+/i, "")
    .replace(/^["'`‘’“”„«]\s*(.*?)\s*["'`‘’“”»]$/, "$1");
  const fix = "Paste the whole token again, or ask the service's operator for a new one.";
  if (!/^[ -~]+$/.test(token)) throw { detail: "That is not a token: it is empty, or has characters that no token has.", fix };
  await send("/v1/session", { method: "POST", headers: { Authorization: `Bearer ${token}` } }).catch((problem) => {
    const detail = { unauthorized: "That token is unknown or revoked.", forbidden: "That token is a worker's, and opens no page." }[problem.code];
    throw detail ? { detail, fix } : problem;
  });
}

function signIn() {
  const dialog = $("sign-in"), form = dialog.querySelector("form");
  dialog.onclose = () => dialog.showModal(); // No page has anything to show without it.
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = guarded(async (event) => {
      event.preventDefault();
      await offerToken(form.token.value);
      dialog.onclose = null;
      dialog.close();
      form.reset();
      tabs.postMessage("signed in");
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
      // An answer may still arrive once the page has been emptied.
      if (!hasLeft) fill($(place), notice(problem));
    }
  };
}

// Runs `action` now, and again after each pause while the page is in view.
export async function keepFresh(action, seconds) {
  for (let first = true; ; first = false) {
    if (first || !document.hidden) await guarded(action)();
    await pause(seconds);
  }
}

async function openSession() {
  for (;;) {
    try {
      const found = await (await send("/v1/session")).json();
      fill($("session-problem"));
      return found;
    } catch (problem) {
      const needsToken = problem.code === "unauthorized";
      fill($("session-problem"), !needsToken && notice(problem));
      await (needsToken ? signIn() : pause(CHECK_SECONDS));
    }
  }
}

async function signOut() {
  try {
    await send("/v1/session", { method: "DELETE" });
  } catch ({ detail }) {
    const fix = "Try again, or close the browser.";
    return fill($("session-problem"), notice({ detail: `You are still signed in. ${detail}`, fix }));
  }
  tabs.postMessage("signed out");
  leave();
}

function watchSession() {
  // A service that is only restarting leaves the page as it is.
  const check = () => call("/v1/session").catch(() => {});
  setInterval(check, CHECK_SECONDS * 1000);
  document.addEventListener("visibilitychange", () => document.hidden || check());
  // Back may bring the page out of the browser's memory, long after its session has ended.
  addEventListener("pagehide", () => (document.body.hidden = true));
  addEventListener("pageshow", ({ persisted }) =>
    persisted && call("/v1/session").then(() => (document.body.hidden = false), leave));
}

tabs.onmessage = leave;
export const session = await openSession();
// With this the service refuses the page's requests once the cookie is another token's.
OURS["TensorKiln-Session"] = session.id;
if (session.tokens) {
  Object.assign($("sign-out"), { hidden: false, textContent: `Sign out of ${session.project}`, onclick: signOut });
  watchSession();
}
