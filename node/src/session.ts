// The addon's session, with a signal and listeners as JavaScript has them. Every public class stands on it.
import { setImmediate } from "node:timers/promises";
import { VigilError, callListener, invalid, isClosing } from "./error.js";
import { type Feed, type NativeSession, addon } from "./native.js";
import { refuseHidden, toJson } from "./options.js";
import type { Health, Notice, QueryOptions } from "./types.js";

/** A collection as its path has it. */
export interface Collection {
  apiVersion: string;
  plural: string;
  kind?: string;
}

export interface DropInOptions extends QueryOptions {
  kubeconfigText?: string;
  fromVersion?: string;
  retryDelay?: number;
  retryLimit?: number;
  timeout?: number;
}

export type Listener = (...news: ["notice", Notice] | ["stale" | "live", Health]) => void;
type Purpose = ConstructorParameters<typeof addon.Session>[0];

/** Parsing this many pods holds the event loop for a few milliseconds. */
const ITEMS_PER_TURN = 32;

export class Session {
  readonly native: NativeSession;
  readonly #listener: Listener | undefined;
  readonly #closing = new AbortController();
  #isLent = false;

  constructor(purpose: Purpose, subject: string | object, options: DropInOptions, listener?: Listener) {
    refuseHidden(options);
    const { signal, ...others } = options;
    if (signal !== undefined && typeof signal?.addEventListener !== "function") throw invalid("signal must be an AbortSignal");
    // A drop-in brings its whole kubeconfig, and its original heeds no variable of a proxy.
    const variables = purpose === "dropIn" ? {} : process.env;
    this.native = new addon.Session(purpose, toJson(subject), toJson(others), variables, extraAuthorities());
    this.#listener = listener;
    this.closed.addEventListener("abort", () => this.native.close());
    if (signal?.aborted) this.#closing.abort(signal.reason);
    signal?.addEventListener("abort", () => this.#closing.abort(signal.reason), { signal: this.closed });
  }

  /** Its reason is that of the user's signal, which the addon does not know. */
  get closed(): AbortSignal {
    return this.#closing.signal;
  }

  close(reason: unknown = new VigilError({ kind: "Closed", message: "the watch was closed" })): void {
    this.#closing.abort(reason);
  }

  health(): Health {
    return JSON.parse(this.native.health());
  }

  setNamespaces(names: readonly string[]): void {
    this.native.setNamespaces(toJson(names));
  }

  async start<T>(begin: (native: NativeSession) => Promise<T>): Promise<T> {
    void this.#passNotices();
    try {
      const started = await begin(this.native);
      this.closed.throwIfAborted();
      return started;
    } catch (error) {
      this.closed.throwIfAborted();
      this.close();
      throw error;
    }
  }

  /** Starts, gives the feed's items, and closes. A close ends it without an error, and a signal with its reason. */
  async *iterate<Item>(begin: (native: NativeSession) => Promise<Feed>): AsyncGenerator<Item, void> {
    try {
      yield* itemsOf<Item>(await this.start(begin));
      this.closed.throwIfAborted();
    } catch (error) {
      if (!isClosing(error)) throw error;
    } finally {
      this.close();
    }
  }

  /** Readies the one loop of this session for the program. A generator would put off an early end until its next item. */
  lend<Item>(loop: AsyncGenerator<Item, void>): AsyncGenerator<Item, void> {
    if (this.#isLent) throw invalid("it can be iterated only once");
    this.#isLent = true;
    const [leave, fail] = [loop.return.bind(loop), loop.throw.bind(loop)];
    loop.return = (value) => {
      this.close();
      return leave(value);
    };
    loop.throw = (error) => {
      this.close();
      return fail(error);
    };
    return loop;
  }

  /** Its pending call is what keeps the process alive while the watch is open. */
  async #passNotices(): Promise<void> {
    let isStale = false;
    for (let json; (json = await this.native.nextNotice()) && !this.closed.aborted; ) {
      const notice: Notice = JSON.parse(json);
      if (notice.type === "Live" && !isStale) continue;
      callListener(() => this.#listener?.("notice", notice));
      if (notice.type !== "Stale" && notice.type !== "Live") continue;
      isStale = notice.type === "Stale";
      callListener(() => this.#listener?.(isStale ? "stale" : "live", this.health()));
    }
  }
}

/** It ends at a close, and throws the error that ends the feed. */
export async function* itemsOf<Item>(feed: Feed): AsyncGenerator<Item, void> {
  let wake = (): void => {};
  feed.wakeBy(() => wake());
  for (let inARow = 1; ; inARow++) {
    const taken = feed.take();
    if (typeof taken === "string") {
      yield JSON.parse(taken);
      if (inARow % ITEMS_PER_TURN === 0) await setImmediate();
    } else if (taken) {
      await new Promise<void>((resolve) => (wake = resolve));
      inARow = 0;
    } else {
      return;
    }
  }
}

/** Those of `NODE_EXTRA_CA_CERTS`, as Node.js has read them at its start. */
function extraAuthorities(): string {
  if (!process.env.NODE_EXTRA_CA_CERTS) return "";
  return process.getBuiltinModule("node:tls").getCACertificates("extra").join("\n");
}
