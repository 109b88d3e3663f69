// The labelling app's five modes.

import { openClassEditor } from "./class_editor.js";
import { createElement, formatCount, formatLabel, formatNumber, getById, showNotice, showSaveStatus } from "./dom.js";
import * as gallery from "./gallery.js";
import { createGrid, isException } from "./grid.js";
import { zoomCard } from "./heatmap.js";
import { showProgress } from "./progress.js";
import { acceptInput, enqueueUpdate } from "./queue.js";
import { NoResponseError, getImageUrl, postWithRetries, requestJson } from "./requests.js";
import { openModelDialog, showModelStatus } from "./saved_model.js";
import * as stage from "./stage.js";

const POLL_INTERVAL_MS = 250;

const tagCards = (cards, picked) => cards.map((card) => ({ ...card, picked }));

let state = { version: 0 }; // the latest state received from the server
// The view displays `queue[0]`, or else the gallery or the grid of `tiles`. Polling never replaces a non-empty view.
let view = { mode: "teach", predictedClass: null, queue: [], tiles: [] };
let pollError = null; // the message of the last poll, if it failed
const undoStack = []; // items are { step, view }

const MODES = {
  teach: {
    loadItems: () => ({ queue: tagCards(state.next.slice(0, 1), "informative") }),
    getPrompt: () => "Which class is this?",
    getEmptyMessage: () => (state.learning ? "Choosing the next image…" : "No image is left to ask about."),
  },
  confirm: {
    loadItems: async (predictedClass) => ({
      tiles: await requestJson(`grid?${new URLSearchParams({ guess: predictedClass })}`),
    }),
    getPrompt: () => `The model calls these “${view.predictedClass}”. Mark any that are not.`,
    getEmptyMessage: () => `It calls no unlabelled image “${view.predictedClass}”. Choose another class.`,
    picked: { confirmed: "confirmed", exception: "corrected" },
  },
  review: {
    loadItems: () => ({ tiles: state.doubtful }),
    getPrompt: () => "Your label is in bold. Mark any that are wrong.",
    getEmptyMessage: () => "None of your labels looks wrong to the model.",
    picked: { confirmed: "reviewed", exception: "reviewed" },
  },
  measure: {
    loadItems: () => ({ queue: tagCards(state.sample.slice(0, 1), "held out") }),
    getPrompt: () => `A fair sample, with no guess shown: ${state.heldOut} of about ${state.sampleWanted}.`,
    getEmptyMessage: () => "No image is left that could measure the model fairly.",
  },
  browse: { loadItems: () => ({}), getPrompt: () => MODES.teach.getPrompt() },
};

// Server requests

async function postChange(route, body) {
  showSaveStatus("Saving…", "");
  try {
    const reply = await postWithRetries(route, body);
    showSaveStatus("", "");
    applyState(reply.state);
    return reply;
  } catch (error) {
    const isUnknown = error instanceof NoResponseError;
    showSaveStatus(isUnknown ? "No reply" : "Not saved", "failed");
    throw new Error(`That ${isUnknown ? "may not be" : "was not"} saved, though every earlier answer is. ${error.message}`);
  }
}

function applyState(newState) {
  if (newState.version < state.version) return;
  if (newState.problem && newState.problem !== state.problem) showNotice(newState.problem);
  state = newState;
  if (!["Saving…", "Not saved"].includes(getById("saved").textContent)) {
    showSaveStatus(state.answers ? `${formatNumber(state.answers)} saved in labels.csv` : "", "done");
  }
  document.body.classList.toggle("learning", state.learning);
  document.querySelector("nav [value=review] small").textContent = state.doubtful.length || "";
  stage.showClasses(state.classes, state.untold);
  stage.showThumbnails(state.recent);
  showProgress(state);
  showModelStatus(state.unfitted);
  stage.preloadImages(view.mode === "measure" ? state.sample : state.next);
}

async function pollState() {
  try {
    applyState(await requestJson("state"));
    if (getById("notice").textContent === pollError) showNotice("");
    pollError = null;
    reloadViewIfEmpty();
  } catch (error) {
    pollError = error.message;
    if (!getById("notice").textContent.includes(error.message)) showNotice(error.message);
  }
  setTimeout(pollState, document.hidden ? 10 * POLL_INTERVAL_MS : POLL_INTERVAL_MS);
}

// Rendering

const isEmpty = ({ queue, tiles }) => !queue.length && !tiles.length;

// Confirm starts at the most predicted class, and returns to it if its own class is gone.
function createEmptyView(overrides) {
  const nextView = { ...view, queue: [], tiles: [], ...overrides };
  if (state.classes.some(({ name }) => name === nextView.predictedClass)) return nextView;
  const mostPredicted = state.classes.reduce((best, other) => (other.guessed > best.guessed ? other : best));
  return { ...nextView, predictedClass: mostPredicted.name };
}

function reloadViewIfEmpty() {
  const cards = { teach: state.next, measure: state.sample }[view.mode];
  const mayHaveNewCards = cards?.length || (view.learning && !state.learning);
  const canReload = () => isEmpty(view) && (view.mode !== "browse" || gallery.isIncomplete());
  if (canReload() && mayHaveNewCards) enqueueUpdate(() => canReload() && renderView(view));
}

async function renderView(nextView) {
  const mode = MODES[nextView.mode];
  view = isEmpty(nextView)
    ? { ...nextView, learning: state.learning, ...(await mode.loadItems(nextView.predictedClass)) }
    : nextView;
  const [card] = view.queue;
  if (card) {
    const relabelPrompt = card.label === null ? null : `You answered “${formatLabel(card.label)}”. Which class is it?`;
    await stage.showCard(card, relabelPrompt ?? (mode.picked ? MODES.teach : mode).getPrompt());
  } else if (view.mode === "browse") {
    await gallery.showGallery(state);
  } else if (view.tiles.length) {
    stage.showInFrame(await createGrid(view.tiles, confirmTiles), mode.getPrompt());
  } else {
    stage.showInFrame(createElement("p", {}, mode.getEmptyMessage()), "");
  }
  if (!card && view.mode === "confirm") stage.markSelectedLabel(view.predictedClass);
  document.body.dataset.view = card ? "card" : view.mode;
  for (const tab of document.querySelectorAll("nav button")) tab.ariaPressed = String(tab.value === view.mode);
  getById("undo").disabled = !undoStack.length;
  stage.showThumbnails(state.recent);
}

// User actions

async function saveAnswers(cards, getLabel, nextView) {
  const answers = cards.map((card) => ({ id: card.id, label: getLabel(card), picked: card.picked, was: card.label }));
  const { step, kept } = await postChange("answers", { answers });
  undoStack.push({ step, view });
  gallery.clearSelection();
  if (kept.length) {
    showNotice(`${formatCount(kept.length, "image")} already had an answer, perhaps from another tab, and that stands.`);
  }
  await renderView(nextView);
}

async function applyLabel(label) {
  const [card, ...queue] = view.queue;
  if (card) {
    const tiles = view.tiles.filter((tile) => tile.id !== card.id);
    await saveAnswers([card], () => label, { ...view, queue, tiles });
  } else if (view.mode === "browse") {
    const cards = gallery.getSelectedCards().filter((selected) => label !== null || selected.label !== null);
    if (cards.length) await saveAnswers(cards, () => label, view);
    else showNotice("Select some images first.");
  } else if (view.mode === "confirm") {
    await renderView(createEmptyView({ predictedClass: label }));
  }
}

async function editClass(name, newName) {
  const { step } = await postChange("class", { name, new_name: newName });
  undoStack.push({ step, view });
  // The cards on show may name the old class, and confirming them would bring it back.
  await renderView(createEmptyView({ predictedClass: view.predictedClass === name ? newName : view.predictedClass }));
}

function confirmTiles(event) {
  if (view.queue.length || !view.tiles.length) return;
  // If tiles are below the viewport, Enter scrolls instead of confirming.
  const gridElement = getById("grid");
  const hasHiddenTiles =
    gridElement.scrollHeight - gridElement.scrollTop - gridElement.clientHeight > getById("confirm").offsetHeight;
  if (hasHiddenTiles && event.key) return gridElement.scrollBy({ top: 0.9 * gridElement.clientHeight });
  if (!acceptInput(event)) return;
  enqueueUpdate(() => {
    const { picked } = MODES[view.mode];
    const filterTiles = (isMarked) => view.tiles.filter((card) => isException(card) === isMarked);
    const exceptions = tagCards(filterTiles(true), picked.exception);
    const confirmed = tagCards(filterTiles(false), picked.confirmed);
    return saveAnswers(confirmed, (card) => card.claim, createEmptyView({ queue: exceptions }));
  });
}

async function undoAnswer() {
  if (!undoStack.length) return;
  await postChange("undo", { step: undoStack.at(-1).step });
  await renderView(undoStack.pop().view);
}

function revisitCard(card) {
  const unlabeledCards = view.queue.filter((queued) => queued.label === null && queued.id !== card.id);
  return renderView({ ...view, queue: [card, ...unlabeledCards] });
}

const switchMode = (mode) => renderView(createEmptyView({ mode }));

async function finishSession() {
  Object.assign(getById("finish"), { disabled: true, textContent: "Finishing…" });
  try {
    applyState((await requestJson("finish", { method: "POST" })).state);
    await openModelDialog(state.unfitted);
  } finally {
    Object.assign(getById("finish"), { disabled: false, textContent: "Finish" });
  }
}

stage.initializePage({ getImageUrl, applyLabel, undoAnswer, zoomCard, revisitCard, keyHandlers: { Enter: confirmTiles } });
gallery.initializeGallery({ requestReload: () => renderView(view), revisitCard });
const enqueueClassEdit = (name, newName) => enqueueUpdate(() => editClass(name, newName));
getById("edit-classes").onclick = () =>
  enqueueUpdate(() => getById("class-editor") || openClassEditor(state.classes, enqueueClassEdit));
getById("model").onclick = () => enqueueUpdate(() => getById("finished") || openModelDialog(state.unfitted));
getById("finish").onclick = () => enqueueUpdate(finishSession);
for (const tab of document.querySelectorAll("nav button"))
  tab.onclick = () => enqueueUpdate(() => switchMode(tab.value));
enqueueUpdate(async () => {
  await pollState();
  await renderView(view);
});
