// The last minute of every model's traffic, from the differences between the counts of successive polls.

export const WINDOW_SECONDS = 60;
const COUNTS = ["succeeded", "succeeded_seconds", "failed", "queued", "queued_seconds"];

export const now = () => Date.now() / 1000;
const eachCount = (value) => Object.fromEntries(COUNTS.map((key) => [key, value(key)]));
export const total = (changes) => eachCount((key) => changes.reduce((sum, change) => sum + change[key], 0));
export const meanMilliseconds = (change, key) => (change[key] ? (1000 * change[`${key}_seconds`]) / change[key] : null);

export class Traffic {
  #last = null;
  #intervals = [];

  add({ run_id: runId, seconds, models }) {
    const [last, sample] = [this.#last, { runId, seconds, at: now(), counts: new Map(models.map((each) => [each.name, each.counts])) }];
    // Counts do not compare across a restart, or between two replicas behind one address.
    if (last?.runId === runId && seconds > last.seconds) {
      const changes = new Map();
      for (const [name, counts] of sample.counts) {
        const before = last.counts.get(name);
        if (before) changes.set(name, eachCount((key) => counts[key] - before[key]));
      }
      this.#intervals.push({ from: last.at, to: sample.at, seconds: seconds - last.seconds, changes });
    }
    this.#last = sample;
    this.#intervals = this.#recent();
  }

  // Nothing is known of when requests came while the server did not answer, so that time stays a gap.
  interrupt() {
    this.#last = null;
  }

  // This gives the intervals of one model, or with no name those of the whole server.
  of(name = null) {
    return this.#recent().filter(({ changes }) => name === null || changes.has(name)).map(({ changes, ...times }) => ({
      ...times,
      ...(name === null ? total([...changes.values()]) : changes.get(name)),
      isLatest: times.to === this.#last?.at,
    }));
  }

  #recent() {
    return this.#intervals.filter(({ to }) => to > now() - WINDOW_SECONDS);
  }
}

// A page knows nothing of the time before it was opened, or of the time in which the server did not answer.
export function periodOf(intervals) {
  const seconds = Math.ceil(intervals.reduce((sum, each) => sum + each.seconds, 0));
  return seconds >= WINDOW_SECONDS - 2 ? "the last minute" : `the ${seconds} s watched`;
}
