// Reads of a cache, which parse each state of an object once.
import { invalid } from "./error.js";
import type { Found, Store } from "./native.js";
import { refuseUnknown } from "./options.js";

/** Each read of an unchanged object gives the same value, which is frozen. To edit one, `structuredClone` it. */
export interface Reader<T> {
  /** For a kind with no namespace, give `""`. It throws for a namespace or a name that the cache leaves out. */
  get(namespace: string, name: string): T | undefined;
  /** In no particular order. Only the objects that match are parsed. */
  list(filter?: { namespace?: string; labelSelector?: string }): T[];
  /** The objects that have `key` at the path of one of the `indexes`. */
  byIndex(index: string, key: string): T[];
  readonly size: number;
}

/** Readers of the store, and of what it last knew. */
export function readersOf<T>(store: Store): [checked: Reader<T>, lastKnown: Reader<T>] {
  const [lastKnown, parsed] = [store.lastKnown(), new Map<string, T>()];
  let sweepAt = 0;

  function objectsOf(found: Found): T[] {
    if (parsed.size > sweepAt) forgetPastStates();
    return found.states().map((state, index) => {
      if (!parsed.has(state)) parsed.set(state, frozen(JSON.parse(found.json(index))));
      return parsed.get(state) as T;
    });
  }

  function forgetPastStates(): void {
    const present = new Set(lastKnown.list("").states());
    for (const state of parsed.keys()) if (!present.has(state)) parsed.delete(state);
    sweepAt = parsed.size + present.size / 4 + 16;
  }

  return [readerOf(store, objectsOf), readerOf(lastKnown, objectsOf)];
}

function readerOf<T>(store: Store, objectsOf: (found: Found) => T[]): Reader<T> {
  return {
    get(namespace, name) {
      if (typeof namespace !== "string" || typeof name !== "string") throw invalid("get takes a namespace and a name");
      return objectsOf(store.get(namespace, name))[0];
    },
    list(filter = {}) {
      refuseUnknown(filter, ["namespace", "labelSelector"]);
      if (Object.values(filter).some((it) => typeof (it ?? "") !== "string")) throw invalid("list takes texts");
      return objectsOf(store.list(filter.labelSelector ?? "", filter.namespace));
    },
    byIndex(index, key) {
      if (typeof index !== "string" || typeof key !== "string") throw invalid("byIndex takes an index's name and a key, as texts");
      return objectsOf(store.byIndex(index, key));
    },
    get size() {
      return store.size();
    },
  };
}

/** An edit by one reader would otherwise pass for the server's state with the next. */
function frozen<T>(tree: T): T {
  const waiting: unknown[] = [tree];
  for (const value of waiting) {
    if (typeof value !== "object" || value === null) continue;
    for (const member of Object.values(Object.freeze(value))) waiting.push(member);
  }
  return tree;
}
