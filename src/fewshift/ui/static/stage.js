// The labelling UI shared by the app and the static page: one image and the class buttons.
// A card is { id, name, label, guesses }, where `guesses` lists the predicted classes.

import { askClassName } from "./dialogs.js";
import { NONE, createElement, formatLabel, getById, showNotice } from "./dom.js";
import { acceptInput, enqueueUpdate, isRepeatedClick } from "./queue.js";

const SHORTCUT_KEYS = [..."1234567890abcdefghijklmnopqrstuvwxyz"];
const IME_KEY_CODE = 229;

// Set by initializePage: { getImageUrl, applyLabel, undoAnswer, zoomCard, revisitCard, keyHandlers }.
let page;
let currentCard = null;

// A `label` of null clears the answer.
function submitLabel(event, label) {
  // An image that failed to load can only be skipped or cleared.
  if ((label && getById("frame").querySelector(".load-error")) || !acceptInput(event)) return;
  enqueueUpdate(() => page.applyLabel(label));
  closeSearch();
}

// Image display

let preloadedImages = new Map();

function loadImage({ id, name }) {
  if (preloadedImages.has(id)) return preloadedImages.get(id);
  const image = createElement("img", { id: "picture", src: page.getImageUrl(id, "large"), alt: name });
  return image.decode().then(
    () => {
      // Limit upscaling to 4x or 256 px, whichever is larger, so that small images stay legible.
      const maxSize = Math.max(4 * Math.max(image.naturalWidth, image.naturalHeight), 256);
      image.style.maxWidth = image.style.maxHeight = `${maxSize}px`;
      return image;
    },
    () => null,
  );
}

export function preloadImages(cards) {
  preloadedImages = new Map(cards.map((card) => [card.id, loadImage(card)]));
}

export async function showCard(card, prompt) {
  const image = await loadImage(card);
  const content = image
    ? createElement("button", { onclick: () => page.zoomCard(card), title: "Zoom (Space)" }, image)
    : createElement(
        "p",
        { className: "load-error" },
        "This image cannot be shown. Its file may have moved or changed.",
      );
  showInFrame(content, prompt, card);
}

export function showInFrame(content, prompt, card = null) {
  currentCard = card;
  if (content.parentNode !== getById("frame")) getById("frame").replaceChildren(content); // keeps its focus
  getById("prompt").textContent = prompt;
  getById("name").textContent = currentCard?.name ?? "";
  enableAnswersFor(card ? [card] : []);
  const predictions = currentCard?.guesses ?? [];
  const createPredictionButton = (name) =>
    createElement("button", { onclick: (event) => submitLabel(event, name), title: `Its guess: ${name}` }, name);
  getById("likely").replaceChildren(...predictions.map(createPredictionButton));
  for (const [name, button] of buttonByLabel) button.classList.toggle("guess", name === predictions[0]);
  markSelectedLabel(currentCard?.label);
}

export function enableAnswersFor(cards) {
  getById("new").disabled = getById("untold").disabled = !cards.length;
  getById("clear").hidden = !cards.some((card) => typeof card.label === "string");
}

// Class buttons. Each is created once, so that a state update cannot replace it during a click.

const buttonByLabel = new Map([
  [NONE, getById("none")],
  ["", getById("untold")],
]);
let classByShortcut = new Map();

export function markSelectedLabel(label) {
  for (const [name, button] of buttonByLabel) button.ariaPressed = String(name === label);
}

// A class whose name is a shortcut key gets that key. New classes get only unused keys.
function assignShortcutKeys(classes) {
  const classByKey = new Map();
  const existingNames = classes.filter((classInfo) => !classInfo.isNew).map((classInfo) => classInfo.name);
  const newNameGroups = classes.filter((classInfo) => classInfo.isNew).map((classInfo) => [classInfo.name]);
  const candidateKeys = existingNames.some((name) => /^\d+$/.test(name)) ? SHORTCUT_KEYS.slice(10) : SHORTCUT_KEYS;
  for (const names of [existingNames, ...newNameGroups]) {
    const singleKeyNames = names.filter(
      (name) => SHORTCUT_KEYS.includes(name.toLowerCase()) && !classByKey.has(name.toLowerCase()),
    );
    for (const name of singleKeyNames) classByKey.set(name.toLowerCase(), name);
    const unusedKeys = candidateKeys.filter((key) => !classByKey.has(key));
    const remainingNames = names.filter((name) => !singleKeyNames.includes(name)).slice(0, unusedKeys.length);
    remainingNames.forEach((name, index) => classByKey.set(unusedKeys[index], name));
  }
  return classByKey;
}

function createClassButton(name) {
  const parts = [createElement("kbd"), createElement("span", {}, name), createElement("small"), createElement("i")];
  const button = createElement("button", { onclick: (event) => submitLabel(event, name), value: name }, ...parts);
  buttonByLabel.set(name, button);
  return getById("classes").appendChild(button);
}

// Each item of `allClasses` is { name, isNew, count, examples }.
export function showClasses(allClasses, skippedCount) {
  const classes = allClasses.filter((classInfo) => classInfo.name !== NONE);
  const existingCount = classes.filter((classInfo) => !classInfo.isNew).length;
  document.body.dataset.classCount =
    existingCount <= 5 ? "small" : existingCount <= 10 ? "medium" : existingCount <= 24 ? "large" : "xlarge";
  classByShortcut = assignShortcutKeys(classes);
  const keyByClass = new Map([...classByShortcut].map(([key, name]) => [name, key]));
  const names = new Set(classes.map((classInfo) => classInfo.name));
  for (const button of [...getById("classes").children].filter((child) => !names.has(child.value))) {
    buttonByLabel.delete(button.value);
    button.remove();
  }
  for (const { name, count, examples } of classes) {
    const [keyLabel, , countLabel, exampleList] = (buttonByLabel.get(name) ?? createClassButton(name)).children;
    keyLabel.textContent = keyByClass.get(name) ?? "";
    countLabel.textContent = count;
    if (exampleList.dataset.ids === examples.join()) continue;
    exampleList.dataset.ids = examples.join();
    const createExampleImage = (id) =>
      createElement("img", { loading: "lazy", alt: "", src: page.getImageUrl(id, "small") });
    exampleList.replaceChildren(...examples.map(createExampleImage));
  }
  const outlierCount = allClasses.find((classInfo) => classInfo.name === NONE).count;
  const counts = { none: outlierCount, new: classes.length - existingCount, untold: skippedCount };
  for (const [id, count] of Object.entries(counts)) getById(id).lastChild.textContent = count || "";
}

function filterClasses(text) {
  const query = text.trim().toLowerCase();
  const classButtons = [...getById("classes").children];
  for (const button of classButtons) button.hidden = !button.value.toLowerCase().includes(query);
  const exactMatch = classButtons.find((button) => button.value.toLowerCase() === query);
  return query && (exactMatch ?? classButtons.find((button) => !button.hidden))?.value;
}

function closeSearch() {
  getById("search").value = "";
  filterClasses("");
  getById("search").blur();
}

async function addClass(event) {
  if (getById("frame").querySelector(".load-error") || !acceptInput(event)) return;
  const texts = {
    title: "A new class",
    hint: "The model will learn it from your labels. For an image that it should refuse, choose “None of these”.",
    value: getById("search").value,
    submitText: "Add, and label",
  };
  closeSearch();
  const name = await askClassName(texts, [...getById("classes").children].map((button) => button.value));
  if (name) enqueueUpdate(() => page.applyLabel(name));
}

// Thumbnail strip. Clicking a thumbnail reopens its card.

const thumbnailById = new Map();

export function showThumbnails(cards) {
  const stripButtons = cards.map((card) => {
    if (!thumbnailById.has(card.id)) {
      const image = createElement("img", { loading: "lazy", alt: "", src: page.getImageUrl(card.id, "small") });
      thumbnailById.set(card.id, createElement("button", { title: card.name }, image, createElement("span")));
    }
    const thumbnail = thumbnailById.get(card.id);
    thumbnail.onclick = () => enqueueUpdate(() => page.revisitCard(card));
    thumbnail.lastChild.textContent = formatLabel(card.label);
    thumbnail.ariaCurrent = String(card.id === currentCard?.id);
    return thumbnail;
  });
  const strip = getById("strip");
  const isUnchanged =
    stripButtons.length === strip.children.length &&
    stripButtons.every((button, index) => button === strip.children[index]);
  if (!isUnchanged) strip.replaceChildren(...stripButtons);
}

// Keyboard handling

function handleKeydown(event) {
  const { key, target } = event;
  const isTyping = target.matches("input, select");
  // Ignore auto-repeat, which would submit a label or activate the focused button repeatedly.
  if (event.repeat && (key === "Enter" || (!isTyping && key !== "Tab" && !key.startsWith("Arrow")))) {
    return event.preventDefault();
  }
  const hasModifier = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  const activatesButton = target.matches("button, a") && (key === " " || key === "Enter");
  let action;
  // Safari ends the composition before it sends the Enter that confirms it.
  if (event.isComposing || event.keyCode === IME_KEY_CODE) return;
  if (document.querySelector("dialog[open]")) action = key === " " && getById("zoom") && (() => getById("zoom").click());
  else if (isTyping) action = target.id === "search" && SEARCH_KEY_HANDLERS[key];
  else if (hasModifier) action = key === "z" && COMMON_KEY_HANDLERS.Backspace;
  else if (classByShortcut.has(key.toLowerCase()))
    action = () => submitLabel(event, classByShortcut.get(key.toLowerCase()));
  else if (!activatesButton) action = COMMON_KEY_HANDLERS[key] ?? page.keyHandlers[key];
  if (!action) return;
  event.preventDefault();
  action(event);
}

const COMMON_KEY_HANDLERS = {
  "-": () => getById("none").click(),
  "+": () => getById("new").click(),
  "?": () => getById("untold").click(),
  "/": () => getById("search").focus(),
  " ": () => currentCard && page.zoomCard(currentCard),
  Delete: () => getById("clear").hidden || getById("clear").click(),
  Backspace: () => getById("undo").click(),
};

const SEARCH_KEY_HANDLERS = {
  Enter(event) {
    const className = filterClasses(event.target.value);
    if (className) submitLabel(event, className);
  },
  Escape: closeSearch,
};

export function initializePage(pageCallbacks) {
  page = pageCallbacks;
  getById("none").onclick = (event) => submitLabel(event, NONE);
  getById("untold").onclick = (event) => submitLabel(event, "");
  getById("clear").onclick = (event) => submitLabel(event, null);
  getById("new").onclick = addClass;
  getById("undo").onclick = (event) => isRepeatedClick(event) || enqueueUpdate(page.undoAnswer);
  getById("search").oninput = (event) => filterClasses(event.target.value);
  getById("answers").addEventListener("focusout", (event) => {
    if (!getById("answers").contains(event.relatedTarget)) closeSearch();
  });
  getById("notice").onclick = () => showNotice("");
  document.addEventListener("keydown", handleKeydown);
  // Prevent a clicked button from taking focus, or Space would activate it for the next image.
  document.addEventListener("mousedown", (event) => {
    if (!event.target.closest("button")) return;
    event.preventDefault();
    // Closing the search now would move the class buttons during the click.
    const keepsSearch = event.target.closest("#answers") && getById("search").value;
    if (!event.target.closest("dialog") && !keepsSearch) document.activeElement.blur();
  });
}
