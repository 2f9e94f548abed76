// One query's life, from connecting until it is closed. Every public class stands on it.
import { connect } from "./connection.js";
import { VigilError, shielded, translate, translating } from "./error.js";
import { type Feed, type Monitor, type Query, type Store, addon } from "./native.js";
import { startTimer, toJson } from "./options.js";
import type { ErrorDetails, Health, KubernetesObject, Notice, QueryOptions, WatchEvent } from "./types.js";

/** A name that kubectl takes, or a collection as its path has it. */
export type Kind = string | { apiVersion: string; plural: string; kind?: string };

export interface SessionOptions extends QueryOptions {
  kubeconfigText?: string;
  metadataOnly?: boolean;
  acceptUnprovenAge?: boolean;
  awaitsKind?: boolean;
  fromVersion?: string;
  retryDelay?: number;
  retryLimit?: number;
}

export interface Listener {
  notice(notice: Notice): void;
  change(state: "stale" | "live", health: Health): void;
}

export class Session {
  readonly #kind: Kind;
  readonly #options: SessionOptions;
  readonly #listener: Listener | undefined;
  readonly #closing = new AbortController();
  #monitor: Monitor | undefined;
  #feed: Feed | undefined;
  /** When the batch came that the program is working through. */
  #busySince: number | undefined;
  #lookupFault: ErrorDetails | null = null;

  constructor(kind: Kind, options: SessionOptions, listener?: Listener) {
    this.#kind = kind;
    this.#options = options;
    this.#listener = listener;
    const { signal } = options;
    if (signal?.aborted) this.#closing.abort(signal.reason);
    signal?.addEventListener("abort", () => this.#closing.abort(signal.reason), { signal: this.#closing.signal });
  }

  get isClosed(): boolean {
    return this.#closing.signal.aborted;
  }

  close(): void {
    this.#closing.abort(new VigilError({ kind: "Closed", message: "the watch was closed" }));
  }

  /** The addon hears of a close a moment later, and in that moment the view must not pass as current. */
  throwIfClosed(): void {
    this.#closing.signal.throwIfAborted();
  }

  health(): Health {
    const health: Health = this.#monitor ? JSON.parse(this.#monitor.health()) : notStarted(this.#lookupFault);
    const busyFor = this.#busySince === undefined ? 0 : (performance.now() - this.#busySince) / 1000;
    health.consumerLagSeconds = Math.max(health.consumerLagSeconds, busyFor, this.#feed?.lagSeconds() ?? 0);
    return this.isClosed ? { ...health, state: "ended" } : health;
  }

  watch(): Promise<Feed> {
    return this.#run(undefined, async (query) => this.#listenTo(await query.watch()));
  }

  /** Gives the store once it is complete. */
  cache(syncTimeout?: number): Promise<Store> {
    return this.#run(syncTimeout, async (query) => {
      const store = this.#listenTo(await query.cache());
      await store.synced(syncTimeout);
      return store;
    });
  }

  wait(goal: object, timeout: number | undefined): Promise<string[]> {
    const json = toJson({ ...goal, timeout });
    translating(() => addon.checkGoal(json));
    return this.#run(timeout, (query) => query.wait(json));
  }

  /** Each event, and its JSON. It ends when the session is closed, and throws the error that ends the watch. */
  async *events<T = KubernetesObject>(feed: Feed): AsyncGenerator<[WatchEvent<T>, string], void> {
    this.#feed = feed;
    for (let batch = await feed.next(); batch; batch = await feed.next()) {
      this.#busySince = performance.now();
      for (const json of batch) {
        if (this.isClosed) return;
        const event: WatchEvent<T> | { type: "ERROR"; error: ErrorDetails } = JSON.parse(json);
        if (event.type === "ERROR") throw new VigilError(event.error);
        yield [event, json];
      }
      this.#busySince = undefined;
    }
  }

  async #run<T>(timeout: number | undefined, start: (query: Query) => Promise<T>): Promise<T> {
    try {
      const query = await this.#open(timeout);
      await this.#lookUp(query, timeout);
      const started = await start(query);
      this.throwIfClosed();
      return started;
    } catch (error) {
      this.throwIfClosed();
      this.close();
      throw translate(error);
    }
  }

  async #open(timeout: number | undefined): Promise<Query> {
    const started = performance.now();
    this.throwIfClosed();
    const { kubeconfig, kubeconfigText, context, signal: _, ...options } = this.#options;
    const { signal } = this.#closing;
    const connecting = connect({ kubeconfig, kubeconfigText, context }, signal);
    // A credential plugin can take its time.
    let timer: NodeJS.Timeout | undefined;
    const interrupted = new Promise<never>((_resolve, reject) => {
      signal.addEventListener("abort", reject);
      const message = `timed out after ${timeout}ms, reading the kubeconfig or waiting for its credential plugin`;
      if (timeout) timer = startTimer(timeout, () => reject(new VigilError({ kind: "Timeout", message })));
    });
    const connection = await Promise.race([interrupted, connecting]).finally(() => clearTimeout(timer));
    this.throwIfClosed();
    const query = connection.query(toJson(this.#kind), toJson(options), performance.now() - started);
    signal.addEventListener("abort", () => query.close());
    return query;
  }

  async #lookUp(query: Query, timeout: number | undefined): Promise<void> {
    for (let json = await query.lookUp(timeout); json; json = await query.lookUp(timeout)) {
      const error: ErrorDetails = JSON.parse(json);
      this.#lookupFault = error;
      if (!this.isClosed) shielded(() => this.#listener?.notice({ type: "NetworkError", error }));
    }
  }

  #listenTo<T extends Feed | Store>(source: T): T {
    this.#monitor = source.monitor();
    void this.#passNotices(this.#monitor);
    return source;
  }

  /** Its pending call is what keeps the process alive while the watch is open. */
  async #passNotices(monitor: Monitor): Promise<void> {
    for (let json = await monitor.nextNotice(); json && !this.isClosed; json = await monitor.nextNotice()) {
      const notice: Notice = JSON.parse(json);
      shielded(() => this.#listener?.notice(notice));
      if (notice.type === "Stale") shielded(() => this.#listener?.change("stale", this.health()));
      if (notice.type === "Live") shielded(() => this.#listener?.change("live", this.health()));
    }
  }
}

function notStarted(lastError: ErrorDetails | null): Health {
  return {
    state: "syncing",
    synced: false,
    objects: 0,
    ageSeconds: null,
    unproven: null,
    lastError,
    failuresInARow: 0,
    consumerLagSeconds: 0,
  };
}
