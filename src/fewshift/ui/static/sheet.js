// The static labelling page. It edits one CSV sheet and stores answers in localStorage, without a server.

import { formatCsv, parseCsv } from "./csv.js";
import { askQuestion, openZoomDialog } from "./dialogs.js";
import { NONE, createElement, formatCount, getById, showNotice, showSaveStatus } from "./dom.js";
import { enqueueUpdate } from "./queue.js";
import * as stage from "./stage.js";
import { createStorage } from "./storage.js";

const { images, classes, header, file, blind, key: storagePrefix } = JSON.parse(getById("sheet").textContent);
const MAX_ASPECT_RATIO_ERROR = 0.03; // between an original and its embedded copy, from rounding

// Each answer, { label, note }, has its own storage key, so tabs do not overwrite each other's answers.
const storage = createStorage(storagePrefix);

const getCard = (id) => ({ id, name: images[id].cells[0], guesses: images[id].guesses, label: storage.read(id)?.label });
const getCards = () => images.map((_, id) => getCard(id));
const getImageUrl = (id) => images[id].url ?? "data:,";
const isUnanswered = (card) => card.label === undefined;
const undoStack = []; // each item is a list of [image index, previous answer]
let currentIndex = 0; // equals images.length when every image has an answer

function getKnownClasses() {
  const labels = getCards().map((card) => card.label);
  return [...new Set([...classes, ...(storage.read("added") ?? []).filter((name) => labels.includes(name)), NONE])];
}

// `answers` are [image index, label, note]. A label of null clears the answer. They form one undo step.
function setAnswers(answers) {
  if (answers.length) undoStack.push(answers.map(([id]) => [id, storage.read(id)]));
  let knownClasses = getKnownClasses();
  for (const [id, enteredLabel, note] of answers) {
    const label = knownClasses.find((name) => name.toLowerCase() === enteredLabel?.toLowerCase()) ?? enteredLabel;
    const isNew = label && label !== NONE && !classes.includes(label);
    if (isNew) {
      storage.write("added", [...new Set([...(storage.read("added") ?? []), label])]);
      knownClasses = [...new Set([...knownClasses, label])];
    }
    storage.write(id, label === null ? null : { label, note: label ? (isNew ? note : "") : "cannot tell" });
  }
}

// Export and import. A page can neither read the CSV file unasked nor learn whether a download
// succeeded, so it says "saved" only of answers that Open has found in the file.

const serializeAnswers = () => JSON.stringify(images.map((_, id) => storage.read(id)));
let lastSync = { answers: serializeAnswers(), text: "kept in this browser", state: "pending" };
const hasUnsavedChanges = () => lastSync.answers !== serializeAnswers();

function downloadCsv() {
  const rows = images.map(({ cells }, id) => [
    ...cells.with(1, storage.read(id)?.label ?? ""),
    storage.read(id)?.note ?? "",
  ]);
  // Spreadsheet applications need the byte-order mark to detect UTF-8.
  const blob = new Blob(["\ufeff", formatCsv([[...header, "note"], ...rows])], { type: "text/csv" });
  createElement("a", { href: URL.createObjectURL(blob), download: file }).click();
  lastSync = { answers: serializeAnswers(), text: "download started", state: "" };
  showNotice(`Look for ${file} in your downloads, and move it over the one beside this page. If it is not there, press Save again.`);
  showCounts();
}

async function readAnswers(csvFile) {
  const idByKey = new Map(images.flatMap(({ cells }, id) => [cells[0], cells.at(-1)].map((key) => [key, id])));
  const rows = parseCsv(await csvFile.text()).filter((row) => idByKey.has(row.digest || row.path));
  if (!rows.length) throw new Error(`${csvFile.name} lists none of this sheet's images.`);
  return rows
    .filter((row) => row.label || row.note === "cannot tell")
    .map((row) => [idByKey.get(row.digest || row.path), row.label ?? "", row.note ?? ""]);
}

async function importCsv(csvFile) {
  const answers = await readAnswers(csvFile);
  const isDifferent = ([id, label]) => storage.read(id)?.label.toLowerCase() !== label.toLowerCase();
  const conflicts = answers.filter((answer) => storage.read(answer[0]) && isDifferent(answer));
  const question = `${csvFile.name} and this page disagree on ${formatCount(conflicts.length, "image")}.`;
  const choices = [
    ["Use the file's answers", "file"],
    ["Keep this page's", "page"],
  ];
  const preferred = conflicts.length ? await askQuestion(question, choices) : "file";
  if (!preferred) return;
  setAnswers(answers.filter((answer) => isDifferent(answer) && (preferred === "file" || !conflicts.includes(answer))));
  const importedIds = new Set(answers.map(([id]) => id));
  if (!answers.some(isDifferent) && getCards().every((card) => isUnanswered(card) || importedIds.has(card.id))) {
    lastSync = { answers: serializeAnswers(), text: `saved in ${csvFile.name}`, state: "done" };
  }
  showNotice(`Read ${formatCount(answers.length, "answer")} from ${csvFile.name}.`);
  await showNext(isUnanswered);
}

// Rendering

function loadAspectRatio(url) {
  const image = createElement("img", { src: url });
  return new Promise((resolve) => {
    image.onload = image.onerror = () => resolve(image.naturalWidth / image.naturalHeight); // NaN on an error
  });
}

// A file of another shape at the original's path is another image.
async function zoomCard({ id, name }) {
  const { originalUrl } = images[id];
  const [original, copy] = await Promise.all([originalUrl ?? "data:,", getImageUrl(id)].map(loadAspectRatio));
  if (Math.abs(original / copy - 1) < MAX_ASPECT_RATIO_ERROR) openZoomDialog(originalUrl, name);
  else openZoomDialog(getImageUrl(id), name, "This is the page's small copy. The original cannot be opened from here.");
}

function showCounts() {
  const cards = getCards();
  const getIdsWithLabel = (label) => cards.filter((card) => card.label === label).map((card) => card.id);
  const describeClass = (name) => {
    const ids = getIdsWithLabel(name);
    return { name, isNew: !classes.includes(name), count: ids.length, examples: ids.slice(0, 3) };
  };
  stage.showClasses(getKnownClasses().map(describeClass), getIdsWithLabel("").length);
  stage.showThumbnails(cards);
  const answeredCount = cards.length - getIdsWithLabel(undefined).length;
  const { text, state } = hasUnsavedChanges() ? { text: "not saved yet", state: "pending" } : lastSync;
  if (answeredCount) showSaveStatus(`${answeredCount} of ${cards.length}, ${text}`, state);
  else showSaveStatus(`0 of ${cards.length}`, "");
  getById("save").disabled = !answeredCount;
  getById("undo").disabled = !undoStack.length;
  getById("skip").disabled = !(currentIndex in images);
}

const isSkipped = (card) => card.label === "";

function createEndMessage() {
  const skippedCount = getCards().filter(isSkipped).length;
  const onclick = () => enqueueUpdate(() => showNext(isSkipped));
  const text = `Look again at the ${formatCount(skippedCount, "image")} that you could not tell`;
  const buttons = skippedCount ? [createElement("button", { onclick }, text)] : [];
  return createElement("p", {}, "Every image has an answer. Press Save.", ...buttons);
}

async function showImage(id) {
  currentIndex = id;
  const prompt = blind ? "Which class is this? It is a fair sample, so no guess is shown." : "Which class is this?";
  if (id in images) await stage.showCard(getCard(id), prompt);
  else stage.showInFrame(createEndMessage(), "");
  showCounts();
  getById("strip").children[id]?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Shows the first matching card from `startIndex`, wrapping around.
function showNext(isMatch, startIndex = currentIndex) {
  const matches = getCards().filter(isMatch);
  return showImage((matches.find((card) => card.id >= startIndex) ?? matches[0])?.id ?? images.length);
}

function applyLabel(label) {
  if (!(currentIndex in images)) return null;
  setAnswers([[currentIndex, label, "new class"]]);
  return showNext(isUnanswered);
}

function undoAnswer() {
  if (!undoStack.length) return null;
  const previousAnswers = undoStack.pop();
  for (const [id, answer] of previousAnswers.toReversed()) storage.write(id, answer);
  return showImage(previousAnswers[0][0]);
}

const createStepHandler = (offset) => () =>
  enqueueUpdate(() => currentIndex + offset in images && showImage(currentIndex + offset));

stage.initializePage({
  getImageUrl,
  applyLabel,
  undoAnswer,
  zoomCard: (card) => enqueueUpdate(() => getById("zoom") || zoomCard(card)),
  revisitCard: (card) => showImage(card.id),
  keyHandlers: { ArrowLeft: createStepHandler(-1), ArrowRight: createStepHandler(1) },
});
getById("skip").onclick = () => enqueueUpdate(() => showNext(isUnanswered, currentIndex + 1));
getById("save").onclick = downloadCsv;
getById("open").onclick = () => getById("file").click();
getById("file").onchange = ({ target }) =>
  enqueueUpdate(() => importCsv(target.files[0]).finally(() => (target.value = "")));
window.addEventListener("storage", showCounts);
window.addEventListener("beforeunload", (event) => hasUnsavedChanges() && event.preventDefault());
showCounts();
showNotice(
  getCards().every(isUnanswered)
    ? `If ${file} has labels already, press Open and choose it, to go on from there.`
    : `This browser kept these answers, and ${file} may lack them. Press Save, or Open to check.`,
);
enqueueUpdate(() => showNext(isUnanswered));
