import { VigilError, isClosing, shielded } from "../error.js";
import type { Feed, Store } from "../native.js";
import { Session, batchOf } from "../session.js";
import type { Health, Notice, ObjectMeta } from "../types.js";
import { type KubeConfig, sourceOf } from "./source.js";

export interface Identified {
  metadata?: Pick<ObjectMeta, "name" | "namespace" | "uid" | "resourceVersion">;
}

export type ObjectCallback<T> = (object: T) => void;
/** client-node's is typed so, and must still fit. */
export type ErrorCallback = (error?: any) => void;
export type ListPromise<T> = () => Promise<{ items: T[] }>;

type ObjectVerb = "add" | "update" | "delete" | "change";
type Listener = (argument: never) => void;

const VERBS = ["add", "update", "delete", "connect", "error", "stale", "live"];
const VERB_OF = { ADDED: "add", MODIFIED: "update", DELETED: "delete" };

/** `listFn` only gives the type. It is never called, so a filter that only it has is lost. */
export function makeInformer<T extends Identified>(
  config: KubeConfig,
  path: string,
  listFn: ListPromise<T>,
  labelSelector?: string,
): ListWatch<T> {
  return new ListWatch(path, { config }, listFn, false, labelSelector);
}

/** client-node finds nothing in a namespace that the informer does not watch. */
function unlessOutside<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch (error) {
    if (error instanceof VigilError && error.kind === "InvalidInput") return undefined;
    throw error;
  }
}

/** In place of @kubernetes/client-node's informer. A fault does not stop it. */
export class ListWatch<T extends Identified> {
  readonly #open: () => Session;
  readonly #listeners = new Map<string, Listener[]>(VERBS.map((verb) => [verb, []]));
  #running: { session: Session; started: Promise<void> } | undefined;
  /** The last one that was complete. It stays readable after a stop. */
  #store: Store | undefined;
  /** It knows what the listeners have had, so that a restart gives them only the differences. */
  #feed: Feed | undefined;
  #version = "";
  #hasSaidStale = false;

  constructor(
    path: string,
    watch: { config: KubeConfig },
    _listFn: ListPromise<T>,
    autoStart: boolean = true,
    labelSelector?: string,
    fieldSelector?: string,
    _options?: object,
  ) {
    this.#open = () => {
      const [kind, source] = sourceOf(watch.config, path);
      return new Session("dropIn", kind, { ...source, labelSelector, fieldSelector }, (event, value) =>
        event === "notice" ? this.#hear(value) : this.#change(event, value),
      );
    };
    if (autoStart) this.#launch();
  }

  /** Resolves once the listeners have had every object, or the informer has stopped. While it runs, this starts nothing. */
  async start(): Promise<void> {
    if (!this.#running) this.#launch();
    await this.#running?.started;
  }

  /** The event at hand still reaches its other listeners. No later one does, until the next start. */
  async stop(): Promise<void> {
    this.#running?.session.close();
    this.#running = undefined;
  }

  on(verb: ObjectVerb, listener: ObjectCallback<T>): void;
  on(verb: "error" | "connect", listener: ErrorCallback): void;
  on(verb: "stale" | "live", listener: (health: Health) => void): void;
  on(verb: string, listener: Listener): void {
    for (const listeners of this.#listenersOf(verb)) listeners.push(listener);
  }

  off(verb: ObjectVerb, listener: ObjectCallback<T>): void;
  off(verb: "error" | "connect", listener: ErrorCallback): void;
  off(verb: "stale" | "live", listener: (health: Health) => void): void;
  off(verb: string, listener: Listener): void {
    for (const listeners of this.#listenersOf(verb)) {
      if (listeners.includes(listener)) listeners.splice(listeners.indexOf(listener), 1);
    }
  }

  get(name: string, namespace?: string): T | undefined {
    const json = unlessOutside(() => this.#store?.get(namespace ?? "", name));
    return json ? JSON.parse(json) : undefined;
  }

  list(namespace?: string): ReadonlyArray<T> {
    return unlessOutside(() => this.#store?.list("", namespace || undefined))?.map((json) => JSON.parse(json)) ?? [];
  }

  latestResourceVersion(): string {
    return this.#version;
  }

  /** Undefined while it is stopped. */
  health(): Health | undefined {
    return this.#running?.session.health();
  }

  #launch(): void {
    const session = this.#open();
    const started = new Promise<void>((resolve) => void this.#run(session, resolve).finally(resolve));
    this.#running = { session, started };
  }

  async #run(session: Session, onSynced: () => void): Promise<void> {
    try {
      const [store, feed] = await session.start((native) => native.subscribe(this.#feed));
      session.throwIfClosed();
      // client-node's reads never throw, so they answer from a stale view too.
      this.#store = store.lastKnown();
      this.#feed = feed;
      let isSynced = false;
      while (await feed.nextBatch()) {
        for (const event of batchOf<T>(feed)) {
          if (event.type !== "SYNCED") {
            if (isSynced) this.#version = event.object.metadata?.resourceVersion ?? "";
            this.#emit(VERB_OF[event.type], event.object);
            continue;
          }
          isSynced = true;
          // The session that went stale has been stopped, and this one has nothing to take back.
          const health = session.health();
          if (this.#hasSaidStale && health.state !== "stale") this.#change("live", health);
          onSynced();
        }
      }
    } catch (error) {
      if (isClosing(error) || this.#running?.session !== session) return;
      await this.stop();
      if (this.#listeners.get("error")?.length) this.#emit("error", error);
      else process.emitWarning(`an informer has stopped: ${error}`);
    }
  }

  #change(state: "stale" | "live", health: Health): void {
    this.#hasSaidStale = state === "stale";
    this.#emit(state, health);
  }

  #hear({ type, error, version }: Notice): void {
    if (type === "Connected") this.#emit("connect", undefined);
    if (type === "Listed") this.#version = version ?? "";
    // Until the first sync there is no view that could go stale, so nothing else would tell of trouble.
    if (error && this.health()?.state === "syncing") this.#emit("error", new VigilError(error));
  }

  #emit(verb: string, argument: unknown): void {
    // A copy, since a listener may remove itself.
    for (const listener of this.#listeners.get(verb)?.slice() ?? []) shielded(() => listener(argument as never));
  }

  #listenersOf(verb: string): Listener[][] {
    return (verb === "change" ? ["add", "update", "delete"] : [verb]).map((each) => {
      const listeners = this.#listeners.get(each);
      if (!listeners) throw new Error(`Unknown verb: ${verb}`);
      return listeners;
    });
  }
}
