// Functions that the job list and the job view both use.

export const findElement = (selector) => document.querySelector(selector);
export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const isUnfinished = (job) => job.status === "queued" || job.status === "running";

/** Return the job's status and page counts as a short phrase. */
export function formatJobStatus(job) {
  const progress = `${job.pages_done.toLocaleString("en")} of ${formatCount(job.pages_total, "page")}`;
  return {
    queued: job.pages_done ? `Waiting, with ${progress} read` : "Waiting",
    running: `${progress} read`,
    done: formatCount(job.pages_total, "page"),
    failed: `Failed after ${progress}`,
    cancelled: `Cancelled after ${progress}`,
  }[job.status];
}

/** Show `error.message` in the header, or clear it if `error` is null. An AbortError is ignored. */
export function showError(error) {
  if (error?.name === "AbortError") return;
  Object.assign(findElement("#notice"), { hidden: !error, textContent: error?.message ?? "" });
}
