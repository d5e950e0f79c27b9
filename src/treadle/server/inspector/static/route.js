// What is shown is named by the address's fragment, as in #run=order-1&tab=state&step=3.

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** A link to this view with some changes. Null removes a part. */
export function link(changes, base = route()) {
  const parts = Object.entries({ ...base, ...changes }).filter(([, value]) => value != null);
  return `#${new URLSearchParams(parts)}`;
}

/** A link to a run, which keeps the list as it is filtered and paged. */
export function runLink(run, more) {
  const { status, workflow, parent, cursor } = route();
  return link({ run, ...more }, { status, workflow, parent, cursor });
}

export const go = (href) => location.assign(href);

/** Change the view without a new entry in the browser's history. */
export const adjust = (changes) => location.replace(link(changes));
