// Calls the node's REST routes. The browser adds the token, which it asked for as the page loaded.

const TIMEOUT_MS = 10_000;

class ApiError extends Error {
  constructor(status, errors) {
    const messages = errors.map((error) => error.message).join("; ") || `status ${status}`;
    super(status === 401 ? "The token was refused. Reload the page to enter it again." : `The node says: ${messages}`);
    Object.assign(this, { status, errors });
  }
}

/** Returns the body as text. The path is relative, so that the page works under a proxy's prefix. */
async function request(path, query = {}, options = {}) {
  // Unlike the page's own URL, this base never has a password in it, which `fetch` would refuse.
  const url = new URL(path, location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  let response;
  let body;
  try {
    response = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS), ...options });
    body = await response.text();
  } catch {
    throw new Error("The node does not answer.");
  }
  if (response.ok) return body;
  const isJson = response.headers.get("Content-Type")?.includes("json");
  throw new ApiError(response.status, (isJson && JSON.parse(body).errors) || []);
}

const requestJson = async (path, query) => JSON.parse(await request(path, query));
