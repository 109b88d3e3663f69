// Modal dialogs. Each is created when it opens, and removed when it closes.

import { NONE, createElement } from "./dom.js";

const NONE_SYNONYMS = /^(none|noneofthese|noclass|nothing|na)$/;

// Returns a function that closes the dialog.
export function openDialog(properties, ...children) {
  const dialog = document.body.appendChild(createElement("dialog", properties, ...children));
  dialog.addEventListener("close", () => dialog.remove());
  dialog.showModal();
  return () => {
    dialog.close();
    dialog.remove();
  };
}

export const createButtonRow = (...buttons) => createElement("p", { className: "line" }, ...buttons);

// `choices` are [text, value] pairs, of which the last is the default. Resolves to null on Escape.
export function askQuestion(question, choices) {
  return new Promise((resolve) => {
    const createButton = ([text, value], index) => {
      const isDefault = index === choices.length - 1;
      const onclick = () => {
        close();
        resolve(value);
      };
      return createElement("button", { onclick, autofocus: isDefault, className: isDefault ? "primary" : "" }, text);
    };
    const close = openDialog(
      { id: "question", onclose: () => resolve(null) },
      createElement("p", {}, question),
      createButtonRow(...choices.map(createButton)),
    );
  });
}

function askText({ title, hint, value, submitText }) {
  return new Promise((resolve) => {
    const constraints = { required: true, maxLength: 100, pattern: ".*\\S.*", autocomplete: "off" };
    const input = createElement("input", { value, ariaLabel: "Its name", placeholder: "Its name", ...constraints });
    const onsubmit = (event) => {
      event.preventDefault();
      close();
      resolve(input.value.trim());
    };
    const form = createElement(
      "form",
      { onsubmit },
      createElement("h2", {}, title),
      createElement("p", { className: "soft" }, hint),
      input,
      createButtonRow(
        createElement("button", { type: "button", onclick: () => close() }, "Cancel"),
        createElement("button", { className: "primary" }, submitText),
      ),
    );
    const close = openDialog({ id: "naming", onclose: () => resolve(null) }, form);
  });
}

// Resolves to one of `classNames`, to a new name, or to null if the user cancels.
export async function askClassName(texts, classNames) {
  const typed = await askText(texts);
  if (!typed) return null;
  const exactMatch = [...classNames, NONE].find((name) => name.toLowerCase() === typed.toLowerCase());
  const similarName = findSimilarName(typed, classNames);
  if (exactMatch || !similarName) return exactMatch ?? typed;
  const shownName = similarName === NONE ? "None of these" : similarName;
  return askQuestion(`Did you mean “${shownName}”?`, [
    [`No, “${typed}” is a class of its own`, typed],
    [`Yes, “${shownName}”`, similarName],
  ]);
}

const normalizeName = (name) => name.normalize("NFKD").toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

function findSimilarName(typed, classNames) {
  const query = normalizeName(typed);
  if (NONE_SYNONYMS.test(query)) return NONE;
  const extractDigits = (name) => name.replace(/\D/g, "");
  const maxDistance = Math.min(2, Math.floor(query.length / 4));
  const getDistance = (name) => computeEditDistance(query, normalizeName(name));
  return classNames
    .filter((name) => query && extractDigits(name) === extractDigits(typed) && getDistance(name) <= maxDistance)
    .sort((first, second) => getDistance(first) - getDistance(second))[0];
}

// The optimal string alignment distance, in which a transposition is one edit.
function computeEditDistance(first, second) {
  const rows = [Array.from({ length: second.length + 1 }, (_, column) => column)];
  for (let i = 1; i <= first.length; i++) {
    const row = (rows[i] = [i]);
    for (let j = 1; j <= second.length; j++) {
      const isTransposed = i > 1 && j > 1 && first[i - 1] === second[j - 2] && first[i - 2] === second[j - 1];
      const substitution = rows[i - 1][j - 1] + Number(first[i - 1] !== second[j - 1]);
      row[j] = Math.min(rows[i - 1][j] + 1, row[j - 1] + 1, substitution, isTransposed ? rows[i - 2][j - 2] + 1 : i + j);
    }
  }
  return rows.at(-1).at(-1);
}

// `url` is of the full-size image. `caption` says if it is only a copy. Returns the image element.
export function openZoomDialog(url, name, caption = "") {
  const image = createElement("img", { src: url, alt: name });
  image.onload = () => {
    image.style.setProperty("--aspect-ratio", image.naturalWidth / image.naturalHeight);
    image.scrollIntoView({ block: "center", inline: "center" });
  };
  const onclick = (event) => event.detail < 2 && close();
  const captions = caption ? [createElement("p", {}, caption)] : [];
  const close = openDialog({ id: "zoom", ariaLabel: "The image at full size", autofocus: true, onclick }, image, ...captions);
  return image;
}
