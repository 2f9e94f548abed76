import { Emitter, HEALTH_EVENTS } from "./emitter.js";
import { VigilError, callListener } from "./error.js";
import type { Store } from "./native.js";
import { milliseconds } from "./options.js";
import { type Reader, readersOf } from "./reader.js";
import { Session, itemsOf } from "./session.js";
import type { Health, HealthEvents, KubernetesObject, QueryOptions, SeveralNamespaces } from "./types.js";

export interface CacheOptions extends QueryOptions, SeveralNamespaces {
  /** Asks the server for each object's `metadata` alone. */
  metadataOnly?: boolean;
  /** Lets reads go by an age that is only presumed, on a server that allows no proof. */
  acceptUnprovenAge?: boolean;
  /** How long the first sync may go without progress before it fails with the cause. The default is 30 s. */
  syncTimeout?: number;
  /** For `byIndex`: each index's name, and the JSONPath of its keys, such as `{.spec.nodeName}`. */
  indexes?: Record<string, string>;
}

/** The first listener for a change starts them, with an `add` for each object that the cache holds. */
interface CacheEvents<T> extends HealthEvents {
  add: [object: T];
  update: [object: T, old: T];
  delete: [object: T];
  /** It has given up. */
  error: [error: VigilError];
}

type Item<T> = { type: "ADDED" | "DELETED"; object: T } | { type: "MODIFIED"; object: T; old: T } | { type: "SYNCED" };

const CHANGES = ["add", "update", "delete"];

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

/** A read throws a `VigilError` of kind `Stale` while the view is stale, or its age is unproven. */
export class Cache<T = KubernetesObject> extends Emitter<CacheEvents<T>> implements Reader<T> {
  readonly #session: Session;
  readonly #store: Store;
  readonly #checked: Reader<T>;
  readonly #lastKnown: Reader<T>;

  /** @internal */
  constructor(session: Session, store: Store) {
    let changes: Promise<void> | undefined;
    super([...CHANGES, ...HEALTH_EVENTS], (event) => {
      if (CHANGES.includes(event)) changes ??= this.#emitChanges();
    });
    this.#session = session;
    this.#store = store;
    [this.#checked, this.#lastKnown] = readersOf(store);
  }

  get(namespace: string, name: string): T | undefined {
    this.#session.closed.throwIfAborted();
    return this.#checked.get(namespace, name);
  }

  list(filter?: { namespace?: string; labelSelector?: string }): T[] {
    this.#session.closed.throwIfAborted();
    return this.#checked.list(filter);
  }

  byIndex(index: string, key: string): T[] {
    this.#session.closed.throwIfAborted();
    return this.#checked.byIndex(index, key);
  }

  get size(): number {
    this.#session.closed.throwIfAborted();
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
    this.#session.closed.throwIfAborted();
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
      this.#session.closed.throwIfAborted();
      throw error;
    }
  }

  /** Replaces the option `namespaces`. The objects of one that leaves come as deletions. */
  setNamespaces(names: readonly string[]): void {
    this.#session.setNamespaces(names);
  }

  health(): Health {
    return this.#session.health();
  }

  /** Stops watching. Reads then throw, but for those of `lastKnown()`. */
  close(): void {
    this.#session.close();
  }

  async #emitChanges(): Promise<void> {
    if (this.#session.closed.aborted) return;
    const feed = this.#session.native.subscribe(this.#store);
    // The program must have its turn to add its other listeners.
    await new Promise(setImmediate);
    try {
      for await (const item of itemsOf<Item<T>>(feed)) {
        if (item.type === "MODIFIED") callListener(() => this.emit("update", item.object, item.old));
        else if (item.type !== "SYNCED") callListener(() => this.emit(item.type === "ADDED" ? "add" : "delete", item.object));
      }
    } catch (error) {
      // The cache has given up, and its last notice is what emits `error`.
      if (!(error instanceof VigilError)) throw error;
    }
  }
}
