// The paged gallery of all images. The answer buttons apply to its selected cards.

import { openDetails } from "./details.js";
import { createElement, formatCount, formatLabel, formatNumber, getById } from "./dom.js";
import { enqueueUpdate } from "./queue.js";
import { getImageUrl, requestJson } from "./requests.js";
import * as stage from "./stage.js";

const TYPING_DELAY_MS = 200;

const element = getById("gallery-template").content.firstElementChild;
const [form, tileList, footer] = element.children;
const [selectAllButton, rangeText, previousButton, nextButton] = footer.children;
const fields = form.elements;

let result = { cards: [], page: 0 };
let selectedIds = new Set();
let anchorIndex = 0; // where a Shift-click's range starts
let requestReload; // set by initializeGallery
let revisitCard;

export const getSelectedCards = () => result.cards.filter((card) => selectedIds.has(card.id));
export const clearSelection = () => selectedIds.clear();
// Whether a reload could add information without moving an image that the user is about to click.
export const isIncomplete = () => !result.cards.length || !(result.hasPredictions || selectedIds.size);

// The value of a filter's option is a query string.
const createOption = (text, parameters) => new Option(text, new URLSearchParams(parameters));

// `groups` has the options of each <optgroup>. A filter whose option is gone is reset.
function updateOptions(select, ...groups) {
  const { value } = select;
  select.querySelectorAll("optgroup").forEach((group, index) => {
    group.replaceChildren(...groups[index]);
    group.hidden = !groups[index].length;
  });
  select.value = value;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}

export async function showGallery({ classes, clusters }) {
  const createClassOptions = (parameter) => classes.map(({ name }) => createOption(name, { [parameter]: name }));
  const clusterOptions = clusters.map(({ size, isLikely }, cluster) =>
    createOption(`A group of ${formatNumber(size)}${isLikely ? ", likely" : ""}`, { cluster }),
  );
  updateOptions(fields.label, createClassOptions("label"));
  updateOptions(fields.prediction, createClassOptions("prediction"), clusterOptions);
  const query = new URLSearchParams({ name: fields.filename.value, order: fields.order.value, page: result.page });
  result = await requestJson(`gallery?${[query, fields.label.value, fields.prediction.value].join("&")}`);
  const { cards, page, pageSize, matchCount } = result;
  selectedIds = new Set(getSelectedCards().map((card) => card.id));
  tileList.replaceChildren(...cards.map(createTile));
  const [start, end] = [page * pageSize, page * pageSize + cards.length];
  const range = `${formatNumber(start + 1)}–${formatNumber(end)} of ${formatNumber(matchCount)}`;
  rangeText.textContent = matchCount ? range : "No image matches";
  previousButton.disabled = !page;
  nextButton.disabled = end >= matchCount;
  selectAllButton.disabled = !matchCount;
  stage.showInFrame(element, "");
  showSelection();
}

function showSelection() {
  const selected = getSelectedCards();
  result.cards.forEach((card, index) => {
    tileList.children[index].firstChild.ariaPressed = String(selectedIds.has(card.id));
  });
  selectAllButton.textContent = selected.length ? "Select none" : "Select all";
  getById("prompt").textContent = selected.length
    ? `Choose a class for ${formatCount(selected.length, "image")}.`
    : "Select images to label.";
  stage.enableAnswersFor(selected);
}

function toggleTile(event, index) {
  const shouldSelect = !selectedIds.has(result.cards[index].id);
  const ends = [event.shiftKey ? anchorIndex : index, index];
  for (const { id } of result.cards.slice(Math.min(...ends), Math.max(...ends) + 1)) {
    selectedIds[shouldSelect ? "add" : "delete"](id);
  }
  anchorIndex = index;
  showSelection();
}

function createTile(card, index) {
  const image = createElement("img", { loading: "lazy", src: getImageUrl(card.id, "small"), alt: card.name });
  const showDetails = () => enqueueUpdate(() => getById("details") || openDetails(card.id, revisitCard));
  const prediction = card.prediction ? [createElement("span", {}, card.prediction), ` ${card.confidence}`] : [];
  return createElement(
    "figure",
    {},
    createElement("button", { title: card.name, onclick: (event) => toggleTile(event, index) }, image),
    createElement("button", { className: "corner-button", ariaLabel: "Details", onclick: showDetails }, "i"),
    createElement(
      "figcaption",
      {},
      createElement("b", { className: card.doubt ? "suspected" : "" }, formatLabel(card.label)),
      createElement("small", { title: "The model's guess" }, ...(card.isHeldOut ? ["fair sample"] : prediction)),
    ),
  );
}

function goToPage(getPage) {
  enqueueUpdate(() => {
    result.page = Math.max(0, getPage(result.page));
    tileList.scrollTop = anchorIndex = 0;
    return requestReload();
  });
}

export function initializeGallery(callbacks) {
  ({ requestReload, revisitCard } = callbacks);
  let typingTimer;
  form.oninput = ({ target }) => {
    clearTimeout(typingTimer);
    if (target === fields.filename) typingTimer = setTimeout(() => goToPage(() => 0), TYPING_DELAY_MS);
    else goToPage(() => 0);
  };
  form.onsubmit = (event) => event.preventDefault();
  previousButton.onclick = () => goToPage((page) => page - 1);
  nextButton.onclick = () => goToPage((page) => page + 1);
  selectAllButton.onclick = () => {
    selectedIds = new Set(selectedIds.size ? [] : result.cards.map((card) => card.id));
    showSelection();
  };
}
