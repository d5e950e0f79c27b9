// Numbers and times, for reading.

export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return seconds < 172800
    ? `${(seconds / 3600).toFixed(1)} h`
    : `${Math.round(seconds / 86400)} days`;
}

/** The time of day if that is today, and the date too if not. */
export function moment(seconds) {
  const date = new Date(seconds * 1000);
  if (date.toDateString() === new Date().toDateString()) return date.toLocaleTimeString();
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleString([], {
    year,
    month: "short",
    day: "numeric",
    hour: "numeric",
    minute: "2-digit",
  });
}

/** A run's status, unless it can't go on as that suggests. */
export const statusOf = ({ status, problem, is_suspended }) =>
  is_suspended ? "suspended" : problem ? "stuck" : status;
