import { EventEmitter } from "node:events";
import { isClosing } from "./error.js";
import { Session } from "./session.js";
import type { Health, HealthEvents, KubernetesObject, QueryOptions, WatchEvent } from "./types.js";

export interface WatchOptions extends QueryOptions {
  /** Delivers only what changed after this resourceVersion, and fails if the server no longer has it. */
  fromVersion?: string;
}

/**
 * The objects of a kind as `ADDED` events, then `SYNCED`, then every change, through any fault.
 * `kind` is any name that kubectl takes, such as `pods` or `deployments.apps`.
 */
export function watch<T = KubernetesObject>(kind: string, options: WatchOptions = {}): Watch<T> {
  return new Watch(kind, options);
}

/** It starts when it is iterated, and closes when the loop is left. A slow loop slows it down and loses nothing. */
export class Watch<T = KubernetesObject> extends EventEmitter<HealthEvents> implements AsyncIterable<WatchEvent<T>> {
  readonly #session: Session;
  readonly #events: AsyncGenerator<WatchEvent<T>, void>;

  /** @internal */
  constructor(kind: string, options: WatchOptions) {
    super();
    this.#session = new Session(kind, options, {
      notice: (notice) => this.emit("notice", notice),
      change: (state, health) => this.emit(state, health),
    });
    this.#events = this.#run(options.signal);
  }

  [Symbol.asyncIterator](): AsyncGenerator<WatchEvent<T>, void> {
    return this.#events;
  }

  health(): Health {
    return this.#session.health();
  }

  /** Ends the loop without an error. Events that it has not taken are dropped. */
  close(): void {
    this.#session.close();
  }

  async *#run(signal: AbortSignal | undefined): AsyncGenerator<WatchEvent<T>, void> {
    try {
      yield* this.#session.events<T>(await this.#session.watch());
    } catch (error) {
      if (!isClosing(error)) throw error;
    } finally {
      this.close();
    }
    signal?.throwIfAborted();
  }
}
