import { EventEmitter } from "node:events";
import { VigilError, invalid } from "./error.js";
import type { Store } from "./native.js";
import { milliseconds, refuseUnknown } from "./options.js";
import { Session } from "./session.js";
import type { Health, HealthEvents, KubernetesObject, QueryOptions } from "./types.js";

export interface CacheOptions extends QueryOptions {
  /** Asks the server for each object's `metadata` alone. */
  metadataOnly?: boolean;
  /** Lets reads go by an age that is only presumed, on a server that allows no proof. */
  acceptUnprovenAge?: boolean;
  /** How long the first sync may go without progress before it fails with the cause. The default is 30 s. */
  syncTimeout?: number;
}

/** Keeps the objects of a kind in memory, and resolves once it has them all. */
export async function cache<T = KubernetesObject>(kind: string, options: CacheOptions = {}): Promise<Cache<T>> {
  let started: Cache<T> | undefined;
  const session = new Session("cache", kind, options, (event, value) => {
    started?.emit<string>(event, value);
    if (event !== "notice" || value.type !== "GaveUp" || !value.error) return;
    started?.emit("error", new VigilError(value.error));
  });
  started = new Cache(session, await session.start((native) => native.cache()));
  return started;
}

/** The objects stay compressed outside the JavaScript heap, so each read gives a new copy. */
export interface Reader<T> {
  /** For a kind with no namespace, give `""`. It throws for a namespace or a name that the cache leaves out. */
  get(namespace: string, name: string): T | undefined;
  /** In no particular order. Only the objects that match are parsed. */
  list(filter?: { namespace?: string; labelSelector?: string }): T[];
  readonly size: number;
}

function readerOf<T>(store: Store): Reader<T> {
  return {
    get(namespace, name) {
      if (typeof namespace !== "string" || typeof name !== "string") throw invalid("get takes a namespace and a name");
      const json = store.get(namespace, name);
      return json === null ? undefined : JSON.parse(json);
    },
    list(filter = {}) {
      refuseUnknown(filter, ["namespace", "labelSelector"]);
      if (Object.values(filter).some((it) => typeof (it ?? "") !== "string")) throw invalid("list takes texts");
      return store.list(filter.labelSelector ?? "", filter.namespace).map((json) => JSON.parse(json));
    },
    get size() {
      return store.size();
    },
  };
}

/** A read throws a `VigilError` of kind `Stale` while the view is stale, or its age is unproven. */
export class Cache<T = KubernetesObject>
  extends EventEmitter<HealthEvents & { error: [error: VigilError] }>
  implements Reader<T>
{
  readonly #session: Session;
  readonly #store: Store;
  readonly #checked: Reader<T>;
  readonly #lastKnown: Reader<T>;

  /** @internal */
  constructor(session: Session, store: Store) {
    super();
    this.#session = session;
    this.#store = store;
    this.#checked = readerOf(store);
    this.#lastKnown = readerOf(store.lastKnown());
  }

  get(namespace: string, name: string): T | undefined {
    this.#session.throwIfClosed();
    return this.#checked.get(namespace, name);
  }

  list(filter?: { namespace?: string; labelSelector?: string }): T[] {
    this.#session.throwIfClosed();
    return this.#checked.list(filter);
  }

  get size(): number {
    this.#session.throwIfClosed();
    return this.#checked.size;
  }

  /** Reads what is there, however old: `tokens.lastKnown().get(namespace, name)`. */
  lastKnown(): Reader<T> {
    return this.#lastKnown;
  }

  /**
   * This cache, if a read would pass now.
   * It throws a `VigilError` of kind `Stale` if the view is older than `limit` milliseconds or
   * than `maxStaleness`, or is known to be wrong.
   */
  fresh(limit?: number): this {
    this.#session.throwIfClosed();
    this.#store.ensureFresh(limit === undefined ? limit : milliseconds(limit));
    return this;
  }

  /** How many milliseconds old the view may be, at most. Infinity while it is known to be wrong. */
  age(): number {
    return (this.health().ageSeconds ?? Infinity) * 1000;
  }

  /** Once it resolves, the cache shows every write that was committed before the call, by any client. */
  async catchUp(timeout: number = 30_000): Promise<void> {
    try {
      await this.#store.catchUp(milliseconds(timeout));
    } catch (error) {
      this.#session.throwIfClosed();
      throw error;
    }
  }

  health(): Health {
    return this.#session.health();
  }

  /** Stops watching. Reads then throw, but for those of `lastKnown()`. */
  close(): void {
    this.#session.close();
  }
}
