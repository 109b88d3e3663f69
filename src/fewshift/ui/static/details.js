// One image's details: its answer, its prediction, and the labelled images that are nearest to it.

import { createButtonRow, openDialog } from "./dialogs.js";
import { createElement, formatLabel } from "./dom.js";
import { createHeatmapButton, zoomCard } from "./heatmap.js";
import { enqueueUpdate } from "./queue.js";
import { getImageUrl, requestJson } from "./requests.js";

function describePrediction({ isHeldOut, prediction, confidence }) {
  if (isHeldOut) return "hidden, since this image measures the model";
  return prediction ? `${prediction}, ${confidence} sure` : "not ready yet";
}

export async function openDetails(id, revisitCard) {
  const card = await requestJson(`details/${id}`);
  const createFact = (term, text) => [createElement("dt", {}, term), createElement("dd", {}, text)];
  const createNeighbour = (neighbour) => {
    const onclick = () => {
      close();
      enqueueUpdate(() => openDetails(neighbour.id, revisitCard));
    };
    const image = createElement("img", { src: getImageUrl(neighbour.id, "small"), alt: "" });
    return createElement("button", { title: neighbour.name, onclick }, image, createElement("span", {}, neighbour.label));
  };
  const changeAnswer = () => {
    close();
    enqueueUpdate(() => revisitCard(card));
  };
  const answer = (formatLabel(card.label) || "none yet") + (card.doubt ? `, but it looks like ${card.doubt}` : "");
  const picture = createElement("img", { src: getImageUrl(id, "large"), alt: card.name });
  const close = openDialog(
    { id: "details", ariaLabel: card.name },
    createElement("button", { title: "Zoom", onclick: () => zoomCard(card) }, picture),
    createElement(
      "div",
      {},
      createElement("h2", {}, card.name),
      createElement("dl", {}, ...createFact("Your answer", answer), ...createFact("Its guess", describePrediction(card))),
      createHeatmapButton(id, picture),
      ...(card.neighbours.length ? [createElement("p", { className: "soft" }, "The nearest of your labels")] : []),
      createElement("div", { className: "neighbours" }, ...card.neighbours.map(createNeighbour)),
      createButtonRow(
        createElement("button", { onclick: () => close(), autofocus: true }, "Close"),
        createElement("button", { className: "primary", onclick: changeAnswer }, "Answer for it"),
      ),
    ),
  );
}
