// The button that switches an image between its pixels and the saved model's heat map.

import { openZoomDialog } from "./dialogs.js";
import { createElement } from "./dom.js";
import { getImageUrl } from "./requests.js";

export function createHeatmapButton(id, image) {
  const [originalUrl, heatmapUrl] = [image.src, `heatmaps/${id}`];
  const title = "Where the saved model finds its evidence. Finish updates it";
  const button = createElement("button", { className: "heatmap-button", ariaPressed: "false", title }, "Heat map");
  button.onclick = (event) => {
    event.stopPropagation(); // a click elsewhere closes the zoom
    const isShown = button.ariaPressed !== "true";
    button.ariaPressed = String(isShown);
    button.textContent = isShown ? "Computing…" : "Heat map";
    image.addEventListener("load", () => (button.textContent = "Heat map"), { once: true });
    image.onerror = isShown ? showRefusal : null;
    image.src = isShown ? heatmapUrl : originalUrl;
  };

  async function showRefusal() {
    Object.assign(image, { onerror: null, src: originalUrl });
    const response = await fetch(heatmapUrl).catch(() => null);
    const reason = response?.ok === false ? await response.text() : "The app does not reply.";
    button.replaceWith(createElement("p", { className: "soft", role: "status" }, reason));
  }

  return button;
}

export function zoomCard({ id, name }) {
  const image = openZoomDialog(getImageUrl(id, "full"), name);
  image.after(createHeatmapButton(id, image));
}
