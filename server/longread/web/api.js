// The client of the jobs routes. The API key is kept for the tab's session; a password only until the page unloads.

import { promptForSecret } from "./prompt.js";

const RECONNECT_DELAY_MS = 1500;

export class ApiError extends Error {
  constructor({ type, message }, status) {
    super(message);
    Object.assign(this, { type, status });
  }
}

/** Fetch `path` with the API key, prompting for a key after each 401. Throw an ApiError for any other failure. */
async function sendRequest(path, options) {
  for (;;) {
    const apiKey = sessionStorage.getItem("key");
    const headers = { ...options.headers, ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new ApiError({ message: "The server cannot be reached." }, 503);
    });
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    if (response.status !== 401) {
      throw new ApiError(error ?? { message: `The server answered ${response.status}.` }, response.status);
    }
    if (apiKey !== sessionStorage.getItem("key")) continue;
    const message = apiKey ? "That key is wrong." : "This server needs a key. It is kept until you close this tab.";
    const enteredKey = await promptForSecret("API key", message);
    if (enteredKey === null) {
      throw new ApiError({ message: "This server needs an API key. Reload the page to give one." }, 401);
    }
    sessionStorage.setItem("key", enteredKey.trim().replace(/[^!-~]/g, "?"));
  }
}

/** Call `attempt(password)`, prompting for another password until one opens the file or the user declines. */
async function retryWithPassword(passwordState, attempt) {
  for (;;) {
    const triedPassword = passwordState.password;
    try {
      return await attempt(triedPassword);
    } catch (error) {
      if (error.type !== "password_required" || passwordState.isDeclined) throw error;
      if (triedPassword !== passwordState.password) continue;
      const enteredPassword = await promptForSecret("Password", error.message);
      passwordState.isDeclined = enteredPassword === null;
      if (passwordState.isDeclined) throw error;
      passwordState.password = enteredPassword;
    }
  }
}

const passwordStatesByJobId = new Map();

/** Upload `file` and resolve to its job. */
export async function submitJob(file) {
  const passwordState = {};
  const response = await retryWithPassword(passwordState, (password) => {
    const body = new FormData();
    body.set("file", file);
    if (password) body.set("password", password);
    return sendRequest("jobs", { method: "POST", body });
  });
  const job = await response.json();
  passwordStatesByJobId.set(job.id, passwordState);
  return job;
}

/** Fetch `path` under a job, with its password. `forcePrompt` prompts for that even if the user declined before. */
export function fetchJobResource(jobId, path, { signal, forcePrompt } = {}) {
  if (!passwordStatesByJobId.has(jobId)) passwordStatesByJobId.set(jobId, {});
  const passwordState = passwordStatesByJobId.get(jobId);
  if (forcePrompt) passwordState.isDeclined = false;
  return retryWithPassword(passwordState, (password) => {
    const headers = password && { "Longread-Password": encodeURIComponent(password) };
    return sendRequest(`jobs/${jobId}/${path}`, { signal, headers });
  });
}

export const listJobs = async (limit) => (await sendRequest(`jobs?limit=${limit}`, {})).json();
export const cancelJob = (jobId) => sendRequest(`jobs/${jobId}/cancel`, { method: "POST" });
export const deleteJob = (jobId) => sendRequest(`jobs/${jobId}`, { method: "DELETE" });

/**
 * Yield a job's events as [name, data] until it ends, and ["disconnected"] before each reconnection.
 * It uses fetch, since EventSource cannot send an API key.
 */
export async function* streamJobEvents(jobId, signal) {
  let lastEventId = "0";
  for (;;) {
    try {
      const response = await sendRequest(`jobs/${jobId}/events`, { signal, headers: { "Last-Event-ID": lastEventId } });
      for await (const fields of parseEventStream(response.body)) {
        if (fields.event === "error") break;
        lastEventId = fields.id ?? lastEventId;
        if (fields.data) yield [fields.event, JSON.parse(fields.data)];
        if (fields.event === "end") return;
      }
    } catch (error) {
      if (signal.aborted || error.status < 500) throw error;
    }
    yield ["disconnected"];
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_DELAY_MS));
  }
}

/** Yield each server-sent event in the byte stream `body` as an object of its fields. */
async function* parseEventStream(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) return;
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events) yield Object.fromEntries(event.split("\n").map((line) => line.split(/: (.*)/s, 2)));
  }
}
