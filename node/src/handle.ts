import { isGeneratorFunction } from "node:util/types";
import { Emitter, HEALTH_EVENTS } from "./emitter.js";
import { VigilError, callListener, invalid, warn } from "./error.js";
import type { Feed } from "./native.js";
import { refuseHidden } from "./options.js";
import { Session, itemsOf } from "./session.js";
import type { Call, Change, Health, HealthEvents, KubernetesObject, QueryOptions, SeveralNamespaces } from "./types.js";

export interface HandleOptions extends QueryOptions, SeveralNamespaces {
  /** How many objects are handled at once. The default is 1. */
  concurrency?: number;
  /** A file in which progress is saved. After a restart, the handler gets just what it has missed. */
  checkpoint?: string;
  /** The name of a Lease in the context's namespace. Only the replica that holds it makes calls. */
  leaderElect?: string;
  /** Asks the server for each object's `metadata` alone. */
  metadataOnly?: boolean;
  /** Aborts the signals of the running calls, and then does what `close()` does. */
  signal?: AbortSignal;
}

/** `signal` aborts when the call should stop: at the end of this replica's term, or by the option `signal`. */
export type Handler<T> = (change: Change<T>, call: { signal: AbortSignal }) => unknown;

interface HandlingEvents<T> extends HealthEvents {
  /** Each event of the initial state is done. */
  synced: [];
  /** A call has thrown, and will be made again. */
  failure: [error: unknown, change: Change<T>];
  /** It has ended by itself. */
  error: [error: VigilError];
}

type Item<T> = Call<T> | { type: "CANCEL"; call: number } | { type: "SYNCED" };

/**
 * Calls `handler` for each change until it succeeds. Calls for one object come in order and never overlap.
 * It resolves before any call, once the server has been reached.
 */
export async function handle<T = KubernetesObject>(
  kind: string,
  handler: Handler<T>,
  options: HandleOptions = {},
): Promise<Handling<T>> {
  if (typeof handler !== "function" || isGeneratorFunction(handler)) throw invalid("the handler must be a function, and no generator");
  refuseHidden(options);
  const { signal } = options;
  if (signal !== undefined && typeof signal?.addEventListener !== "function") throw invalid("signal must be an AbortSignal");
  signal?.throwIfAborted();
  let started: Handling<T> | undefined;
  const session = new Session("handle", kind, { ...options, signal: undefined }, (event, value) => {
    if (started) started.emit<string>(event, value);
    else if (event === "notice" && value.error) warn("a handler cannot start yet", new VigilError(value.error));
  });
  // Closing the session would give up the Lease under the running calls.
  signal?.addEventListener("abort", () => (started ? started.abort() : session.close(signal.reason)), { signal: session.closed });
  started = new Handling(session, await session.start((native) => native.handle()), handler);
  return started;
}

export class Handling<T = KubernetesObject> extends Emitter<HandlingEvents<T>> {
  readonly #session: Session;
  readonly #running = new Map<number, { cancellation: AbortController; returned: Promise<void> }>();
  readonly #ended: Promise<void>;
  #isClosing = false;

  /** @internal */
  constructor(session: Session, feed: Feed, handler: Handler<T>) {
    super(["synced", "failure", ...HEALTH_EVENTS]);
    this.#session = session;
    this.#ended = this.#run(feed, handler);
    this.#ended.catch((error: VigilError) => this.#isClosing || callListener(() => this.emit("error", error)));
  }

  /** Whether calls may be made right now. Without `leaderElect`, that is so until the end. */
  get isLeader(): boolean {
    return this.#session.native.isLeader();
  }

  /** Replaces the option `namespaces`. The objects of one that leaves come as deletions. */
  setNamespaces(names: readonly string[]): void {
    this.#session.setNamespaces(names);
  }

  health(): Health {
    return this.#session.health();
  }

  /**
   * Starts no more calls, waits for the running ones, saves, and gives up the Lease. It rejects with
   * `Unfinished` if events are dropped that neither a checkpoint nor a Lease keeps.
   */
  async close(): Promise<void> {
    this.#isClosing = true;
    await this.#session.native.shutDown();
    // The handler does not wait for the calls of a term that has ended.
    await Promise.all([...this.#running.values()].map((call) => call.returned));
    await this.#ended;
  }

  /** @internal */
  abort(): void {
    this.close().catch((error: unknown) => warn("a handler was aborted", error));
    this.#abortCalls();
  }

  async #run(feed: Feed, handler: Handler<T>): Promise<void> {
    try {
      // The caller must have its turn to add listeners.
      await new Promise(setImmediate);
      for await (const item of itemsOf<Item<T>>(feed)) {
        if (item.type === "SYNCED") callListener(() => this.emit("synced"));
        else if (item.type === "CANCEL") this.#running.get(item.call)?.cancellation.abort();
        else if (this.#isClosing) feed.settle(item.call, "the handler is closing");
        else this.#start(feed, item, handler);
      }
    } finally {
      this.#session.close();
      this.#abortCalls();
    }
  }

  #start(feed: Feed, { call, event }: Call<T>, handler: Handler<T>): void {
    const [cancellation, returned] = [new AbortController(), Promise.withResolvers<void>()];
    this.#running.set(call, { cancellation, returned: returned.promise });
    const settle = (failure?: string): void => {
      this.#running.delete(call);
      feed.settle(call, failure);
      returned.resolve();
    };
    const fail = (error: unknown): void => {
      settle("the handler threw");
      if (cancellation.signal.aborted) return;
      callListener(() => this.emit("failure", error, event) || warn("a handler has thrown, and will be called again", error));
    };
    // A call that returns after an abort may have left its work undone.
    const succeed = (): void => settle(cancellation.signal.aborted ? "the call was aborted" : undefined);
    new Promise((resolve) => resolve(handler(event, { signal: cancellation.signal }))).then(succeed, fail);
  }

  #abortCalls(): void {
    for (const { cancellation } of this.#running.values()) cancellation.abort();
  }
}
