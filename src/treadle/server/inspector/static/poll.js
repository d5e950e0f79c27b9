// Keeping a view fresh, through failures, while its tab is in sight.

const RETRY_MS = 1500;

/**
 * Call `look` until `signal` aborts, one call at a time. It gives the milliseconds until the next.
 * `report` gets each error, and null after each success. The function returned looks again at once.
 */
export function poll(look, report, signal) {
  let wake, isStale;
  const refresh = () => {
    isStale = true;
    wake?.();
  };
  document.addEventListener("visibilitychange", refresh, { signal });
  (async () => {
    while (!signal.aborted) {
      isStale = false;
      let pause = RETRY_MS;
      try {
        pause = await look();
        report(null);
      } catch (error) {
        if (!signal.aborted && error.status !== 0) report(error); // the top bar tells of an outage
      }
      if (isStale) continue;
      await new Promise((resolve) => {
        wake = resolve;
        if (!document.hidden) setTimeout(resolve, pause);
      });
    }
  })();
  return refresh;
}

/** A `report` that shows the error in `node`, and hides it when there is none. */
export const reportIn = (node) => (error) => {
  node.hidden = !error;
  if (error && node.textContent !== error.message) node.textContent = error.message;
};
