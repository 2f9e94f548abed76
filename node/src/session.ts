// The addon's session, with a signal and listeners as JavaScript has them. Every public class stands on it.
import { VigilError, shielded } from "./error.js";
import { type Feed, type NativeSession, addon } from "./native.js";
import { toJson } from "./options.js";
import type { Health, KubernetesObject, Notice, QueryOptions, WatchEvent } from "./types.js";

/** A name that kubectl takes, or a collection as its path has it. */
export type Kind = string | { apiVersion: string; plural: string; kind?: string };

export interface DropInOptions extends QueryOptions {
  kubeconfigText?: string;
  fromVersion?: string;
  retryDelay?: number;
  retryLimit?: number;
  timeout?: number;
}

export type Listener = (...news: ["notice", Notice] | ["stale" | "live", Health]) => void;
type Purpose = ConstructorParameters<typeof addon.Session>[0];

export class Session {
  readonly #native: NativeSession;
  readonly #listener: Listener | undefined;
  readonly #closing = new AbortController();

  constructor(purpose: Purpose, kind: Kind, options: DropInOptions, listener?: Listener) {
    this.#native = new addon.Session(purpose, toJson(kind), toJson(options), process.env);
    this.#listener = listener;
    this.#closing.signal.addEventListener("abort", () => this.#native.close());
    const { signal } = options;
    if (signal?.aborted) this.#closing.abort(signal.reason);
    signal?.addEventListener("abort", () => this.#closing.abort(signal.reason), { signal: this.#closing.signal });
  }

  close(): void {
    this.#closing.abort(new VigilError({ kind: "Closed", message: "the watch was closed" }));
  }

  /** Throws the signal's reason, which the addon does not know. */
  throwIfClosed(): void {
    this.#closing.signal.throwIfAborted();
  }

  health(): Health {
    return JSON.parse(this.#native.health());
  }

  async start<T>(begin: (native: NativeSession) => Promise<T>): Promise<T> {
    void this.#passNotices();
    try {
      const started = await begin(this.#native);
      this.throwIfClosed();
      return started;
    } catch (error) {
      this.throwIfClosed();
      this.close();
      throw error;
    }
  }

  /** Its pending call is what keeps the process alive while the watch is open. */
  async #passNotices(): Promise<void> {
    for (let json; (json = await this.#native.nextNotice()) && !this.#closing.signal.aborted; ) {
      const notice: Notice = JSON.parse(json);
      shielded(() => this.#listener?.("notice", notice));
      if (notice.type === "Stale") shielded(() => this.#listener?.("stale", this.health()));
      if (notice.type === "Live") shielded(() => this.#listener?.("live", this.health()));
    }
  }
}

/** The events of the feed's present batch. It stops at a close, and throws the error that ends the watch. */
export function* batchOf<T = KubernetesObject>(feed: Feed): Generator<WatchEvent<T>, void> {
  for (let json = feed.take(); json; json = feed.take()) yield JSON.parse(json);
}
