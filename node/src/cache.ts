import { EventEmitter } from "node:events";
import { VigilError, invalid, translate, translating } from "./error.js";
import type { Store } from "./native.js";
import { QUERY_OPTIONS, checkDuration, refuseUnknown } from "./options.js";
import { Session } from "./session.js";
import type { Health, HealthEvents, KubernetesObject, QueryOptions } from "./types.js";

export interface CacheOptions extends QueryOptions {
  /** Asks the server for each object's `metadata` alone. */
  metadataOnly?: boolean;
  /** How long the first sync may go without progress before it fails with the cause. The default is 30 s. */
  syncTimeout?: number;
}

/** Keeps the objects of a kind in memory, and resolves once it has them all. */
export async function cache<T = KubernetesObject>(kind: string, options: CacheOptions = {}): Promise<Cache<T>> {
  refuseUnknown(options, [...QUERY_OPTIONS, "metadataOnly", "syncTimeout"]);
  const { syncTimeout = 30_000, ...query } = options;
  checkDuration("syncTimeout", syncTimeout, 1);
  let started: Cache<T> | undefined;
  const session = new Session(kind, query, {
    notice: (notice) => {
      started?.emit("notice", notice);
      if (notice.type === "GaveUp" && notice.error) started?.emit("error", new VigilError(notice.error));
    },
    change: (state, health) => started?.emit(state, health),
  });
  started = new Cache(session, await session.cache(syncTimeout));
  return started;
}

/** The objects stay compressed outside the JavaScript heap, so each read gives a new copy. */
export class Cache<T = KubernetesObject> extends EventEmitter<HealthEvents & { error: [error: VigilError] }> {
  readonly #session: Session;
  readonly #store: Store;

  /** @internal */
  constructor(session: Session, store: Store) {
    super();
    this.#session = session;
    this.#store = store;
  }

  /** For a kind with no namespace, give `""`. */
  get(namespace: string, name: string): T | undefined {
    if (typeof namespace !== "string" || typeof name !== "string") throw invalid("get takes a namespace and a name");
    translating(() => this.#store.checkNamespace(namespace));
    const json = this.#store.get(namespace, name);
    return json === null ? undefined : JSON.parse(json);
  }

  /** In no particular order. Only the objects that match are parsed. */
  list(filter: { namespace?: string; labelSelector?: string } = {}): T[] {
    refuseUnknown(filter, ["namespace", "labelSelector"]);
    const { namespace, labelSelector } = filter;
    if (namespace !== undefined) translating(() => this.#store.checkNamespace(namespace));
    return translating(() => this.#store.list(namespace, labelSelector)).map((json) => JSON.parse(json));
  }

  get size(): number {
    return this.#store.size();
  }

  /**
   * This cache, if it is current. Call it for each read: `tokens.fresh().get(namespace, name)`.
   * It throws a `VigilError` of kind `Stale` if the view is older than `limit` milliseconds or
   * than `maxStaleness`, or is known to be wrong.
   */
  fresh(limit?: number): this {
    this.#session.throwIfClosed();
    translating(() => this.#store.ensureFresh(limit));
    return this;
  }

  /** How many milliseconds old the view may be, at most. Infinity while it is known to be wrong. */
  age(): number {
    return (this.health().ageSeconds ?? Infinity) * 1000;
  }

  /** Once it resolves, the cache shows every write that was committed before the call, by any client. */
  async catchUp(timeout: number = 30_000): Promise<void> {
    try {
      await this.#store.catchUp(timeout);
    } catch (error) {
      this.#session.throwIfClosed();
      throw translate(error);
    }
  }

  health(): Health {
    return this.#session.health();
  }

  /** Stops watching. The objects stay readable, and `fresh()` throws. */
  close(): void {
    this.#session.close();
  }
}
