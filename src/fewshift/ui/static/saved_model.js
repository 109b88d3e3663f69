// The model that is saved in the run's directory: whether it is up to date, its files, and the next commands.

import { createButtonRow, openDialog } from "./dialogs.js";
import { createElement, formatCount, getById } from "./dom.js";
import { requestJson } from "./requests.js";

export function showModelStatus(unfittedCount) {
  Object.assign(getById("model"), {
    textContent: unfittedCount ? `Model lacks ${formatCount(unfittedCount, "answer")}` : "Model is up to date",
    className: unfittedCount ? "outdated" : "",
  });
}

export async function openModelDialog(unfittedCount) {
  const { headline, lines, warnings, directory, steps } = await requestJson("model");
  const outdatedWarning =
    `This is the saved model, which lacks ${formatCount(unfittedCount, "answer")}. ` +
    "It is the one that predicts until you press Finish.";
  const createWarning = (text) => createElement("p", { className: "warning" }, text);
  const renderStep = ([advice, command]) => [`${advice}:`, createElement("pre", {}, createElement("code", {}, command))];
  const close = openDialog(
    { id: "finished" },
    createElement("h2", { tabIndex: -1, autofocus: true }, headline),
    ...(unfittedCount ? [createWarning(outdatedWarning)] : []),
    createElement("p", {}, lines.join(" ")),
    ...warnings.map(createWarning),
    createElement(
      "p",
      {},
      `It is saved in ${directory}, with its report and `,
      createElement("a", { href: "predictions.csv", download: "predictions.csv" }, "predictions.csv"),
      ". Ctrl-C in the terminal stops the app.",
    ),
    ...steps.flatMap(renderStep),
    createButtonRow(
      createElement("button", { onclick: () => close() }, "Back to labelling"),
      createElement("a", { className: "primary", href: "report", target: "_blank" }, "Open the report"),
    ),
  );
}
