// One query's life, from connecting until it is closed. Every public class stands on it.
import { VigilError, invalid, shielded, translate } from "./error.js";
import { type Connection, type Feed, type Monitor, type Query, type Store, addon } from "./native.js";
import type { ErrorDetails, Health, KubernetesObject, Notice, QueryOptions, WatchEvent } from "./types.js";

/** A name that kubectl takes, or a collection as its path has it. */
export type Kind = string | { apiVersion: string; plural: string; kind?: string };

export interface SessionOptions extends QueryOptions {
  kubeconfigText?: string;
  fromVersion?: string;
  retryDelay?: number;
  retryLimit?: number;
}

export interface Listener {
  notice(notice: Notice): void;
  change(state: "stale" | "live", health: Health): void;
}

/** Open sessions with the same settings share their connections and their probes. */
const shared = new Map<string, { connection: Promise<Connection>; sessions: number }>();

function connect(settings: string, closing: AbortSignal): Promise<Connection> {
  const entry = shared.get(settings) ?? { connection: addon.connect(settings), sessions: 0 };
  shared.set(settings, entry);
  entry.sessions++;
  closing.addEventListener("abort", () => {
    if (--entry.sessions === 0) shared.delete(settings);
  });
  return entry.connection;
}

/** JSON would turn NaN and Infinity into null, which means that the setting is not given. */
function toJson(settings: unknown): string {
  return JSON.stringify(settings ?? null, (name, value: unknown) => {
    if (typeof value === "number" && !Number.isFinite(value)) throw invalid(`${name} must be finite, not ${value}`);
    return value;
  });
}

export class Session {
  readonly #kind: Kind;
  readonly #options: SessionOptions;
  readonly #listener: Listener | undefined;
  readonly #closing = new AbortController();
  #monitor: Monitor | undefined;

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
    const health: Health = this.#monitor ? JSON.parse(this.#monitor.health()) : notStarted();
    return this.isClosed ? { ...health, state: "ended" } : health;
  }

  watch(): Promise<Feed> {
    return this.#run(async (query) => this.#listenTo(await query.watch()));
  }

  /** Gives the store once it is complete. */
  cache(syncTimeout?: number): Promise<Store> {
    return this.#run(async (query) => {
      const store = this.#listenTo(await query.cache());
      await store.synced(syncTimeout);
      return store;
    });
  }

  wait(goal: object): Promise<string[]> {
    return this.#run((query) => query.wait(toJson(goal)));
  }

  /** Ends when the session is closed, and throws the error that ends the watch. */
  async *events<T = KubernetesObject>(feed: Feed): AsyncGenerator<WatchEvent<T>, void> {
    for (let batch = await feed.next(); batch; batch = await feed.next()) {
      for (const json of batch) {
        if (this.isClosed) return;
        const event: WatchEvent<T> | { type: "ERROR"; error: ErrorDetails } = JSON.parse(json);
        if (event.type === "ERROR") throw new VigilError(event.error);
        yield event;
      }
    }
  }

  async #run<T>(start: (query: Query) => Promise<T>): Promise<T> {
    try {
      const started = await start(await this.#open());
      this.throwIfClosed();
      return started;
    } catch (error) {
      this.throwIfClosed();
      this.close();
      throw translate(error);
    }
  }

  async #open(): Promise<Query> {
    this.throwIfClosed();
    const { kubeconfig, kubeconfigText, context, signal: _, ...options } = this.#options;
    const { signal } = this.#closing;
    const connecting = connect(toJson({ kubeconfig, kubeconfigText, context }), signal);
    // A credential plugin can take its time.
    const closed = new Promise<never>((_resolve, reject) => signal.addEventListener("abort", reject));
    const connection = await Promise.race([closed, connecting]);
    this.throwIfClosed();
    const query = connection.query(toJson(this.#kind), toJson(options));
    signal.addEventListener("abort", () => query.close());
    return query;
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

function notStarted(): Health {
  return {
    state: "syncing",
    synced: false,
    objects: 0,
    ageSeconds: null,
    unproven: null,
    lastError: null,
    failuresInARow: 0,
    consumerLagSeconds: 0,
  };
}
