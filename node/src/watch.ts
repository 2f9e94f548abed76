import { Emitter, HEALTH_EVENTS } from "./emitter.js";
import { Session } from "./session.js";
import type { Health, HealthEvents, KubernetesObject, QueryOptions, SeveralNamespaces, WatchEvent } from "./types.js";

export interface WatchOptions extends QueryOptions, SeveralNamespaces {
  /** Asks the server for each object's `metadata` alone. */
  metadataOnly?: boolean;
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
export class Watch<T = KubernetesObject> extends Emitter<HealthEvents> implements AsyncIterable<WatchEvent<T>> {
  readonly #session: Session;

  /** @internal */
  constructor(kind: string, options: WatchOptions) {
    super(HEALTH_EVENTS);
    this.#session = new Session("watch", kind, options, (event, value) => this.emit<string>(event, value));
  }

  [Symbol.asyncIterator](): AsyncGenerator<WatchEvent<T>, void> {
    return this.#session.lend(this.#session.iterate((native) => native.watch()));
  }

  /** Replaces the option `namespaces`. The objects of one that leaves come as deletions. */
  setNamespaces(names: readonly string[]): void {
    this.#session.setNamespaces(names);
  }

  health(): Health {
    return this.#session.health();
  }

  /** Ends the loop without an error. Events that it has not taken are dropped. */
  close(): void {
    this.#session.close();
  }
}
