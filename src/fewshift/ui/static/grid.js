// The image grid for batch confirmation. A tile's `claim` is the label saved when it is confirmed.

import { createElement, formatCount } from "./dom.js";
import { zoomCard } from "./heatmap.js";
import { getImageUrl } from "./requests.js";
import { createStorage } from "./storage.js";

// The tiles that the user has excluded from confirmation. They outlive the grid and the page.
const exceptions = createStorage("fewshift-exceptions");
const unloadedTiles = new WeakSet();
const getStorageKey = (card) => `${card.id}/${card.claim}`;

export const isException = (card) => unloadedTiles.has(card) || Boolean(exceptions.read(getStorageKey(card)));

// `onConfirm(event)` is the handler of the confirm button.
export async function createGrid(tiles, onConfirm) {
  const confirmButton = createElement("button", { id: "confirm", className: "primary", onclick: onConfirm });

  function updateConfirmButton() {
    const count = tiles.filter(isException).length;
    const suffix = count ? `, then label ${formatCount(count, "exception")}` : "";
    confirmButton.replaceChildren(`Confirm ${tiles.length - count}${suffix} `, createElement("kbd", {}, "Enter"));
  }

  function createTile(card) {
    const image = createElement("img", { src: getImageUrl(card.id, "small"), alt: card.name });
    const toggleButton = createElement("button", { title: card.name }, image);
    const showMark = () => {
      toggleButton.ariaPressed = String(isException(card));
      updateConfirmButton();
    };
    showMark();
    toggleButton.onclick = () => {
      exceptions.write(getStorageKey(card), toggleButton.ariaPressed === "true" ? null : true);
      showMark();
    };
    image.onerror = () => {
      unloadedTiles.add(card);
      showMark();
    };
    const onclick = () => zoomCard(card);
    const zoomButton = createElement("button", { className: "corner-button", ariaLabel: "Zoom", onclick }, "+");
    const caption = card.doubt ? [createElement("b", {}, card.claim), ` or ${card.doubt}?`] : [];
    return createElement("figure", {}, toggleButton, zoomButton, createElement("figcaption", {}, ...caption));
  }

  const container = createElement(
    "div",
    { id: "grid" },
    createElement("div", { className: "tiles" }, ...tiles.map(createTile)),
    confirmButton,
  );
  await Promise.allSettled([...container.querySelectorAll("img")].map((image) => image.decode()));
  return container;
}
