// Requests to the app's server, which persists each change before it responds.

const MAX_ATTEMPTS = 3;
const RETRY_DELAY_MS = 300;

export class NoResponseError extends Error {
  message = "The app does not reply. If it has stopped, run fewshift label again, and open the address that it prints.";
}

export const getImageUrl = (id, size) => `images/${id}/${size}`;

export async function requestJson(route, options) {
  let response, text;
  try {
    response = await fetch(route, options);
    text = await response.text();
  } catch {
    throw new NoResponseError();
  }
  if (!response.ok) throw new Error(text);
  return JSON.parse(text);
}

// A change may be saved although its response is lost. The server applies each Idempotency-Key once.
export async function postWithRetries(route, body) {
  const options = { method: "POST", body: JSON.stringify(body), headers: { "Idempotency-Key": crypto.randomUUID() } };
  for (let attempt = 1; ; attempt++) {
    try {
      return await requestJson(route, options);
    } catch (error) {
      if (attempt === MAX_ATTEMPTS || !(error instanceof NoResponseError)) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
  }
}
