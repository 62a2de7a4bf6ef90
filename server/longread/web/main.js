// The job list, uploads, and routing by the URL fragment, which holds a job id.

import { deleteJob, listJobs, submitJob } from "./api.js";
import { createElement, findElement, formatJobStatus, isUnfinished, showError } from "./common.js";
import { JobView } from "./job.js";

const MAX_LISTED_JOBS = 1000;
const POLL_INTERVAL_MS = 2000;
let jobView = null;
let jobListLimit = 20;
let pollTimer = null;

/** Show the job that the URL fragment names, or else the job list. */
function renderRoute() {
  const jobId = location.hash.match(/^#([0-9a-f]{32})$/)?.[1];
  showError(null);
  jobView?.close();
  jobView = jobId && new JobView(jobId);
  findElement("#start").hidden = Boolean(jobId);
  document.querySelectorAll(".job-only").forEach((element) => (element.hidden = !jobId));
  scrollTo(0, 0);
  if (!jobId) {
    document.title = "Longread";
    refreshJobList().catch(showError);
  }
}

/** Fetch and render the job list, and poll while a job is unfinished. Rows are updated in place to keep the focus. */
async function refreshJobList() {
  const { data: jobs, has_more: hasMore } = await listJobs(jobListLimit);
  const list = findElement("#recent ul");
  jobs.forEach((job, index) => {
    const oldRow = list.children[index];
    const newRow = createJobRow(job);
    if (!oldRow) list.append(newRow);
    else if (oldRow.firstChild.hash !== newRow.firstChild.hash) oldRow.replaceWith(newRow);
    else {
      oldRow.children[1].textContent = formatJobStatus(job);
      oldRow.lastChild.hidden = isUnfinished(job);
    }
  });
  while (list.children.length > jobs.length) list.children[jobs.length].remove();
  findElement("#recent").hidden = !jobs.length;
  findElement("#more").hidden = !hasMore || jobListLimit >= MAX_LISTED_JOBS;
  clearTimeout(pollTimer);
  if (jobs.some(isUnfinished)) pollTimer = setTimeout(() => jobView || refreshJobList().catch(showError), POLL_INTERVAL_MS);
}

function createJobRow(job) {
  const name = job.filename || "Document";
  const confirmDelete = () => {
    if (confirm(`Delete ${name} and its result from the server?`)) deleteJob(job.id).then(refreshJobList).catch(showError);
  };
  const row = createElement("li");
  row.append(
    createElement("a", { href: `#${job.id}`, textContent: name }),
    createElement("span", { textContent: formatJobStatus(job) }),
    createElement("button", {
      textContent: "Delete",
      ariaLabel: `Delete ${name}`,
      hidden: isUnfinished(job),
      onclick: confirmDelete,
    }),
  );
  return row;
}

/** Submit each of `files` as a job. A single file's job is opened; several are shown in the list. */
async function uploadFiles(files) {
  const title = findElement("#choose strong");
  const errorMessages = [];
  title.dataset.idle ??= title.textContent;
  showError(null);
  for (const file of files) {
    title.textContent = `Sending ${file.name}…`;
    try {
      const job = await submitJob(file);
      if (files.length === 1) location.hash = job.id;
      else if (jobView) location.hash = "";
      else await refreshJobList();
    } catch (error) {
      errorMessages.push(`${file.name}: ${error.message}`);
    }
  }
  title.textContent = title.dataset.idle;
  if (errorMessages.length) showError({ message: errorMessages.join(" ") });
}

findElement("#more").onclick = () => {
  jobListLimit = Math.min(MAX_LISTED_JOBS, 2 * jobListLimit);
  refreshJobList().catch(showError);
};
findElement("#choose").onclick = () => findElement("#file").click();
findElement("#file").onchange = ({ target }) => {
  uploadFiles([...target.files]);
  target.value = "";
};
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  uploadFiles([...event.dataTransfer.files]);
});
addEventListener("hashchange", renderRoute);
renderRoute();
