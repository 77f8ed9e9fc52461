// Keeping a view up to date with what any process does.

const changes = new EventTarget();

/** Makes every poll go again now, after this page has changed something. */
export const changed = () => changes.dispatchEvent(new Event("change"));

document.addEventListener("visibilitychange", changed);

/** Calls `refresh` again and again, never twice at once, until `signal` aborts. A hidden tab asks nothing. */
export async function poll(signal, ms, refresh, report = () => {}) {
  let wake;
  changes.addEventListener("change", () => wake(), { signal });
  while (!signal.aborted) {
    const woken = new Promise((resolve) => (wake = resolve));
    await refresh().then(() => null, (error) => error).then((error) => signal.aborted || report(error));
    const timer = document.hidden ? null : setTimeout(wake, ms);
    await woken;
    clearTimeout(timer);
  }
}
