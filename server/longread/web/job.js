// The view of one job: its pages as they arrive, the toolbar, and the keyboard shortcuts.

import { cancelJob, fetchJobResource, streamJobEvents } from "./api.js";
import { createElement, findElement, formatCount, formatJobStatus, isUnfinished, showError } from "./common.js";
import { PageView } from "./page.js";

const EMPTY_MESSAGES = { queued: "Waiting for the model…", running: "Reading the first page…" };
const MIN_VISIBLE_HEIGHT_PX = 40; // of a page below the header, for it to count as in view

export class JobView {
  #jobId;
  #job = null;
  #pages = []; // PageViews, sorted by page number
  #pagesByElement = new WeakMap();
  #abortController = new AbortController();
  #viewportObserver = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        const page = this.#pagesByElement.get(target);
        if (isIntersecting) page.loadContent();
        else page.unloadContent();
      }
    },
    { rootMargin: "100% 0px" },
  );

  constructor(jobId) {
    this.#jobId = jobId;
    const { signal } = this.#abortController;
    const addListener = (target, type, listener) => target.addEventListener(type, listener, { signal });
    addListener(findElement("#cancel"), "click", () => cancelJob(jobId).catch(showError));
    addListener(findElement("#flagged"), "click", () => this.#goToNextFlaggedPage());
    addListener(findElement("#formats"), "click", ({ target }) => {
      if (target.dataset.format) this.#downloadResult(target.dataset).catch(showError);
    });
    addListener(findElement("#jump"), "submit", (event) => {
      event.preventDefault();
      const pageNumber = findElement("#number").valueAsNumber;
      this.#goToPage(this.#pages.find((page) => page.number >= pageNumber) ?? this.#pages.at(-1));
    });
    addListener(document, "keydown", (event) => this.#handleKeyDown(event));
    addListener(document, "scroll", () => this.#updatePageNumberInput());
    findElement("#number").value = "";
    findElement("#name").textContent = "";
    findElement("#state").textContent = "";
    findElement("#pages").dataset.empty = "";
    this.#consumeEvents().catch(showError);
  }

  /** Remove the listeners and the pages, and abort the event stream. */
  close() {
    this.#abortController.abort();
    this.#viewportObserver.disconnect();
    this.#pages.forEach((page) => page.unloadContent());
    findElement("#pages").replaceChildren();
    for (const selector of ["#progress", "#flagged", "#cancel"]) findElement(selector).hidden = true;
  }

  async #consumeEvents() {
    const { signal } = this.#abortController;
    for await (const [name, data] of streamJobEvents(this.#jobId, signal)) {
      if (signal.aborted) return;
      if (name === "page") this.#insertPage(new PageView(this.#jobId, data));
      else if (name === "disconnected") findElement("#state").textContent = "Reconnecting…";
      else this.#renderJobStatus(data);
    }
  }

  #renderJobStatus(job) {
    this.#job = job;
    const flaggedCount = job.pages_suspect + job.pages_failed;
    const filename = job.filename || "Document";
    document.title = `${filename} · Longread`;
    findElement("#name").textContent = filename;
    findElement("#state").textContent = formatJobStatus(job);
    findElement("#model").textContent = job.model;
    findElement("#pages").dataset.empty = EMPTY_MESSAGES[job.status] ?? "No page was read.";
    findElement("#cancel").hidden = !isUnfinished(job);
    Object.assign(findElement("#progress"), { hidden: !isUnfinished(job), max: job.pages_total, value: job.pages_done });
    findElement("#flagged").hidden = !flaggedCount;
    findElement("#flagged").textContent = `${formatCount(flaggedCount, "page")} to check`;
    findElement("#download").disabled = !job.pages_done;
    if (job.error) showError(job.error);
  }

  /** Insert `page` in page-number order, replacing any page with the same number. */
  #insertPage(page) {
    const index = this.#pages.findLastIndex((other) => other.number < page.number) + 1;
    const replacedCount = this.#pages[index]?.number === page.number ? 1 : 0;
    const [replacedPage] = this.#pages.splice(index, replacedCount, page);
    replacedPage?.element.remove();
    findElement("#pages").insertBefore(page.element, this.#pages[index + 1]?.element ?? null);
    this.#pagesByElement.set(page.element, page);
    this.#viewportObserver.observe(page.element);
    if (index === 0) this.#updatePageNumberInput();
  }

  #updatePageNumberInput() {
    const input = findElement("#number");
    if (document.activeElement !== input) input.value = this.#pages[this.#findCurrentPageIndex()]?.number ?? "";
  }

  #handleKeyDown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, dialog")) return;
    const offset = { j: 1, k: -1 }[event.key.toLowerCase()];
    if (offset) this.#goToPage(this.#pages[this.#findCurrentPageIndex() + offset]);
    if (event.key.toLowerCase() === "n") this.#goToNextFlaggedPage();
  }

  /** Return the index of the focused page if it is in view, or else of the first page in view. */
  #findCurrentPageIndex() {
    const isInView = ({ element }) => {
      const { top, bottom } = element.getBoundingClientRect();
      return bottom > findElement("header").offsetHeight + MIN_VISIBLE_HEIGHT_PX && top < innerHeight;
    };
    const focusedIndex = this.#pages.findIndex((page) => page.element.contains(document.activeElement) && isInView(page));
    return focusedIndex < 0 ? this.#pages.findIndex(isInView) : focusedIndex;
  }

  #goToNextFlaggedPage() {
    const nextIndex = this.#findCurrentPageIndex() + 1;
    this.#goToPage([...this.#pages.slice(nextIndex), ...this.#pages].find((page) => page.isFlagged));
  }

  #goToPage(page) {
    if (!page) return;
    page.element.focus({ preventScroll: true });
    page.element.scrollIntoView();
    findElement("#number").value = page.number;
  }

  /** Save the result so far in `format`, under the document's name with `suffix`. */
  async #downloadResult({ format, suffix }) {
    const { filename, status } = this.#job;
    findElement("#formats").hidePopover();
    findElement("#download").textContent = "Preparing…";
    try {
      const response = await fetchJobResource(this.#jobId, `result?format=${format}&partial=true`, { forcePrompt: true });
      const stem = filename.replace(/\.[^.]*$/, "") || "document";
      const download = stem + (status === "done" ? "" : ".partial") + suffix;
      const link = createElement("a", { href: URL.createObjectURL(await response.blob()), download });
      link.click();
      setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
    } finally {
      findElement("#download").textContent = "Download";
    }
  }
}
