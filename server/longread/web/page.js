// The view of one page: its image and boxes beside its text. Both are loaded only while it is near the viewport.

import { fetchJobResource } from "./api.js";
import { createElement, findElement } from "./common.js";

const STATUS_LABELS = { ok: "OK", blank: "Blank", suspect: "Suspect", failed: "Failed" };
const LOAD_DELAY_MS = 80; // so that scrolling past a page does not fetch it
const RETRY_DELAY_MS = 3000;

export class PageView {
  #jobId;
  #blocks;
  #size;
  #loadController = null;

  constructor(jobId, page) {
    this.#jobId = jobId;
    this.#size = page.width ? [page.width, page.height] : [4, 1];
    this.#blocks = page.blocks.map((block) => ({ box: block.box, label: formatBlockLabel(block) }));
    this.number = page.number;
    this.status = page.status;
    this.element = findElement("#page").content.firstElementChild.cloneNode(true);
    this.imagePane = this.element.querySelector(".page-image");
    this.textPane = this.element.querySelector(".document");
    this.element.classList.add(page.status);
    this.element.ariaLabel = `Page ${page.number}`;
    this.element.querySelector("h2").textContent = `Page ${page.number}`;
    this.element.querySelector(".badge").textContent = STATUS_LABELS[page.status];
    this.element.querySelector(".reason").textContent = page.reason ?? describeChecks(page);
    this.imagePane.style.aspectRatio = this.#size.join(" / ");
    this.textPane.dataset.empty = page.blocks.length ? "" : "No text was read on this page.";
    this.isRenderable = page.width > 0;
    this.#addListeners();
  }

  get isFlagged() {
    return this.status === "suspect" || this.status === "failed";
  }

  /** Fetch the image and the text after LOAD_DELAY_MS, unless they are loading or loaded. */
  loadContent() {
    if (this.#loadController || !this.isRenderable) return;
    this.#loadController = new AbortController();
    const { signal } = this.#loadController;
    setTimeout(() => {
      this.#loadImage(signal).catch((error) => this.#handleLoadError(error, this.imagePane));
      if (this.#blocks.length) this.#loadText(signal).catch((error) => this.#handleLoadError(error, this.textPane));
    }, LOAD_DELAY_MS);
  }

  /** Abort any fetch, and empty both panes. */
  unloadContent() {
    this.#loadController?.abort();
    this.#loadController = null;
    URL.revokeObjectURL(this.imagePane.querySelector("img")?.src);
    this.imagePane.replaceChildren();
    this.textPane.replaceChildren();
  }

  async #loadImage(signal) {
    const blob = await (await fetchJobResource(this.#jobId, `pages/${this.number}/image`, { signal })).blob();
    signal.throwIfAborted();
    const alt = `Page ${this.number} as it is printed`;
    const image = createElement("img", { src: URL.createObjectURL(blob), draggable: false, alt });
    const boxElements = [...this.#blocks.entries()]
      .filter(([, { box }]) => box)
      .sort(([, first], [, second]) => computeArea(second.box) - computeArea(first.box)) // small boxes on top
      .map(([index, block]) => this.#createBoxElement(index, block));
    this.imagePane.replaceChildren(image, ...boxElements);
  }

  async #loadText(signal) {
    const html = await (await fetchJobResource(this.#jobId, `pages/${this.number}/html`, { signal })).text();
    signal.throwIfAborted();
    this.textPane.innerHTML = html; // the server has escaped the document's text
    this.textPane.querySelectorAll("[data-block]").forEach((block, index) => (block.tabIndex = index ? -1 : 0));
  }

  /** Show `error` in `pane`, and after a server error, load the page again. */
  #handleLoadError(error, pane) {
    if (error.name === "AbortError") return;
    pane.dataset.empty = error.message;
    if (error.status >= 500) setTimeout(() => this.#reloadContent(), RETRY_DELAY_MS);
  }

  #reloadContent() {
    if (!this.#loadController) return;
    this.unloadContent();
    this.loadContent();
  }

  #createBoxElement(blockIndex, { box: [left, top, right, bottom], label }) {
    const [width, height] = this.#size;
    const element = createElement("div", { className: "box" });
    Object.assign(element.dataset, { block: blockIndex, label });
    element.style.inset = [top / height, 1 - right / width, 1 - bottom / height, left / width].map(formatPercent).join(" ");
    return element;
  }

  #addListeners() {
    this.element.addEventListener("pointermove", (event) => this.#highlightBlock(event.target.closest("[data-block]")));
    this.element.addEventListener("pointerleave", () => this.#highlightBlock(null));
    this.textPane.addEventListener("focusin", (event) => this.#highlightBlock(event.target.closest("[data-block]")));
    this.textPane.addEventListener("focusout", () => this.#highlightBlock(null));
    this.imagePane.addEventListener("click", (event) => {
      this.#focusBlock(findBlockElement(this.textPane, event.target.dataset.block));
    });
    this.textPane.addEventListener("keydown", (event) => {
      const blocks = [...this.textPane.querySelectorAll("[data-block]")];
      const nextBlock = blocks[blocks.indexOf(event.target) + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
      if (nextBlock) event.preventDefault();
      this.#focusBlock(nextBlock);
    });
  }

  #focusBlock(block) {
    if (!block) return;
    this.textPane.querySelector('[tabindex="0"]').tabIndex = -1;
    block.tabIndex = 0;
    block.focus();
  }

  /** Highlight the box and the text of the block that `target` belongs to. A null `target` clears the highlight. */
  #highlightBlock(target) {
    if (target?.classList.contains("highlighted")) return;
    this.element.querySelectorAll(".highlighted").forEach((element) => element.classList.remove("highlighted"));
    if (!target) return;
    const box = findBlockElement(this.imagePane, target.dataset.block);
    const block = findBlockElement(this.textPane, target.dataset.block);
    box?.classList.add("highlighted");
    block?.classList.add("highlighted");
    if (target === box && block) this.#scrollBlockToBox(block, box);
  }

  /** If `block` is out of view, scroll the text pane to align it with `box`, which stays under the pointer. */
  #scrollBlockToBox(block, box) {
    const blockRect = block.getBoundingClientRect();
    const paneRect = this.textPane.getBoundingClientRect();
    if (blockRect.top >= Math.max(paneRect.top, 0) && blockRect.bottom <= Math.min(paneRect.bottom, innerHeight)) return;
    const top = blockRect.top - Math.max(paneRect.top, box.getBoundingClientRect().top);
    this.textPane.scrollBy({ top, behavior: "smooth" });
  }
}

const formatPercent = (ratio) => `${(100 * ratio).toFixed(3)}%`;
const computeArea = ([left, top, right, bottom]) => (right - left) * (bottom - top);
const findBlockElement = (pane, blockIndex) => pane.querySelector(`[data-block="${blockIndex}"]`);

/** Return the block's type, followed by its source if that is the text layer, or else by its confidence. */
function formatBlockLabel({ type, source, confidence }) {
  const typeName = type.replace("_", " ");
  if (source === "text_layer") return `${typeName} · from the PDF’s text`;
  return confidence == null ? typeName : `${typeName} · ${Math.round(100 * confidence)}%`;
}

/** Return what an `ok` page was validated against, or "" for any other status. */
function describeChecks({ status, checked }) {
  if (status !== "ok") return "";
  if (checked.includes("text_layer")) return "Agrees with the PDF’s own text";
  return "Agrees with the ink; no text layer confirms the wording";
}
