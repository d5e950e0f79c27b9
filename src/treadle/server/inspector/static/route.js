// What is shown is named by the address's fragment, as in #run=order-1&tab=state&step=3.

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** A link to this view with some changes. Null removes a part. */
export function link(changes, base = route()) {
  const parts = Object.entries({ ...base, ...changes }).filter(([, value]) => value != null);
  return `#${new URLSearchParams(parts)}`.replace(/=$/, "").replace(/^#$/, "#runs");
}

const FILTERS = ["status", "workflow", "parent", "q", "tag", "caller", "from", "to", "cursor"];

/** The parts of the address that filter and page the list of runs. */
export const filters = () =>
  Object.fromEntries(Object.entries(route()).filter(([name]) => FILTERS.includes(name)));

/** A link to a run, which keeps the list as it is. */
export const runLink = (run, more) => link({ run, ...more }, filters());

export const go = (href) => location.assign(href);

/** Change the view without a new entry in the browser's history. */
export const adjust = (changes) => location.replace(link(changes));
