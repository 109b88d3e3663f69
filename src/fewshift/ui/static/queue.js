// Updates run sequentially. Answers are rejected while aria-busy is true, since they would be for an unseen image.

import { showNotice } from "./dom.js";

const MIN_DISPLAY_MS = 200;
// After a rejected answer, the rest of its burst would apply to the wrong images, so input must pause.
const MIN_PAUSE_MS = 700;
const REJECTED_MESSAGE = "That came too soon, and was not used. Look at the image, then answer.";

let lastUpdate = Promise.resolve();
let unlockTimer;
let pauseEndTime = 0;

export function enqueueUpdate(action) {
  clearTimeout(unlockTimer);
  document.body.ariaBusy = "true";
  const update = (lastUpdate = lastUpdate.then(action).catch((error) => showNotice(error.message)));
  update.then(() => {
    if (update !== lastUpdate) return;
    const delay = Math.max(MIN_DISPLAY_MS, pauseEndTime - performance.now());
    unlockTimer = setTimeout(() => (document.body.ariaBusy = "false"), delay);
  });
}

export const isRepeatedClick = (event) => event.detail > 1;

export function acceptInput(event) {
  const isAccepted = document.body.ariaBusy !== "true" && !isRepeatedClick(event);
  showNotice(isAccepted ? "" : REJECTED_MESSAGE);
  if (!isAccepted) {
    pauseEndTime = performance.now() + MIN_PAUSE_MS;
    enqueueUpdate(() => {});
  }
  return isAccepted;
}
