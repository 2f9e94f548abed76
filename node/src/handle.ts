import { EventEmitter } from "node:events";
import { type VigilError, callListener, invalid, warn } from "./error.js";
import type { Feed } from "./native.js";
import { Session, itemsOf } from "./session.js";
import type { Call, Change, Health, HealthEvents, KubernetesObject, QueryOptions } from "./types.js";

export interface HandleOptions extends QueryOptions {
  /** How many objects are handled at once. The default is 1. */
  concurrency?: number;
  /** A file in which progress is saved. After a restart, the handler gets just what it has missed. */
  checkpoint?: string;
  /** The name of a Lease in the context's namespace. Only the replica that holds it makes calls. */
  leaderElect?: string;
  /** Asks the server for each object's `metadata` alone. */
  metadataOnly?: boolean;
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
 * It resolves once the handler is started, before any call.
 */
export async function handle<T = KubernetesObject>(
  kind: string,
  handler: Handler<T>,
  options: HandleOptions = {},
): Promise<Handling<T>> {
  if (typeof handler !== "function") throw invalid("the handler must be a function");
  let started: Handling<T> | undefined;
  const session = new Session("handle", kind, options, (event, value) => started?.emit<string>(event, value));
  started = new Handling(session, await session.start((native) => native.handle()), handler);
  return started;
}

export class Handling<T = KubernetesObject> extends EventEmitter<HandlingEvents<T>> {
  readonly #session: Session;
  readonly #running = new Map<number, AbortController>();
  readonly #ended: Promise<void>;
  #isClosing = false;

  /** @internal */
  constructor(session: Session, feed: Feed, handler: Handler<T>) {
    super();
    this.#session = session;
    this.#ended = this.#run(feed, handler);
    this.#ended.catch((error: VigilError) => this.#isClosing || callListener(() => this.emit("error", error)));
  }

  /** Whether calls may be made right now. Without `leaderElect`, that is so until the end. */
  get isLeader(): boolean {
    return this.#session.native.isLeader();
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
    await this.#ended;
  }

  async #run(feed: Feed, handler: Handler<T>): Promise<void> {
    try {
      // The caller must have its turn to add listeners.
      await new Promise(setImmediate);
      for await (const item of itemsOf<Item<T>>(feed)) {
        if (item.type === "CALL") void this.#call(feed, item, handler);
        else if (item.type === "CANCEL") this.#running.get(item.call)?.abort();
        else callListener(() => this.emit("synced"));
      }
    } finally {
      this.#session.close();
      for (const call of this.#running.values()) call.abort();
    }
  }

  async #call(feed: Feed, { call, event }: Call<T>, handler: Handler<T>): Promise<void> {
    const cancellation = new AbortController();
    this.#running.set(call, cancellation);
    try {
      await handler(event, { signal: cancellation.signal });
      feed.settle(call);
    } catch (error) {
      feed.settle(call, "the handler threw");
      if (cancellation.signal.aborted) return;
      callListener(() => this.emit("failure", error, event) || warn("a handler has thrown, and will be called again", error));
    } finally {
      this.#running.delete(call);
    }
  }
}
